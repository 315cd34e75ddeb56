"""`nk.matmul`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nki_kernels.arrays import DTYPES, Array
from nki_kernels.ops.matmul_call import MatmulCall, checked_call
from nki_kernels.ops.matmul_run import first_plan, run
from nki_kernels.plan.matmul import MatmulPlan
from nki_kernels.runtime.launches import note_work
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.matmul import sharded_matmul
from nki_kernels.sharding.mesh import Mesh, check_mesh


def matmul(
    a: Array,
    b: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale: float | Array | None = None,
    bias: float | Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    out_dtype: Any = None,
    compute_dtype: Any = None,
    split_k: int | None = None,
    plan: MatmulPlan | dict[str, Any] | None = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """`activation(scale * (a @ b) + bias) + residual`, summed in float32 and rounded once.

    Leading dimensions broadcast, and vectors and empty dimensions work, as in `numpy.matmul`.

    Args:
        a: (..., M, K), or (..., K, M) with `transpose_a`. A float of 8, 16 or 32 bits, or int8.
        b: (..., K, N), or (..., N, K) with `transpose_b`, as `nn.Linear` keeps its weight.
        scale: A number, one for each row (M, 1), or one for each column (1, N).
        bias: One for each column, (N,), or anything else that broadcasts to the result.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        residual: (..., M, N), or anything else that broadcasts to the result.
        out_dtype: By default the inputs' dtype, but bfloat16 for fp8. For int8 it is int32, or
            float32 with a scale, a float bias or residual, or an activation other than "relu".
        compute_dtype: "bfloat16", "float16" or "tfloat32", to multiply float32 inputs as that.
        split_k: The parts that K is divided into. By default the planner decides.
        plan: An `nk.MatmulPlan` with the fields to pin, or a dict of them.
        mesh: An `nk.Mesh`, or a number of devices, to shard the work over.
    """
    chip = current().chip
    call, shape = checked_call(
        chip, a, b, transpose_a=transpose_a, transpose_b=transpose_b, scale=scale, bias=bias,
        activation=activation, residual=residual, out_dtype=out_dtype, compute_dtype=compute_dtype,
        split_k=split_k, plan=plan,
    )  # fmt: skip
    check_mesh(mesh, "matmul")
    out_bytes = math.prod(shape) * DTYPES[call.out_dtype].itemsize
    note_work(
        flops=2 * math.prod(shape) * call.depth,
        hbm_bytes=out_bytes + sum(array.nbytes for array in call.arrays.values()),
        dtype=call.problem().rate_dtype(chip),
    )
    if 0 in shape:
        return np.zeros_like(call.a, dtype=DTYPES[call.out_dtype], shape=shape)
    call = _with_depth(call)
    return (run(call) if mesh is None else _on_mesh(call, mesh)).reshape(shape)


def matmul_plan(a: Array, b: Array, **options: Any) -> MatmulPlan | None:
    """The plan that `matmul(a, b, **options)` runs with on one device. An empty result has none."""
    call, shape = checked_call(current().chip, a, b, **options)
    return None if 0 in shape else first_plan(_with_depth(call))


def _with_depth(call: MatmulCall) -> MatmulCall:
    """A kernel takes no empty tensor. A sum of no products is a sum of one product of zeros."""
    if call.depth > 0:
        return call
    zeros: dict[str, Array] = {
        name: np.zeros_like(operand, shape=tuple(max(size, 1) for size in operand.shape))
        for name, operand in (("a", call.a), ("b", call.b))
    }
    return replace(call, **zeros)


def _on_mesh(call: MatmulCall, mesh: Mesh | int) -> Array:
    def on_one_device(a: Array, b: Array, **options: Any) -> Array:
        shard, shape = checked_call(current().chip, a, b, **options)
        return run(shard).reshape(shape)

    layout = {"transpose_a": call.transpose_a, "transpose_b": call.transpose_b}
    speed = {"compute_dtype": call.compute_dtype, "plan": call.pins}
    if call.shape[:-2] == (1,):
        call = replace(call, **{name: array[0] for name, array in call.arrays.items()})
    return sharded_matmul(on_one_device, call.a, call.b, mesh, **layout, **speed, **call.epilogue)
