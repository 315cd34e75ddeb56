"""`nk.rope` and its gradient, their descriptions, and the rule of thumb that plans them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.core import costs
from nki_kernels.core.axes import Names, in_layout
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.rows.records import RopePlan
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

MAX_DIM = 2048
RUN_ELEMENTS = 1024
"""Of a head in a partition: in 16 bits, the shortest transfer that is near the DMA's rate."""
_HEADS, _ANGLES = ("batch", "heads", "m", "dim"), ("batch", "m", "rotary")
_PARAMETERS = (
    'Tensor cos, Tensor sin, bool interleaved=False, str layout="HND", str? out_layout=None'
)


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """`x * cos + turned * sin`, where `turned` has (-b, a) for each pair (a, b) of a head of x.

    `x` is (batch, heads, tokens, dim), or (batch, tokens, heads, dim) with `layout="NHD"`, and so
    is the result unless `out_layout` differs. `cos` and `sin` are (batch or 1, tokens, rotary dim),
    or lack the batch, and columns of x past theirs are copied. A pair lies half the rotary dim
    apart, or side by side if `interleaved`. A `mesh` may share "batch", "heads" and "m" (tokens).
    """
    return _rotated(ROPE, locals())


def rope_backward(
    d_out: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """The gradient of x, from that of `rope`'s result: a rotation by the opposite angle.

    It takes the options that `rope` was given: x's `layout`, and the `out_layout` of `d_out`.
    """
    return _rotated(ROPE_BACKWARD, locals())


def _rotated(op: Op, given: Mapping[str, Any]) -> Array:
    name, result = _names(op)
    x, layout = checks.array(name, given[name]), given["layout"]
    out_layout = layout if given["out_layout"] is None else given["out_layout"]
    arguments = {
        name: x,
        "interleaved": checks.flag("interleaved", given["interleaved"]),
        "layout": checks.choice("layout", layout, checks.LAYOUTS),
        "out_layout": checks.choice("out_layout", out_layout, checks.LAYOUTS),
    }
    own = layout if op is ROPE else out_layout
    checks.rank(name, x, *in_layout(("batch", "heads", "tokens", "dim"), own))
    batch, _, tokens, dim = in_layout(tuple(x.shape), own)
    whose = f"{name} of shape {x.shape}"
    arguments |= check_angles(given["cos"], given["sin"], batch, tokens, dim, whose)
    if dim > MAX_DIM:
        raise ValueError(f"{name} has heads of {dim} elements: pass heads of at most {MAX_DIM}")
    return run_on(given["mesh"], Call(op, arguments, {result: x.dtype.name}))[result]


def _names(op: Op) -> tuple[str, str]:
    """Of what is rotated, and of the result."""
    return ("x", "out") if op is ROPE else ("d_out", "dx")


def check_angles(cos: Any, sin: Any, batch: int, tokens: int, dim: int, whose: str) -> Arrays:
    """The tables for heads of `dim` elements, each with a batch axis."""
    cos, sin = checks.array("cos", cos), checks.array("sin", sin)
    checks.same_dtype(cos=cos, sin=sin)
    if cos.shape[:-1] not in ((batch, tokens), (1, tokens), (tokens,)):
        raise ValueError(
            f"cos has shape {cos.shape}: for {whose} it must be "
            f"({batch}{' or 1' * (batch != 1)}, {tokens}, rotary dim)"
        )
    if sin.shape != cos.shape:
        raise ValueError(f"sin has shape {sin.shape}: give it the shape of cos, {cos.shape}")
    if cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= dim:
        raise ValueError(
            f"cos has a rotary dim of {cos.shape[-1]}: give it a column for both elements of each "
            f"pair, so an even number from 2 up to a head's dim, {dim}"
        )
    return {"cos": with_rank(cos, 3), "sin": with_rank(sin, 3)}


def _x_axes(arguments: Mapping[str, Any]) -> Names:
    return in_layout(_HEADS, arguments.get("layout"))


def _out_axes(arguments: Mapping[str, Any]) -> Names:
    return in_layout(_HEADS, arguments.get("out_layout") or arguments.get("layout"))


def _simplified(call: Call) -> Call:
    """Sequences that share their angles are as good as more heads."""
    if call.cos.shape[0] > 1 or "NHD" in (call.layout, call.out_layout):
        return call
    name, _ = _names(call.op)
    return call.given(**{name: call.arguments[name].reshape(1, -1, *call.operands[name].shape[2:])})


def _plan(call: Call) -> Priced:
    chip, lnc, backward = current().chip, current().lnc, call.op is ROPE_BACKWARD
    batch, heads, tokens, dim = (call.sizes[axis] for axis in _HEADS)
    tokens_first = [layout == "NHD" for layout in (call.layout, call.out_layout)]
    count, rows = sorted((batch, tokens))
    if rows >= 2 * TILE or heads == 1:
        rows = ceil_div(rows, lnc)
    else:
        heads = ceil_div(heads, lnc)
    elements = count * heads * ceil_div(rows, TILE) * dim
    # Longer steps spend less on instructions, and shorter ones on filling the pipeline.
    step = RUN_ELEMENTS * (2 if elements >= 16 * RUN_ELEMENTS else 1)
    run = 1 if batch > tokens or any(tokens_first) else max(1, RUN_ELEMENTS // dim)
    whole, rest = divmod(rows, run * TILE)
    runs = [run] * whole + [rest // TILE] * (rest >= TILE) + [1] * (rest % TILE > 0)
    steps = sum(ceil_div(heads, max(1, step // (each * dim))) for each in runs)
    ns = costs.launch_ns(lnc) + costs.vector_ns(chip, 2 * elements, 3 * count * steps)
    source, target = tokens_first[:: -1 if backward else 1]
    plan = RopePlan(call.interleaved, backward, source, target, batch > tokens, run, step)
    return Priced(plan, ns, count * (7 * steps + 2 * len(runs)))


def _launch(call: Call, plan: RopePlan) -> Arrays:
    name, result = _names(call.op)
    kernel = load("nki_kernels.kernels.rows.rope:rope_kernel")
    return {result: kernel(call.arguments[name], call.cos, call.sin, plan)}


def _case(name: str, x: tuple, angles: tuple, quick: bool = False, **options: Any) -> Case:
    table = Spec(angles, "bfloat16")
    return Case({name: Spec(x, "bfloat16"), "cos": table, "sin": table} | options, quick)


ROPE_BACKWARD = Op(
    function=rope_backward,
    operands=lambda arguments: {"d_out": _out_axes(arguments), "cos": _ANGLES, "sin": _ANGLES},
    results=lambda arguments: {"dx": _x_axes(arguments)},
    mesh=("batch", "heads", "m"),
    cuts=[{"batch": 1}, {"m": TILE}, {"heads": 1}],
    work=lambda call: Work(0, call.cos.dtype.name),
    simplified=_simplified,
    plans=_plan,
    launch=_launch,
    schema=f"(Tensor d_out, {_PARAMETERS}) -> Tensor",
    cases={"halves": _case("d_out", (2, 3, 70, 64), (1, 70, 64), layout="NHD", out_layout="HND")},
)

ROPE = dataclasses.replace(
    ROPE_BACKWARD,
    function=rope,
    operands=lambda arguments: {"x": _x_axes(arguments), "cos": _ANGLES, "sin": _ANGLES},
    results=lambda arguments: {"out": _out_axes(arguments)},
    schema=f"(Tensor x, {_PARAMETERS}) -> Tensor",
    backward=ROPE_BACKWARD,
    cases={
        "halves": _case("x", (2, 3, 600, 64), (2, 600, 64), quick=True),
        "interleaved-part": _case("x", (2, 3, 70, 80), (1, 70, 32), interleaved=True),
        "one-token": _case("x", (5, 4, 1, 128), (5, 1, 128)),
    },
)
