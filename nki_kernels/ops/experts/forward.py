"""`nk.moe`, and its description."""

from collections.abc import Collection, Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Reduction, Work
from nki_kernels.kernels.experts.records import MoeSchedule
from nki_kernels.ops.experts import arguments as shared
from nki_kernels.ops.experts import cases
from nki_kernels.ops.experts.forward_plan import forward_plan
from nki_kernels.ops.experts.plan import MoeProblem
from nki_kernels.ops.mlp.arguments import GATING_SCHEMA
from nki_kernels.ops.rows.sums import SUM, sum_partials
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

_RESULTS = ("out", "gate", "up")


def moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    *,
    activation: str = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    residual: Array | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    transposed: bool = False,
    interleaved: bool = False,
    held_ids: Array | None = None,
    out_dtype: Any = None,
    save: bool = False,
    mesh: Mesh | int | None = None,
) -> Any:
    """For each token, the weighted sum of the gated MLPs of the experts that it chose.

    No token is dropped, and the same call gives the same bits. Sums are float32.

    Args:
        x: (tokens, hidden), in bfloat16, float16 or float32, as the weights and biases are.
            A weight may also be `Quantized`.
        w_gate_up: (experts, 2 x inner, hidden), the gate first. That axis may be split in two.
        w_down: (experts, hidden, inner).
        expert_ids, expert_weights: (tokens, top_k). An id that is not among the experts is skipped.
        activation, limit, alpha, up_offset: As in `gated_mlp`.
        gate_up_bias, down_bias: (experts, 2 x inner) and (experts, hidden).
        residual: Added to the result.
        transposed: The weights are (experts, hidden, 2 x inner) and (experts, inner, hidden).
        interleaved: The gate has the even places of 2 x inner. gpt-oss has both of these.
        held_ids: (experts,), the consecutive ids of these experts, if they don't begin at 0.
        out_dtype: By default that of x.
        save: Return (out, gate, up), for `moe_backward`. The last two are (tokens, top_k, inner).
        mesh: An `nk.Mesh` of "m" (the tokens), "experts" and "inner", or a number of devices.
    """
    arguments = shared.check_moe(locals(), residual=residual)
    arguments["save"] = checks.flag("save", save)
    dtypes = dict.fromkeys(MOE.wanted(arguments), arguments["x"].dtype.name)
    if out_dtype is not None:
        dtypes["out"] = checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)
    made = run_on(mesh, Call(MOE, arguments, dtypes))
    return tuple(made[name] for name in _RESULTS) if save else made["out"]


def _results(arguments: Mapping[str, Any]) -> Axes:
    axes = shared.operands(arguments)
    return {"out": axes["x"], "gate": axes["gate"], "up": axes["up"]}


def _work(call: Call) -> Work:
    """Of the pairs and the experts in use."""
    (pairs, used), sizes = shared.in_use(call), call.sizes
    nbytes = sum(tensor.nbytes for tensor in (call.operands | call.results).values())
    weights = sum(t.nbytes for t in call.operands.values() if "experts" in t.axes)
    unread = weights * (sizes["experts"] - used) // max(sizes["experts"], 1)
    return Work(
        6 * pairs * sizes["columns"] * shared.inner_of(call.arguments),
        call.x.dtype.name,
        nbytes - unread,
    )


def _plan(call: Call) -> Priced:
    settings, out_dtype = current(), call.dtypes.get("out", "float32")
    where = settings.chip, settings.lnc, settings.max_instructions
    return forward_plan(MoeProblem.of(call), out_dtype, call.dtypes.get("gate"), *where)


def _launch(call: Call, plan: MoeSchedule) -> Arrays:
    name = "forward:moe_kernel" if plan.is_sorted else "few_tokens:few_tokens_kernel"
    choices = {"ids": call.expert_ids, "weights": call.expert_weights}
    made = load(f"nki_kernels.kernels.experts.{name}")(
        x=call.x, residual=call.residual, schedule=plan, **choices, **shared.for_kernel(call)
    )
    results = dict(zip(_RESULTS, made if plan.saved else [made], strict=False))
    return {name: results[name] for name in call.dtypes}


def _partial(call: Call, results: Collection[str]) -> Call:
    return SUM.partial(call.given(residual=None), results)


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    if "out" not in terms:
        return SUM.merge(call, terms)
    return {"out": sum_partials(terms["out"], residual=call.residual, out_dtype=call.dtypes["out"])}


MOE = Op(
    function=moe,
    operands=shared.operands,
    results=_results,
    weights=shared.WEIGHTS,
    saved=("gate", "up"),
    reduction=Reduction(_partial, _merge, deferred=("residual",)),
    positions=shared.ADDED_ONCE,
    mesh=("m", "experts", "inner"),
    cuts=shared.CUTS,
    longest=shared.LONGEST,
    stacked="experts",
    work=_work,
    simplified=shared.without_empty_axes,
    plans=_plan,
    launch=_launch,
    schema=(
        "(Tensor x, Tensor w_gate_up, Tensor w_down, Tensor expert_ids, Tensor expert_weights, "
        "Tensor? held_ids=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, "
        "Tensor? residual=None, bool save=False, ScalarType? out_dtype=None, "
        f"bool transposed=False, bool interleaved=False, {GATING_SCHEMA}) "
        "-> (Tensor, Tensor, Tensor)"
    ),
    autocast=True,
    cases=cases.FORWARD,
)
