"""The gradients of custom ops, by the names of their arguments, under the forward's settings."""

import contextvars
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from nki_kernels.core.op import Op
from nki_kernels.runtime.settings import LIMITS, chosen_mode, current, using
from nki_kernels.torch.library import DESCRIBED, Arguments, named, parameters

Backward = TypeVar("Backward", bound=Callable)
Gradients: TypeAlias = Callable[[Arguments, Collection[str]], dict[str, Tensor]]
"""From arguments, results and their gradients "d_<result>", to those of the named inputs."""


def differentiate(op: Op, gradients: Gradients, reads: Collection[str]) -> None:
    """Give the custom op of a description its backward, which reads these arguments and results."""

    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        arguments = named(op.schema, inputs)
        ctx.results = list(op.results(arguments))
        outputs = output if isinstance(output, tuple) else (output,)
        values = arguments | dict(zip(ctx.results, outputs, strict=True))
        save(ctx, arguments.keys(), {name: x for name, x in values.items() if name in reads})
        ctx.set_materialize_grads("out" not in reads and "lse" not in reads)
        ctx.mark_non_differentiable(*(values[name] for name in op.saved))

    @as_in_forward
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        names = (f"d_{name}" for name in ctx.results)
        return input_gradients(ctx, gradients, dict(zip(names, upstream, strict=True)))

    DESCRIBED[op].register_autograd(backward, setup_context=setup_context)


def differentiate_saving(op: Op, gradients: Gradients) -> None:
    """The same for an op with `saved` results. If a call saved none, its backward runs it again."""
    names = list(parameters(op.schema))

    def with_saved(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
        if not saved["save"]:
            again = DESCRIBED[op](**{name: saved.get(name) for name in names} | {"save": True})
            saved = saved | dict(zip(op.saved, again[-len(op.saved) :], strict=True))
        return gradients(saved, wanted)

    differentiate(op, with_saved, {*names, *op.saved} - {"residual"})


def learns(*tensors: Tensor | None) -> bool:
    """Whether autograd follows any of them."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def save(ctx: Any, inputs: Collection[str], values: Arguments) -> None:
    """Keep these for `input_gradients`. torch.compile traces both, so they take no `Op`."""
    tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
    ctx.save_for_backward(*tensors.values())
    ctx.inputs, ctx.tensors = list(inputs), list(tensors)
    ctx.others = {name: x for name, x in values.items() if name not in tensors}
    note_settings(ctx)


def input_gradients(
    ctx: Any, gradients: Gradients, upstream: Arguments
) -> tuple[Tensor | None, ...]:
    """What a backward returns: a gradient or None for each of the inputs."""
    saved = ctx.others | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True)) | upstream
    if "d_out" in saved and saved["d_out"] is None:
        saved["d_out"] = torch.zeros_like(saved["out" if "out" in saved else "lse"])  # of a loss
    needs = zip(ctx.inputs, ctx.needs_input_grad, strict=False)
    wanted = [name for name, is_needed in needs if is_needed]
    found = gradients(saved, wanted)
    return tuple(found.get(name) if name in wanted else None for name in ctx.inputs)


def differentiate_by(forward: Op, op: Op) -> None:
    """Take the gradients from the custom op of `op`. A flag "<x>_grad" asks it for that of x."""

    def gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
        flags = {f"{name}_grad": name in wanted for name in saved}
        arguments = {name: (flags | saved).get(name) for name in parameters(op.schema)}
        made = DESCRIBED[op](**arguments)
        results = zip(
            op.results(arguments), made if isinstance(made, tuple) else [made], strict=True
        )
        found = {name.removeprefix("d"): gradient for name, gradient in results}
        return {"residual": saved["d_out"]} | found  # A residual is added last.

    differentiate(forward, gradients, parameters(op.schema))


def note_settings(ctx: Any) -> None:
    """Keep what `nk.using` has chosen for this forward pass, for `as_in_forward`."""
    ctx.settings = {} if torch.compiler.is_compiling() else _chosen_settings()


def as_in_forward(backward: Backward) -> Backward:
    """Have `backward` run with its forward's settings, unless an `nk.using` around it has others.

    Settings belong to a thread, and autograd runs a device's backward on a thread of its own.
    """

    @functools.wraps(backward)
    def call(ctx: Any, *gradients: Any) -> Any:
        if not ctx.settings or _chosen_settings():
            return backward(ctx, *gradients)
        with using(**ctx.settings):
            return backward(ctx, *gradients)

    return cast(Backward, call)


def _chosen_settings() -> dict[str, Any]:
    """The arguments of `using` for the settings in force, or none if these are the defaults."""

    def in_force() -> dict[str, Any]:
        settings = current()
        limits = {name: getattr(settings, name) for name in LIMITS}
        return {"mode": chosen_mode(), "target": settings.chip.name, "lnc": settings.lnc, **limits}

    here = in_force()
    return {} if here == contextvars.Context().run(in_force) else here
