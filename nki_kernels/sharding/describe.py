"""Finding the layout of a call, for running it or for looking at it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nki_kernels.runtime.profiling import profile
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.layout import Layout
from nki_kernels.sharding.mesh import Mesh, check_mesh, device_count
from nki_kernels.sharding.planner import Problem, plan_layout

_only_looking: ContextVar[bool] = ContextVar("only_looking", default=False)


class _Found(Exception):
    """Carries a layout out of an op, which has by then checked its arguments and run nothing."""


def layout(op: Callable[..., Any], *args: Any, mesh: Mesh | int, **options: Any) -> Layout:
    """How `op(*args, mesh=mesh, **options)` would be spread over the devices. `Spec`s serve."""
    token = _only_looking.set(True)
    try:
        profile(op, *args, mesh=Mesh() if mesh is None else mesh, **options)
    except _Found as found:
        return found.args[0]
    finally:
        _only_looking.reset(token)
    raise ValueError("the call has no layout: it has an empty dimension, or is not one of our ops")


def layout_to_run(problem: Problem, mesh: Mesh | int) -> Layout | None:
    """The layout of an op's call, or None if it has a single shard, which is the plain call."""
    check_mesh(mesh, problem.op)
    settings = current()
    asked = mesh if isinstance(mesh, Mesh) else device_count(mesh)
    found = plan_layout(problem, asked, settings.chip, settings.lnc)
    if _only_looking.get():
        raise _Found(found)
    return found if len(found.shards) > 1 else None
