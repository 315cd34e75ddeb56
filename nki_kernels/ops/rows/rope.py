"""`nk.rope` and its gradient, their descriptions, and the rule of thumb that plans them."""

import dataclasses
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.core import costs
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


def rope(
    x: Array, cos: Array, sin: Array, *, interleaved: bool = False, mesh: Mesh | int | None = None
) -> Array:
    """`x * cos + turned * sin`, where `turned` has (-b, a) for each pair (a, b) of a head of x.

    `x` is (batch, heads, tokens, dim). `cos` and `sin` are (batch or 1, tokens, rotary dim), or
    lack the batch, and columns of x past theirs are copied. A pair lies half the rotary dim apart,
    or side by side if `interleaved`. A `mesh` may share "batch", "heads" and "m", the tokens.
    """
    return _rotated(ROPE, x, cos, sin, interleaved, mesh)


def rope_backward(
    d_out: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    mesh: Mesh | int | None = None,
) -> Array:
    """The gradient of x, from that of `rope`'s result: a rotation by the opposite angle."""
    return _rotated(ROPE_BACKWARD, d_out, cos, sin, interleaved, mesh)


def _rotated(op: Op, x: Array, cos: Array, sin: Array, interleaved: bool, mesh: Any) -> Array:
    name, result = _names(op)
    x, cos, sin = checks.array(name, x), checks.array("cos", cos), checks.array("sin", sin)
    checks.rank(name, x, "batch", "heads", "tokens", "dim")
    checks.same_dtype(cos=cos, sin=sin)
    _check_shapes(name, x.shape, cos.shape, sin.shape)
    arguments = {name: x, "cos": with_rank(cos, 3), "sin": with_rank(sin, 3)}
    arguments["interleaved"] = checks.flag("interleaved", interleaved)
    return run_on(mesh, Call(op, arguments, {result: x.dtype.name}))[result]


def _names(op: Op) -> tuple[str, str]:
    """Of what is rotated, and of the result."""
    return ("x", "out") if op is ROPE else ("d_out", "dx")


def _check_shapes(name: str, x: tuple, cos: tuple, sin: tuple) -> None:
    batch, _, tokens, dim = x
    if cos[:-1] not in ((batch, tokens), (1, tokens), (tokens,)):
        raise ValueError(
            f"cos has shape {cos}: for {name} of shape {x} it must be "
            f"({batch} or 1, {tokens}, rotary dim)"
        )
    if sin != cos:
        raise ValueError(f"sin has shape {sin}: give it the shape of cos, {cos}")
    if cos[-1] % 2 or not 0 < cos[-1] <= dim:
        raise ValueError(
            f"cos has a rotary dim of {cos[-1]}: give it a column for both elements of each pair, "
            f"so an even number from 2 up to {name}'s dim, {dim}"
        )
    if dim > MAX_DIM:
        raise ValueError(f"{name} has heads of {dim} elements: pass heads of at most {MAX_DIM}")


def _simplified(call: Call) -> Call:
    """Sequences that share their angles are as good as more heads."""
    name, _ = _names(call.op)
    x = call.arguments[name]
    return call.given(**{name: x.reshape(1, -1, *x.shape[2:])}) if call.cos.shape[0] == 1 else call


def _plan(call: Call) -> Priced:
    chip, lnc, x = current().chip, current().lnc, call.arguments[_names(call.op)[0]]
    batch, heads, tokens, dim = x.shape
    count, rows = sorted((batch, tokens))
    if rows >= 2 * TILE or heads == 1:
        rows = ceil_div(rows, lnc)
    else:
        heads = ceil_div(heads, lnc)
    elements = count * heads * ceil_div(rows, TILE) * dim
    # Longer steps spend less on instructions, and shorter ones on filling the pipeline.
    step = RUN_ELEMENTS * (2 if elements >= 16 * RUN_ELEMENTS else 1)
    run = 1 if batch > tokens else max(1, RUN_ELEMENTS // dim)
    whole, rest = divmod(rows, run * TILE)
    runs = [run] * whole + [rest // TILE] * (rest >= TILE) + [1] * (rest % TILE > 0)
    steps = sum(ceil_div(heads, max(1, step // (each * dim))) for each in runs)
    ns = costs.launch_ns(lnc) + costs.vector_ns(chip, 2 * elements, 3 * count * steps)
    plan = RopePlan(call.interleaved, call.op is ROPE_BACKWARD, batch > tokens, run, step)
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
    operands=lambda arguments: {"d_out": _HEADS, "cos": _ANGLES, "sin": _ANGLES},
    results=lambda arguments: {"dx": _HEADS},
    mesh=("batch", "heads", "m"),
    cuts=[{"batch": 1}, {"m": TILE}, {"heads": 1}],
    work=lambda call: Work(0, call.cos.dtype.name),
    simplified=_simplified,
    plans=_plan,
    launch=_launch,
    schema="(Tensor d_out, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
    cases={"halves": _case("d_out", (2, 3, 70, 64), (1, 70, 64))},
)

ROPE = dataclasses.replace(
    ROPE_BACKWARD,
    function=rope,
    operands=lambda arguments: {"x": _HEADS, "cos": _ANGLES, "sin": _ANGLES},
    results=lambda arguments: {"out": _HEADS},
    schema="(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
    backward=ROPE_BACKWARD,
    cases={
        "halves": _case("x", (2, 3, 600, 64), (2, 600, 64), quick=True),
        "interleaved-part": _case("x", (2, 3, 70, 80), (1, 70, 32), interleaved=True),
        "one-token": _case("x", (5, 4, 1, 128), (5, 1, 128)),
    },
)
