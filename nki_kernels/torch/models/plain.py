"""Whether a fused kernel may stand in for a module, whose own `forward` is then never called."""

from typing import Any

from torch import nn
from torch.nn.modules import module as modules

from nki_kernels.torch.layers import Linear

ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
    **{"GELUActivation": "gelu", "ReLU": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh"},
}
"""Ours, by the name of transformers' class."""
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def obstacle(module: nn.Module) -> str | None:
    """What would be lost if the module were skipped."""
    for kind in _HOOKS:
        # transformers leaves these behind for good. They collect nothing from what we skip.
        hooks = getattr(module, f"_{kind}").values()
        if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
            return "has a hook"
        if getattr(modules, f"_global_{kind}"):
            return "is under a hook on all modules"
    own = module.__dict__.get("forward")
    if own is not None and own is not getattr(module, "nki_split_forward", None):
        return "has a forward of its own"
    return None


def is_plain(module: nn.Module, role: str) -> bool:
    """Whether it is one of our modules with this role, and may be skipped."""
    return getattr(type(module), "nki_role", None) == role and obstacle(module) is None


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) is Linear and module.activation is None and obstacle(module) is None


def activation_of(mlp: Any) -> str | None:
    return None if obstacle(mlp.act_fn) else ACTIVATIONS.get(type(mlp.act_fn).__name__)
