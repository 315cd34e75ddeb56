"""What every custom op shares: its name, checks, autocast, settings, and inlining."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.library import CustomOpDef

from nki_kernels.runtime.settings import chosen_mode, current, using
from nki_kernels.torch.tensors import FLOATS, common_device

Backward = TypeVar("Backward", bound=Callable)

_LIBRARY = torch.library.Library("nki_kernels", "FRAGMENT")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastXLA", "AutocastPrivateUse1")  # the last is "neuron"


def define(fake: Callable, *, autocast: tuple[str, ...] = ()) -> Callable[[Callable], CustomOpDef]:
    """Register a function as `torch.ops.nki_kernels.<its name>`, for every device.

    `fake` takes the same arguments, checks them and returns empty outputs. `autocast` names the
    arguments that `torch.autocast` lowers.
    """

    def register(body: Callable) -> CustomOpDef:
        signature = inspect.signature(body)

        def checked(function: Callable) -> Callable:
            @functools.wraps(body)
            def call(*args: Any) -> Any:
                _refuse_forward_mode()
                bound = signature.bind(*args)
                bound.apply_defaults()
                common_device(**{n: x for n, x in bound.arguments.items() if isinstance(x, Tensor)})
                return function(*bound.args)

            return call

        op = torch.library.custom_op(
            f"nki_kernels::{body.__name__}", checked(body), mutates_args=()
        )
        op.register_fake(checked(fake))
        op.register_autograd(_refuse_second_derivative)  # until the op registers its own
        op.register_torch_dispatch(FunctionalTensorMode, functools.partial(_inline, checked(body)))
        if autocast:
            lowered = [name in autocast for name in signature.parameters]
            for key in _AUTOCAST_KEYS:
                _LIBRARY.impl(body.__name__, functools.partial(_under_autocast, op, lowered), key)
        return op

    return register


def autocast_input(value: Any) -> Any:
    """A floating-point tensor in the dtype of the `torch.autocast` in force; the rest as it is."""
    if not isinstance(value, Tensor) or value.dtype not in FLOATS or value.is_meta:
        return value
    device = value.device.type
    return (
        value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value
    )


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
        return {"mode": chosen_mode(), "target": settings.chip.name, "lnc": settings.lnc}

    here = in_force()
    return {} if here == contextvars.Context().run(in_force) else here


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        "the kernels have no second derivative of attention or of a fused activation: "
        "compute that part with PyTorch's own functions"
    )


def _refuse_forward_mode() -> None:
    """PyTorch would give a custom op's output a tangent of zero, without a word."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "the kernels have no forward-mode derivatives (jvp, jacfwd): use backward()"
        )


def _under_autocast(op: CustomOpDef, lowered: list[bool], *args: Any) -> Any:
    inputs = [autocast_input(x) if low else x for x, low in zip(args, lowered, strict=False)]
    with torch._C._DisableAutocast():
        return op(*inputs)


def _inline(body: Callable, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Under torch.compile, put a "neuron" op's launches in the graph. Other devices keep the op."""
    if args[0].device.type != "neuron" or not all(_is_plain(kind) for kind in types):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return body(*args)


def _is_plain(kind: type) -> bool:
    """False for a wrapper such as DTensor, which must hand over its local tensors first."""
    return kind is Tensor or kind.__module__.startswith("torch._subclasses")
