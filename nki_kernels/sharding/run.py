"""Where every op's function ends: running its call, on a mesh if it was given one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Arrays, Call
from nki_kernels.core.run import run
from nki_kernels.runtime.launches import note_work
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.sharding.execute import execute
from nki_kernels.sharding.layout import Layout
from nki_kernels.sharding.mesh import Mesh, check_mesh, device_count
from nki_kernels.sharding.planner import fastest_mesh
from nki_kernels.sharding.shards import layout_on

_only_looking: ContextVar[bool] = ContextVar("only_looking", default=False)


class _Found(Exception):
    """Carries a call out of an op, which has by then checked its arguments and run nothing."""


def run_on(mesh: Any, call: Call) -> Arrays:
    """The results of a call, by name. `mesh` is the caller's argument, still unchecked."""
    check_mesh(mesh, call.op)
    work = call.op.work(_as_timed(call))
    if _only_looking.get():
        if work is None:  # A pass that only prepares for the main one.
            return {name: Spec(t.shape, t.dtype) for name, t in call.results.items()}
        raise _Found(call)
    if work is not None:
        once = sum(tensor.nbytes for tensor in (call.operands | call.results).values())
        note_work(work.flops, once if work.nbytes is None else work.nbytes, work.dtype)
    if mesh is None or 0 in call.sizes.values():
        return run(call)
    call, found = _laid_out(call, mesh)
    return execute(call, found) if len(found.shards) > 1 else run(call)


def _as_timed(call: Call) -> Call:
    """With the lengths that only the timing model sees, so that the work is that of the time."""
    known = {name: getattr(x, "followed", None) for name, x in call.arguments.items()}
    known = {name: values for name, values in known.items() if values is not None}
    return call.given(**known) if known else call


def call_of(function: Callable[..., Any], *args: Any, **options: Any) -> Call | None:
    """The checked call that an op's function would run, if it would run one."""
    token = _only_looking.set(True)
    try:
        launches_of(function, *args, **options)
    except _Found as found:
        return found.args[0]
    finally:
        _only_looking.reset(token)
    return None


def layout(op: Callable[..., Any], *args: Any, mesh: Mesh | int, **options: Any) -> Layout:
    """How `op(*args, mesh=mesh, **options)` would be spread over the devices. `Spec`s serve."""
    call = call_of(op, *args, mesh=mesh, **options)
    if call is None or 0 in call.sizes.values():
        raise ValueError(
            "the call has no layout: it has an empty dimension, or is not one of our ops"
        )
    return _laid_out(call, Mesh() if mesh is None else mesh)[1]


def _laid_out(call: Call, mesh: Mesh | int) -> tuple[Call, Layout]:
    """The call, with every result that its merges make, and its layout."""
    if call.op.reduction:
        call = call.giving(**dict.fromkeys(call.op.reduction.merged_with.values(), "float32"))
    chosen = mesh if isinstance(mesh, Mesh) else fastest_mesh(call, device_count(mesh))
    return call, layout_on(call, chosen)
