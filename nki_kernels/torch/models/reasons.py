"""Why a module of transformers isn't fused, or isn't on the kernels at all."""

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from nki_kernels.torch import experts
from nki_kernels.torch.models import loss, switch
from nki_kernels.torch.models.attention import NAME
from nki_kernels.torch.models.plain import (
    activation_of,
    is_patched,
    is_plain_linear,
    obstacle,
    stock_forward,
)

_UNFUSED = "so it runs unfused, on the kernels"


def reasons_in(model: nn.Module) -> dict[nn.Module, list[str]]:
    """For each module that there is something to say of. None are listed for one that is fused."""
    found: dict[nn.Module, list[str]] = {}
    for module in model.modules():
        role = getattr(type(module), "nki_role", None)
        if isinstance(module, PreTrainedModel):
            found[module] = _of_model(module, role)
        elif role is not None:
            found[module] = _of_part(module, role)
        elif experts.on_kernels(module):
            found[module] = []
        elif switch.family_of(type(module)):
            found[module] = ["it hasn't been switched: call use_kernels"]
        found |= {part: [] for part in _done_by_kernels(module, role)}
    return found


def _done_by_kernels(module: Any, role: str | None) -> list[nn.Module]:
    """Its parts that are never called: an activation, or the dropout of attention's weights."""
    if (role == "mlp" and activation_of(module)) or experts.on_kernels(module):
        return [module.act_fn] if isinstance(getattr(module, "act_fn", None), nn.Module) else []
    attention = getattr(getattr(module, "config", None), "_attn_implementation", None)
    forward = stock_forward(type(module)) if attention == NAME else None
    if forward is None or "ALL_ATTENTION_FUNCTIONS" not in forward.__code__.co_names:
        return []
    source = inspect.getsource(forward)
    dropouts = ((n, x) for n, x in module.named_children() if isinstance(x, nn.Dropout))
    return [x for name, x in dropouts if f"self.{name}(" not in source]


def _of_model(model: Any, role: str | None) -> list[str]:
    reasons = []
    if role == "language model" and (why := loss.obstacle_to_fusing(model)):
        reasons.append(f"{why}, so PyTorch computes the loss")
    if role == "language model" and loss.softcap_of(model) is not None:
        reasons.append("PyTorch applies the softcap to the logits that it returns")
    if any(isinstance(x, PreTrainedModel) for x in model.modules() if x is not model):
        return reasons
    if (attention := model.config._attn_implementation) != NAME:
        reasons.append(f'its attention is "{attention}", which is not on the kernels')
    if not any(getattr(x, "nki_role", None) == "layer" for x in model.modules()):
        reasons.append("it has no fused layers, so PyTorch computes what lies between its modules")
    return reasons


def _of_part(module: Any, role: str) -> list[str]:
    if role == "layer" and is_patched(type(module)):
        return ["it has code that was patched in transformers, so PyTorch adds its residuals"]
    if role == "layer":
        unlike = not hasattr(module.self_attn, "nki_role")
        return ["its attention is of another kind, so PyTorch computes its RoPE"] * unlike
    reasons = [f"it {why}, {_UNFUSED}"] if (why := obstacle(module)) else []
    for name, part in module.named_children():
        if name.endswith("_proj") and not is_plain_linear(part):
            reasons.append(f"{name} {obstacle(part) or 'is no plain linear layer'}, {_UNFUSED}")
    if role == "mlp" and not activation_of(module):
        why = obstacle(module.act_fn) or "is not one of ours"
        reasons.append(f"its activation {why}, so PyTorch computes the gating")
    return reasons
