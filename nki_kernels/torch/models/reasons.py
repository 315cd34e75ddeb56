"""Why a module of transformers isn't fused, or isn't on the kernels at all."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from nki_kernels.torch.models import decoder, loss
from nki_kernels.torch.models.attention import NAME
from nki_kernels.torch.models.plain import is_plain_linear, obstacle

_UNFUSED = "so it runs unfused, on the kernels"


def reasons_in(model: nn.Module) -> dict[nn.Module, list[str]]:
    """For each module that there is something to say of. None are listed for one that is fused."""
    found: dict[nn.Module, list[str]] = {}
    for module in model.modules():
        role = getattr(module, "nki_role", None)
        if isinstance(module, PreTrainedModel):
            found[module] = _of_model(module, role)
        elif role is not None:
            found[module] = _of_part(module, role)
        if role == "mlp" and decoder.activation_of(module):
            found[module.get_submodule("act_fn")] = []
    return found


def _of_model(model: Any, role: str | None) -> list[str]:
    reasons = []
    if role == "language model" and (why := loss.obstacle_to_fusing(model)):
        reasons.append(f"{why}, so PyTorch computes the loss")
    if any(isinstance(x, PreTrainedModel) for x in model.modules() if x is not model):
        return reasons
    if (attention := model.config._attn_implementation) != NAME:
        reasons.append(f'its attention is "{attention}", which is not on the kernels')
    if not any(getattr(x, "nki_role", None) == "layer" for x in model.modules()):
        reasons.append("it has no fused layers, so PyTorch computes what lies between its modules")
    return reasons


def _of_part(module: Any, role: str) -> list[str]:
    if role == "layer":
        unlike = not hasattr(module.self_attn, "nki_role")
        return ["its attention is of another kind, so PyTorch computes its RoPE"] * unlike
    reasons = [f"it {why}, {_UNFUSED}"] if (why := obstacle(module)) else []
    for name, part in module.named_children():
        if name.endswith("_proj") and not is_plain_linear(part):
            reasons.append(f"{name} {obstacle(part) or 'is no plain linear layer'}, {_UNFUSED}")
    if role == "mlp" and not decoder.activation_of(module):
        why = obstacle(module.act_fn) or "is not one of ours"
        reasons.append(f"its activation {why}, so PyTorch computes the gating")
    return reasons
