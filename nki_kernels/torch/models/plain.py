"""Whether a fused kernel may stand in for a module, whose own `forward` is then never called."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from nki_kernels.torch.layers import Linear
from nki_kernels.torch.models.parallel import sums_gradient
from nki_kernels.torch.wrappers import home_of

ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
    **{"GELUActivation": "gelu", "ReLU": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"},
}
"""Ours, by the name of transformers' class."""
_DECORATORS = ("transformers", "kernels")
"""Hugging Face's libraries. Their wrappers don't change what a function computes."""
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def obstacle(module: nn.Module, among_all: bool = True) -> str | None:
    """What would be lost if the module were skipped. `among_all` counts hooks on all modules."""
    for kind in _HOOKS:
        if not all(_may_skip(hook, module) for hook in getattr(module, f"_{kind}").values()):
            return "has a hook"
        if among_all and getattr(modules, f"_global_{kind}"):
            return "is under a hook on all modules"
    if hasattr(type(module), "nki_stock") and is_patched(type(module)):
        return "has code that was patched in transformers"
    own = module.__dict__.get("forward")
    if own is not None and own is not getattr(module, "nki_split_forward", None):
        return "has a forward of its own"
    return None


def stock_forward(kind: type[nn.Module]) -> Any:
    """That of a class, without transformers' decorators. None if it is someone else's."""
    if issubclass(kind, torch.jit.ScriptModule):  # Only its instances have one.
        return None
    forward = inspect.unwrap(kind.forward, stop=lambda each: home_of(each)[0] not in _DECORATORS)
    parts = forward, getattr(kind, "_norm", forward)  # Gemma's norms do their work in `_norm`.
    return forward if all(home_of(x)[:2] == ["transformers", "models"] for x in parts) else None


@torch.compiler.assume_constant_result
def is_patched(kind: Any) -> bool:
    """Whether a function that this class of ours stands for has been replaced."""
    forward = stock_forward(kind.nki_stock)
    if forward is None:
        return True
    names = ("apply_rotary_pos_emb", "rotate_half") if kind.nki_role == "attention" else ()
    homes = [home_of(forward.__globals__.get(name, forward)) for name in names]
    return any(home != home_of(forward) and home[0] != "kernels" for home in homes)


def _may_skip(hook: Any, module: nn.Module) -> bool:
    """transformers leaves its capturing hooks behind for good. They want nothing that we skip."""
    return getattr(hook, "__name__", "") == "output_capturing_hook" or sums_gradient(hook, module)


def is_plain(module: nn.Module, role: str) -> bool:
    """Whether it is one of our modules with this role, and may be skipped."""
    return getattr(type(module), "nki_role", None) == role and obstacle(module) is None


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) is Linear and module.activation is None and obstacle(module) is None


def activation_of(mlp: Any) -> str | None:
    return None if obstacle(mlp.act_fn) else ACTIVATIONS.get(type(mlp.act_fn).__name__)
