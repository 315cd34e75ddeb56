"""Running a gated MLP under its plan."""

from typing import Any

from nki_kernels.arrays import Array
from nki_kernels.core.op import Arrays, Call
from nki_kernels.kernels.mlp.schedule import MlpSchedule
from nki_kernels.ops.matmul.product import product
from nki_kernels.ops.matmul.weights import stored
from nki_kernels.ops.mlp.arguments import gating_of
from nki_kernels.ops.mlp.plan import MlpPlan, streams
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.run import run_on


def run_tokens(mesh: Any, call: Call) -> Arrays:
    """`run_on`, where a vector is a matrix of one token, since a mesh needs that axis."""
    if call.x.ndim > 1:
        return run_on(mesh, call)
    arrays = {name: call.arguments[name] for name in call.operands}
    rows = {name: arrays[name][None] for name in arrays.keys() & {"x", "residual", "d_out"}}
    columns = {name: arrays[name][:, None] for name in arrays.keys() & {"gate", "up"}}
    made = run_on(mesh, call.given(**rows, **columns))
    return {name: made[name].reshape(result.shape) for name, result in call.results.items()}


def launch(call: Call, plan: MlpPlan) -> Arrays:
    problem = call.problem
    schedule = MlpSchedule(
        plan.blocking,
        *streams(problem, plan, current().chip),
        swap_middle=plan.swap_middle,
        gating=gating_of(call.arguments),
        eps=call.eps,
        norm_offset=call.norm_offset,
        out_dtype=problem.out_dtype,
        save=problem.save,
    )
    down = stored(call.w_down) if plan.on_chip else (None, None)
    weights = *stored(call.w_gate), *stored(call.w_up), *down
    biases = _reshaped(call.gate_bias, -1, 1), _reshaped(call.up_bias, -1, 1)
    added = (_reshaped(call.down_bias, 1, -1), call.residual) if plan.on_chip else (None, None)
    kernel = load("nki_kernels.kernels.mlp.forward:gated_mlp_kernel")
    made = kernel(call.x, _reshaped(call.norm_weight, 1, -1), *weights, *biases, *added, schedule)
    results = dict(zip(("out", "gate", "up"), made if problem.save else [made], strict=False))
    if not plan.on_chip:
        last = {"transpose_a": True, "transpose_b": True}
        last |= {"bias": call.down_bias, "residual": call.residual}
        results["out"] = product(results["out"], call.w_down, problem.out_dtype, **last)
    return {name: results[name] for name in call.dtypes}


def _reshaped(array: Array | None, *shape: int) -> Array | None:
    return None if array is None else array.reshape(shape)
