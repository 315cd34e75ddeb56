"""A decoder layer of the Llama kind in four launches: q, k and v; attention; output; the MLP.

Each function takes a stock module, whose class `switch` has given a role. A part that has a hook or
an adapter is called as it always was, and the work around it runs on the unfused kernels.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nki_kernels.torch.experts import sparse_block
from nki_kernels.torch.functional import linear, rms_norm, rope
from nki_kernels.torch.library import autocast_dtype
from nki_kernels.torch.mlp_ops import gated_activation, gated_mlp
from nki_kernels.torch.models import caches, paged, parallel
from nki_kernels.torch.models.attention import NAME, attention_forward
from nki_kernels.torch.models.buckets import CACHE_NAMES, cache_among
from nki_kernels.torch.models.masks import visibility_of
from nki_kernels.torch.models.parallel import local, split_of, weight_of
from nki_kernels.torch.models.plain import activation_of, is_plain, is_plain_linear
from nki_kernels.torch.qkv_ops import qkv_projection
from nki_kernels.torch.sums import forked, plus


def layer_forward(layer: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
    if args:  # Their order differs between the families, and no model passes any.
        return layer.nki_stock.forward(layer, hidden_states, *args, **options)
    x, attention, first = hidden_states, layer.self_attn, layer.input_layernorm
    if not hasattr(layer, "post_feedforward_layernorm"):
        x, _ = _attended(attention, x, first, options, adds=True)
        return _fed_forward(layer.mlp, x, layer.post_attention_layernorm, adds=True)
    # Gemma also norms each half's result, before the residual.
    out, x = _attended(attention, x, first, options, adds=False)
    x = _normed(layer.post_attention_layernorm, out, residual=x)
    out = _fed_forward(layer.mlp, x, layer.pre_feedforward_layernorm, adds=False)
    return _normed(layer.post_feedforward_layernorm, out, residual=x)


def attention_module_forward(module: Any, *args: Any, **options: Any) -> tuple[Tensor, Any]:
    if len(args) > 1 or module.config._attn_implementation != NAME:
        return module.nki_stock.forward(module, *args, **options)
    x = args[0] if args else options.pop("hidden_states")
    return _self_attention(module, x, None, options, adds=False)[0], None


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    return _mlp(mlp, x, None, adds=False)


def norm_forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    if norm.nki_promotes:  # A float32 weight, as QLoRA leaves it, gives a float32 result.
        x = x.to(torch.promote_types(x.dtype, norm.weight.dtype))
    return rms_norm(x, weight_of(norm), eps=_eps(norm), offset=norm.nki_offset, residual=residual)


def _eps(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def _normed(norm: nn.Module | None, x: Tensor, residual: Tensor | None = None) -> Tensor:
    if norm is None:
        return x
    if is_plain(norm, "norm") and (residual is None or residual.dtype == x.dtype):
        return norm_forward(norm, x, residual)
    return plus(norm(x), residual)


def _before(first: nn.Module, x: Tensor, norm: Any) -> tuple[Tensor, dict[str, Any]]:
    """The input of a fused kernel that starts with this linear layer, and its options for the norm.

    The norm goes first where autocast would round its input, or where ranks sum its gradient.
    """
    apart = autocast_dtype(x) != x.dtype or (split_of(first) and torch.is_grad_enabled())
    if norm is None or apart or not is_plain(norm, "norm"):
        return parallel.shared(_normed(norm, x), first), {}
    return x, {"norm_weight": weight_of(norm), "eps": _eps(norm), "norm_offset": norm.nki_offset}


def _after(last: Any, sums: Tensor, residual: Tensor | None) -> Tensor:
    """Finish a result whose last linear layer has its rows shared by the ranks."""
    out = parallel.summed(sums, last)
    if last.bias is not None:
        out = plus(out, parallel.broadcast_bias(last, out))
    return plus(out, residual)


def _fed_forward(mlp: Any, x: Tensor, norm: nn.Module, adds: bool) -> Tensor:
    if is_plain(mlp, "mlp"):
        return _mlp(mlp, x, norm, adds)
    if is_plain(mlp, "sparse") and adds:
        x, residual = forked(x)
        return sparse_block(mlp, _normed(norm, x), residual)[0]
    out = mlp(_normed(norm, x))
    return plus(out[0] if isinstance(out, tuple) else out, x if adds else None)


def mlp_fuses(mlp: Any) -> bool:
    linears = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    splits = [split_of(each) for each in linears]
    alike = splits in ([None] * 3, ["columns", "columns", "rows"])
    return alike and all(is_plain_linear(each) for each in linears) and bool(activation_of(mlp))


def _mlp(mlp: Any, x: Tensor, norm: nn.Module | None, adds: bool) -> Tensor:
    gate, up, down, activation = mlp.gate_proj, mlp.up_proj, mlp.down_proj, activation_of(mlp)
    residual = x if adds else None
    if not mlp_fuses(mlp):
        h = _normed(norm, x)
        if activation is None:
            return _projected(down, mlp.act_fn(gate(h)) * up(h), residual)
        return _projected(down, gated_activation(gate(h), up(h), activation=activation), residual)

    h, options = _before(gate, x, norm)
    options |= {"activation": activation, "gate_bias": local(gate.bias), "up_bias": local(up.bias)}
    weights = (local(each.weight) for each in (gate, up, down))
    if split_of(down):
        return _after(down, gated_mlp(h, *weights, **options), residual)
    return gated_mlp(h, *weights, down_bias=down.bias, residual=residual, **options)


def _projected(last: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    if is_plain_linear(last) and split_of(last) is None:
        return linear(x, last.weight, last.bias, residual=residual)
    return plus(last(x), residual)


def _attended(
    module: Any, x: Tensor, norm: nn.Module, options: dict[str, Any], adds: bool
) -> tuple[Tensor, Tensor]:
    """The attention half of a layer, and the x that goes on beside it."""
    if is_plain(module, "attention") and module.config._attn_implementation == NAME:
        return _self_attention(module, x, norm, options, adds)
    out = module(hidden_states=_normed(norm, x), **options)[0]
    return plus(out, x if adds else None), x


def _self_attention(
    module: Any, x: Tensor, norm: nn.Module | None, options: dict[str, Any], adds: bool
) -> tuple[Tensor, Tensor]:
    cache, mask = cache_among(options), options.get("attention_mask")
    angles = _angles(module, *options["position_embeddings"])
    used = ("attention_mask", "position_embeddings", *CACHE_NAMES)
    options = {name: value for name, value in options.items() if name not in used}
    room = None
    if projections_fuse(module):
        if cache is not None:
            any_order = mask is None or visibility_of(mask) is not None
            room = caches.room_in(
                cache, module.layer_idx, _no_keys(module, x), x.shape[1], any_order
            )
        q, k, v, x = _fused_projections(module, x, norm, angles, room)
    else:
        q, k, v = _projections(module, _normed(norm, x), angles)

    if room is not None:
        k, v = caches.advance(cache, module.layer_idx, k, v)
    elif cache is not None and not paged.write_in_place(cache, module.layer_idx, k, v, options):
        caches.adopt(cache)
        k, v = cache.update(k, v, module.layer_idx, kwargs=options)
    out, _ = attention_forward(
        *(module, q, k, v, mask),
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        softcap=module.attn_logit_softcapping if module.nki_has_softcap else None,
        s_aux=getattr(module, "sinks", None),
        **options,
    )
    return _projected(module.o_proj, out.flatten(2), x if adds else None), x


def _angles(module: Any, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """gpt-oss gives each angle once, and the others give it for both halves of a head."""
    if 2 * cos.shape[-1] == module.head_dim:
        return torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1)
    return cos, sin


def _head_norms(module: Any) -> list[Any]:
    return [module.q_norm, module.k_norm] if hasattr(module, "q_norm") else []


def projections_fuse(module: Any) -> bool:
    linears = module.q_proj, module.k_proj, module.v_proj
    alike = [split_of(each) for each in linears] in ([None] * 3, ["columns"] * 3)
    norms = _head_norms(module)
    if not all(is_plain(norm, "norm") for norm in norms):
        return False
    one_kind = all((_eps(x), x.nki_offset) == (_eps(norms[0]), norms[0].nki_offset) for x in norms)
    return alike and one_kind and all(is_plain_linear(each) for each in linears)


def _no_keys(module: Any, x: Tensor) -> Tensor:
    heads = local(module.k_proj.weight).shape[0] // module.head_dim
    return x.new_empty((len(x), heads, 0, module.head_dim), dtype=autocast_dtype(x))


def _fused_projections(
    module: Any, x: Tensor, norm: Any, angles: tuple[Tensor, Tensor], room: caches.Room | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    linears = {"q": module.q_proj, "k": module.k_proj, "v": module.v_proj}
    norms = _head_norms(module)
    if norms and is_plain(norm, "norm") and _eps(norm) != _eps(norms[0]):
        h, options = _before(module.q_proj, norm(x), None)
    else:
        h, options = _before(module.q_proj, x, norm)
    options |= {f"{name}_bias": local(each.bias) for name, each in linears.items()}
    if norms:
        options |= {"q_norm_weight": weight_of(norms[0]), "k_norm_weight": weight_of(norms[1])}
        options |= {"eps": _eps(norms[0]), "norm_offset": norms[0].nki_offset}
    if room is not None:
        options |= {"k_cache": room.keys, "v_cache": room.values, "positions": room.positions}
    weights = (local(each.weight) for each in linears.values())
    # The x that comes back has its gradient added by the kernel.
    made = qkv_projection(
        h,
        *weights,
        head_dim=module.head_dim,
        cos=angles[0],
        sin=angles[1],
        return_x=h is x,
        **options,
    )
    return made[0], made[1], made[2], made[3] if h is x else x


def _projections(module: Any, h: Tensor, angles: tuple[Tensor, Tensor]) -> list[Tensor]:
    """The same, with each part called."""
    linears = module.q_proj, module.k_proj, module.v_proj
    made = [each(h).unflatten(-1, (-1, module.head_dim)) for each in linears]
    for index, norm in enumerate(_head_norms(module)):
        by_head = module.nki_offset  # Gemma's norms, and so their hooks, get the heads first.
        normed = norm(made[index].transpose(1, 2) if by_head else made[index])
        made[index] = normed.transpose(1, 2) if by_head else normed
    q, k, v = (x.transpose(1, 2) for x in made)
    return [rope(q, *angles), rope(k, *angles), v]
