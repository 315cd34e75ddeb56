"""Running a checked matmul on one device: reshape the batch, plan, and launch once or more."""

import itertools
import math
from dataclasses import replace

from nki_kernels.arrays import Array
from nki_kernels.ops.matmul_call import TERMS, MatmulCall
from nki_kernels.ops.slices import in_equal_slices
from nki_kernels.plan.matmul import MatmulPlan, legal_plans, plan_matmul
from nki_kernels.plan.matmul_launches import launch_problem
from nki_kernels.plan.matmul_problem import MatmulProblem
from nki_kernels.plan.matmul_schedule import schedule
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.merge import sum_partials
from nki_kernels.tuning.lookup import tuned

KERNEL = "nki_kernels.kernels.matmul.kernel:matmul_kernel"


def run(call: MatmulCall) -> Array:
    """The result of a call that has no empty dimension."""
    simple = simplified(call)
    part = _launch_problem(simple)
    return _in_pieces(simple, part, (*part.batch, part.m, part.n), 0).reshape(call.shape)


def first_plan(call: MatmulCall) -> MatmulPlan:
    """The plan of the launches that `run` would make."""
    simple = simplified(call)
    return _plan(_launch_problem(simple), simple.pins)


def _launch_problem(call: MatmulCall) -> MatmulProblem:
    settings = current()
    return launch_problem(call.problem(), settings.chip, settings.lnc, call.pins)


def _plan(problem: MatmulProblem, pins: MatmulPlan) -> MatmulPlan:
    question = problem, current().chip, current().lnc, pins
    planned = plan_matmul(*question).plan
    return tuned(
        "matmul", (problem, pins), planned, lambda: [each.plan for each in legal_plans(*question)]
    )


def _launch(call: MatmulCall) -> Array:
    problem = call.problem()
    decided = schedule(problem, current().chip, _plan(problem, call.pins), call.factor)
    return load(KERNEL)(call.a, call.b, call.scale, call.bias, call.residual, decided)


def _in_pieces(call: MatmulCall, part: MatmulProblem, sizes: tuple[int, ...], axis: int) -> Array:
    """Cut the axes of the result from `axis` on to `sizes`, and then K."""
    if axis == len(sizes):
        return _launch(call) if part.k == call.depth else _over_k(call, part)
    name = {len(sizes) - 2: "m", len(sizes) - 1: "n"}.get(axis, "batch")

    def piece(cut: slice) -> tuple[Array]:
        return (_in_pieces(_sliced(call, name, axis, cut), part, sizes, axis + 1),)

    return in_equal_slices(call.shape[axis], sizes[axis], piece, axis)[0]


def _over_k(call: MatmulCall, part: MatmulProblem) -> Array:
    """Launches give unrounded sums over parts of K, and one more adds them and ends the job."""
    bare = replace(call, factor=1.0, activation=None, out_dtype=part.out_dtype)
    bare = replace(bare, scale=None, bias=None, residual=None)
    starts = range(0, call.depth, part.k)
    sums = [_launch(_sliced(bare, "k", 0, slice(start, start + part.k))) for start in starts]
    return sum_partials(sums, **call.epilogue)


def _sliced(call: MatmulCall, name: str, result_axis: int, cut: slice) -> MatmulCall:
    """The call with every array that has the named axis cut along it, unless it broadcasts."""
    a_axes = ("k", "m") if call.transpose_a else ("m", "k")
    b_axes = ("n", "k") if call.transpose_b else ("k", "n")
    changes = {}
    for key, array in call.arrays.items():
        axes = {"a": a_axes, "b": b_axes}.get(key, ("m", "n"))
        if name == "batch" or name in axes:
            axis = result_axis if name == "batch" else array.ndim - 2 + axes.index(name)
            changes[key] = array[(*[slice(None)] * axis, cut)] if array.shape[axis] > 1 else array
    return replace(call, **changes)


def simplified(call: MatmulCall) -> MatmulCall:
    """The same work, in the form that is planned and launched."""
    return _batch_as_rows(_merged_batch(call))


def _merged_batch(call: MatmulCall) -> MatmulCall:
    """Merge neighbouring batch axes along which the same arrays broadcast."""
    arrays = call.arrays
    axes = [axis for axis, size in enumerate(call.shape[:-2]) if size > 1] or [0]
    runs = itertools.groupby(axes, lambda axis: [x.shape[axis] > 1 for x in arrays.values()])
    groups = [list(group) for _, group in runs]

    def merged(array: Array) -> Array:
        batch = (math.prod(array.shape[axis] for axis in group) for group in groups)
        return array.reshape(*batch, *array.shape[-2:])

    return replace(call, **{name: merged(array) for name, array in arrays.items()})


def _batch_as_rows(call: MatmulCall) -> MatmulCall:
    """Matrices of `a` that share a `b` are the rows of a taller one, which fills tiles better."""
    items, m, _ = call.shape[-3:]
    if call.transpose_a or call.b.shape[-3] > 1:
        return call
    stacked = {"a": call.a}
    for name in TERMS:
        term = getattr(call, name)
        if term is not None and term.shape[-3:-1] != (1, 1):
            if term.shape[-3:-1] != (items, m):
                return call
            stacked[name] = term
    rows = {n: x.reshape(*x.shape[:-3], 1, items * m, x.shape[-1]) for n, x in stacked.items()}
    return replace(call, **rows)
