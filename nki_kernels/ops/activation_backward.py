"""The gradient through the activation of a matmul's epilogue."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.ops import checks
from nki_kernels.plan.activations import ACTIVATIONS
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.launches import note_work

LAUNCH_ELEMENTS = 2**28
"""1 GiB of float32, which takes at most 13,000 instructions."""


def activation_backward(x: Array, d_out: Array, activation: str, *, out_dtype: Any = None) -> Array:
    """`d_out` times the slope of `activation` at `x`, in `d_out`'s dtype unless told another."""
    x, d_out = checks.array("x", x), checks.array("d_out", d_out)
    activation = checks.choice("activation", activation, ACTIVATIONS)
    out_dtype = d_out.dtype if out_dtype is None else out_dtype
    dtype = checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)
    if x.shape != d_out.shape:
        raise ValueError(f"d_out has shape {d_out.shape}: give it the shape of x, {x.shape}")
    if x.size == 0:
        return np.zeros_like(x, dtype=as_dtype(dtype))

    moved = x.nbytes + d_out.nbytes + x.size * as_dtype(dtype).itemsize
    note_work(flops=0, hbm_bytes=moved, dtype=dtype)
    kernel = load("nki_kernels.kernels.rows.activation_backward:activation_backward_kernel")
    flat_x, flat_d_out = x.reshape(-1), d_out.reshape(-1)
    cuts = [slice(start, start + LAUNCH_ELEMENTS) for start in range(0, x.size, LAUNCH_ELEMENTS)]
    parts = [kernel(flat_x[cut], flat_d_out[cut], activation, dtype) for cut in cuts]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(x.shape)
