"""`nk.moe_backward`, and its description."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.kernels.experts.records import BackwardSchedule
from nki_kernels.ops.experts import arguments as shared
from nki_kernels.ops.experts import cases
from nki_kernels.ops.experts.backward_plan import backward_plan
from nki_kernels.ops.experts.plan import MoeProblem
from nki_kernels.ops.matmul.weights import format_of
from nki_kernels.ops.mlp.arguments import GATING_SCHEMA
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


class MoeGradients(NamedTuple):
    """Each has its operand's shape and dtype. It is None if that is absent or not asked for."""

    dx: Array | None
    dw_gate_up: Array | None
    dw_down: Array | None
    dexpert_weights: Array
    dgate_up_bias: Array | None
    ddown_bias: Array | None


_SOURCES = {result: result.removeprefix("d") for result in MoeGradients._fields}
_FLAGS = [f"{name}_grad" for name in ("x", *shared.WEIGHTS, *shared.BIASES)]


def moe_backward(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    expert_ids: Array,
    expert_weights: Array,
    gate: Array,
    up: Array,
    d_out: Array,
    *,
    activation: str = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    transposed: bool = False,
    interleaved: bool = False,
    held_ids: Array | None = None,
    x_grad: bool = True,
    w_gate_up_grad: bool = True,
    w_down_grad: bool = True,
    gate_up_bias_grad: bool = True,
    down_bias_grad: bool = True,
    mesh: Mesh | int | None = None,
) -> MoeGradients:
    """The gradients of `moe`, from its arguments, what `save=True` gave, and `d_out`.

    Turn a "<name>_grad" off to save that gradient's work. A quantized weight has none, and an idle
    expert's are exactly 0.
    """
    given = dict(locals())
    arguments = shared.check_moe(given, "gate", "up", "d_out")
    arguments |= {name: checks.flag(name, given[name]) for name in _FLAGS}
    arguments |= {f"{name}_grad": False for name in shared.WEIGHTS if format_of(arguments[name])}
    wanted = MOE_BACKWARD.wanted(arguments)
    dtypes = {name: arguments[_SOURCES[name]].dtype.name for name in wanted}
    made = run_on(mesh, Call(MOE_BACKWARD, arguments, dtypes))
    shaped = {name: made[name].reshape(given[_SOURCES[name]].shape) for name in made}
    return MoeGradients(*map(shaped.get, _SOURCES))


def _results(arguments: Mapping[str, Any]) -> Axes:
    axes = shared.operands(arguments)
    return {result: axes[source] for result, source in _SOURCES.items()}


def _work(call: Call) -> Work:
    products = 1 + sum({"dx": 2, "dw_gate_up": 2, "dw_down": 1}.get(x, 0) for x in call.dtypes)
    each = 2 * shared.in_use(call)[0] * call.sizes["columns"] * shared.inner_of(call.arguments)
    return Work(products * each, call.x.dtype.name)


def _plan(call: Call) -> Priced:
    settings, dtypes = current(), {"dexpert_weights": "float32"} | call.dtypes
    where = settings.chip, settings.lnc, settings.max_instructions
    return backward_plan(MoeProblem.of(call), tuple(dtypes.items()), *where)


def _launch(call: Call, plan: BackwardSchedule) -> Arrays:
    arrays, pairs = shared.for_kernel(call), call.expert_ids.size
    del arrays["gate_up_bias"]
    by_pair = {"weights": call.expert_weights, "gate": call.gate, "up": call.up}
    arrays |= {name: array.reshape(pairs, -1) for name, array in by_pair.items()}
    kernel = load("nki_kernels.kernels.experts.backward:moe_backward_kernel")
    made = kernel(x=call.x, ids=call.expert_ids, d_out=call.d_out, schedule=plan, **arrays)
    names = (name for name, _, _ in plan.results)
    results = dict(zip(names, made if isinstance(made, tuple) else [made], strict=True))
    return {name: results[name] for name in call.dtypes}


MOE_BACKWARD = Op(
    function=moe_backward,
    operands=shared.operands,
    results=_results,
    weights=shared.WEIGHTS,
    reduction=SUM,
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
        "Tensor gate, Tensor up, Tensor d_out, Tensor? held_ids=None, Tensor? gate_up_bias=None, "
        f"Tensor? down_bias=None, {''.join(f'bool {flag}=True, ' for flag in _FLAGS)}"
        f"bool transposed=False, bool interleaved=False, {GATING_SCHEMA}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    cases=cases.BACKWARD,
)
