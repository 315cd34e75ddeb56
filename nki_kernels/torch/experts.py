"""The experts, routers and sparse blocks of transformers on the kernels.

Importing this registers `experts_implementation="nki"`, which covers every family's experts that
are gated MLPs. The routers and blocks are those of the families that `use_kernels` knows.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from nki_kernels.torch.experts_ops import moe, route
from nki_kernels.torch.functional import linear
from nki_kernels.torch.library import autocast_input
from nki_kernels.torch.matmul_ops import product
from nki_kernels.torch.mlp_ops import gated_activation
from nki_kernels.torch.models.plain import ACTIVATIONS, obstacle
from nki_kernels.torch.sums import broadcast, forked, plus

NAME = "nki"


def switch_experts(model: nn.Module) -> None:
    """Choose our implementation in each transformers model whose experts the kernels all take."""
    found = [module for module in model.modules() if _is_experts(module)]
    if isinstance(model, PreTrainedModel) and found and not any(map(_obstacle_to_kernels, found)):
        model.set_experts_implementation(NAME)
    elif found:
        for child in model.children():
            switch_experts(child)


def on_kernels(experts: Any) -> bool:
    return _is_experts(experts) and experts.config._experts_implementation == NAME


def experts_forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    """A layer of experts, by transformers' convention. It reads the weights as they are stored."""
    if why := _obstacle_to_kernels(experts):
        raise ValueError(f'{type(experts).__name__} {why}: use experts_implementation="eager"')
    gating = _gating(experts)
    if experts.has_bias:
        gating |= {"gate_up_bias": experts.gate_up_proj_bias, "down_bias": experts.down_proj_bias}
    gating |= {"transposed": experts.is_transposed, "interleaved": not experts.is_concatenated}
    operands = hidden_states, experts.gate_up_proj, experts.down_proj, top_k_index, top_k_weights
    return moe(*operands, residual=residual, **gating)


def router_forward(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, which the auxiliary loss reads, and the chosen experts' weights and ids."""
    x = hidden_states.reshape(-1, router.hidden_dim)
    normalize = bool(getattr(router, "norm_topk_prob", True))
    if not hasattr(router, "e_score_correction_bias"):
        logits = linear(x, router.weight, getattr(router, "bias", None))
        return logits, *route(logits, router.top_k, normalize=normalize)
    # DeepSeek-V3's logits are float32.
    x, weight = autocast_input(x), autocast_input(router.weight)
    if x.dtype != weight.dtype:
        x, weight = x.float(), weight.float()
    logits = product(x, weight, out_dtype=torch.float32, transpose_b=True)
    options = {"groups": router.num_group, "top_groups": router.topk_group, "scoring": "sigmoid"}
    options |= {"bias": router.e_score_correction_bias, "scale": router.routed_scaling_factor}
    return logits, *route(logits, router.top_k, normalize=normalize, **options)


def sparse_forward(block: Any, hidden_states: Tensor) -> Any:
    out, weights = sparse_block(block, hidden_states)
    return (out, weights) if hasattr(block, "router") else out  # gpt-oss returns both.


def sparse_block(block: Any, h: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The block's result plus `residual`, and the routing weights. It calls each of its parts."""
    if block.training and (noise := getattr(block, "jitter_noise", 0)):
        h = h * torch.empty_like(h).uniform_(1 - noise, 1 + noise)
    x, for_router = forked(h.reshape(-1, h.shape[-1]))
    _, weights, ids = (block.router if hasattr(block, "router") else block.gate)(for_router)
    added = None if residual is None else residual.reshape(x.shape)
    if hasattr(block, "shared_expert") or hasattr(block, "shared_experts"):
        x, for_shared = forked(x)
        added = plus(_shared(block, for_shared.reshape(h.shape)).reshape(x.shape), added)
    if on_kernels(block.experts) and not obstacle(block.experts):
        out = block.experts(x, ids, weights, added)
    else:  # Other code indexes with the ids, and may sum the result over devices.
        out = plus(block.experts(x, ids.long(), weights), added)
    return out.reshape(h.shape), weights


def _shared(block: Any, h: Tensor) -> Tensor:
    """What the expert that every token takes adds. Qwen2-MoE weighs it by a sigmoid."""
    if hasattr(block, "shared_experts"):
        return block.shared_experts(h)
    x, for_gate = forked(h.flatten(0, -2))
    out = block.shared_expert(x)
    gate = broadcast(block.shared_expert_gate(for_gate), out.shape)
    return gated_activation(gate, out, activation="sigmoid")


def _is_experts(module: nn.Module) -> bool:
    """Whether transformers' decorator has given it a choice of implementations."""
    return all(hasattr(module, name) for name in ("is_concatenated", "has_gate", "config"))


def _obstacle_to_kernels(experts: Any) -> str | None:
    """Hooks on all modules are none: they still see the experts, and only miss the activation."""
    if not _gating(experts):
        return "is no gated MLP with an activation that the kernels have"
    if (dtype := experts.down_proj.dtype).itemsize == 1:
        return f"keeps {dtype} with scales of its own"
    act_fn = getattr(experts, "act_fn", None)
    why = isinstance(act_fn, nn.Module) and obstacle(act_fn, among_all=False)
    return f"has an activation that {why}, which a kernel would skip" if why else None


def _gating(experts: Any) -> dict[str, Any]:
    """The arguments of `moe` for its activation, or none if that is not one of ours."""
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        return {}
    function = type(experts)._apply_gate
    if function is GptOssExperts._apply_gate:
        return {"limit": experts.limit, "alpha": experts.alpha, "up_offset": 1.0}
    act_fn = getattr(experts, "act_fn", None)
    name = "silu" if act_fn is nn.functional.silu else ACTIVATIONS.get(type(act_fn).__name__)
    is_plain = function is _default_apply_gate and experts.is_concatenated
    return {"activation": name} if name and is_plain else {}


ExpertsInterface.register(NAME, experts_forward)
