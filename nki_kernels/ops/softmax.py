"""`nk.softmax`."""

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.ops import checks
from nki_kernels.ops.slices import in_equal_slices
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.launch_limit import check_launches
from nki_kernels.plan.softmax import MAX_COLUMNS, SoftmaxProblem, priced_plans
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.launches import note_work
from nki_kernels.runtime.settings import current
from nki_kernels.tuning.lookup import tuned


def softmax(x: Array) -> Array:
    """The softmax of `x` over its last axis, computed in float32 and rounded once to x's dtype.

    `x` is bfloat16, float16 or float32, and its rows may be longer than SBUF. An element of -inf
    gets 0, and a row of nothing else gets zeros, as in `attention`.
    """
    x = checks.array("x", x)
    if x.ndim == 0:
        raise ValueError("x has shape (), with no axis to take the softmax over: reshape it")
    columns = x.shape[-1]
    if columns > MAX_COLUMNS:
        raise ValueError(f"x has rows of {columns} elements: pass rows of at most {MAX_COLUMNS}")
    if x.size == 0:
        return np.zeros_like(x)
    note_work(flops=0, hbm_bytes=2 * x.nbytes, dtype=x.dtype.name)
    problem, settings = SoftmaxProblem(x.size // columns, columns, x.dtype.name), current()
    plans = [plan for _, plan in priced_plans(problem, settings.chip, settings.lnc)]
    plan = tuned("softmax", problem, plans[0], lambda: plans)
    check_launches(ceil_div(problem.rows, plan.rows), f"a softmax of x with shape {x.shape}")
    kernel, matrix = load("nki_kernels.kernels.rows.softmax:softmax_kernel"), x.reshape(-1, columns)
    (out,) = in_equal_slices(problem.rows, plan.rows, lambda rows: (kernel(matrix[rows], plan),))
    return out.reshape(x.shape)
