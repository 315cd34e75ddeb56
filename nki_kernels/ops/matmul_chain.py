"""`nk.matmul_chain`."""

import math

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.ops import checks
from nki_kernels.ops.slices import in_equal_slices
from nki_kernels.plan.activations import ACTIVATIONS
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.launch_limit import MAX_ELEMENTS, Tally
from nki_kernels.plan.matmul_chain import MAX_SIZE, ChainPlan, ChainProblem, priced_plans
from nki_kernels.plan.matmul_schedule import chain_schedule
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.launches import note_work
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.merge import sum_partials
from nki_kernels.tuning.lookup import tuned


def matmul_chain(a: Array, b0: Array, b1: Array, *, activation: str | None = None) -> Array:
    """`activation(a @ b0) @ b1` in one kernel: the middle never goes to HBM.

    `a` is (M, K), `b0` (K, H) and `b1` (H, N), all bfloat16, float16 or float32. Leading
    dimensions broadcast, and `a` may be a vector, as in `numpy.matmul`. Sums are float32, and the
    middle is rounded to the inputs' dtype after the activation, just as by two calls of `matmul`.
    """
    a, b0, b1 = checks.array("a", a), checks.array("b0", b0), checks.array("b1", b1)
    checks.same_dtype(a=a, b0=b0, b1=b1)
    name = "" if activation is None else checks.choice("activation", activation, ACTIVATIONS)
    batch = _check_shapes(a, b0, b1)
    (k, h), n = b0.shape[-2:], b1.shape[-1]
    shape = (*batch, *a.shape[-2:-1], n)
    rows = math.prod(shape[:-1])
    if rows * h * n == 0:
        return np.zeros_like(a, shape=shape)
    note_work(
        flops=2 * rows * h * (k + n),
        hbm_bytes=a.nbytes + b0.nbytes + b1.nbytes + rows * n * a.dtype.itemsize,
        dtype=a.dtype.name,
    )
    tally = Tally(f"a chain of shapes {a.shape}, {b0.shape} and {b1.shape}")
    if k == 0:  # the middle is activation(0), which need not be 0
        a = np.zeros_like(a, shape=(*a.shape[:-1], 1))
        b0 = np.zeros_like(b0, shape=(*b0.shape[:-2], 1, h))
    if math.prod(b0.shape[:-2] + b1.shape[:-2]) == 1:
        operands = [x.reshape(-1, x.shape[-1]) for x in (a, b0, b1)]
    else:
        operands = [x.reshape((1,) * (len(batch) + 2 - x.ndim) + x.shape) for x in (a, b0, b1)]
    return _run(operands, name, a.dtype.name, tally).reshape(shape)


def _check_shapes(a: Array, b0: Array, b1: Array) -> tuple[int, ...]:
    """The leading dimensions of the result."""
    for name, x, least, axes in (("a", a, 1, "M, K"), ("b0", b0, 2, "K, H"), ("b1", b1, 2, "H, N")):
        if x.ndim < least:
            raise ValueError(f"{name} has shape {x.shape}: reshape it to ({axes})")
        if x.shape[-1] > MAX_SIZE:
            raise ValueError(
                f"{name} has shape {x.shape}, and a chain takes at most {MAX_SIZE} columns: "
                "call nk.matmul twice instead"
            )
    for left, x, right, y in (("a", a, "b0", b0), ("b0", b0, "b1", b1)):
        if x.shape[-1] != y.shape[-2]:
            raise ValueError(
                f"{left} has shape {x.shape} and {right} {y.shape}: "
                f"give {right} a row for each of {left}'s {x.shape[-1]} columns"
            )
    try:
        return np.broadcast_shapes(a.shape[:-2], b0.shape[:-2], b1.shape[:-2])
    except ValueError:
        raise ValueError(
            f"a, b0 and b1 have shapes {a.shape}, {b0.shape} and {b1.shape}: "
            "give them leading dimensions that broadcast"
        ) from None


def _run(operands: list[Array], activation: str, out_dtype: str, tally: Tally) -> Array:
    a, b0, b1 = operands
    items = math.prod(np.broadcast_shapes(*(x.shape[:-2] for x in operands)))
    (m, k), (h, n) = a.shape[-2:], b1.shape[-2:]
    problem = ChainProblem(items, m, k, h, n, a.dtype.name, out_dtype, activation)
    settings = current()
    plans = [plan for _, plan in priced_plans(problem, settings.chip, settings.lnc)]
    if plans:
        return _launch(operands, tuned("matmul_chain", problem, plans[0], lambda: plans), tally)
    # The activation acts on each column of the middle alone, so its halves simply add up.
    half = ceil_div(problem.h, 2)
    parts = [
        _run([a, b0[..., columns], b1[..., columns, :]], activation, "float32", tally.times(2))
        for columns in (slice(0, half), slice(half, problem.h))
    ]
    return sum_partials(parts, out_dtype=out_dtype)


def _launch(operands: list[Array], plan: ChainPlan, tally: Tally) -> Array:
    """One launch if that is enough, or else several along the first axis that can be cut."""
    a, _, b1 = operands
    shape = (*np.broadcast_shapes(*(x.shape[:-2] for x in operands)), a.shape[-2])
    blocks = math.prod(shape[:-1]) * ceil_div(shape[-1], plan.block_m)
    elements = max(math.prod(shape) * b1.shape[-1], *(x.size for x in operands))
    if blocks <= plan.most_blocks and elements <= MAX_ELEMENTS:
        schedule = chain_schedule(plan, current().chip, a.dtype.name, a.shape[-1], *b1.shape[-2:])
        return load("nki_kernels.kernels.matmul.chain:chain_kernel")(*operands, schedule)
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    is_rows = axis == len(shape) - 1
    grain = plan.block_m if is_rows else 1
    grains = ceil_div(shape[axis], grain)
    most = max(1, min(grains * plan.most_blocks // blocks, grains * MAX_ELEMENTS // elements))
    size = ceil_div(grains, ceil_div(grains, most)) * grain
    tally = tally.times(ceil_div(shape[axis], size))

    def launch_part(part: slice) -> tuple[Array]:
        index = (*[slice(None)] * axis, part)
        cut = [x[index] if x.shape[axis] > 1 else x for x in operands]
        return (_launch([cut[0], *operands[1:]] if is_rows else cut, plan, tally),)

    return in_equal_slices(shape[axis], size, launch_part, axis)[0]
