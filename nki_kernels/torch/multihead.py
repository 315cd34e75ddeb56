"""`nn.MultiheadAttention` on the kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from nki_kernels.torch.functional import attention, linear, matmul, softmax
from nki_kernels.torch.matmul_ops import product
from nki_kernels.torch.sums import broadcast, broadcast_add


class MultiheadAttention(nn.MultiheadAttention):
    """With `need_weights=False` it runs flash attention. Otherwise it has to store the scores."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask: pass that mask too")
        q, k, v = self._heads(query, key, value)
        square = q.shape[2] == k.shape[2] and self.bias_k is None and not self.add_zero_attn
        # The hint replaces the mask. Beside padding, only if it can have one meaning.
        causal = is_causal and not need_weights and (square or key_padding_mask is None)
        masks = self._masks(None if causal else attn_mask, key_padding_mask, q, k)
        k, v, masks = self._with_added_keys(k, v, masks)
        bias, keep = _merged(masks)
        rate = self.dropout if self.training else 0.0

        weights = None
        if need_weights:
            weights = nn.functional.dropout(_weights(q, k, bias, keep), rate)
            out = matmul(weights.to(v.dtype), v)
            weights = (_mean_of_heads(weights) if average_attn_weights else weights).to(v.dtype)
        else:
            terms: dict[str, Any] = {"bias": bias, "mask": keep, "dropout_p": rate}
            out = attention(q, k, v, causal=causal, query_offset=0, **terms)  # type: ignore[assignment]

        tokens = out.transpose(1, 2) if self.batch_first else out.permute(2, 0, 1, 3)
        out = linear(tokens.flatten(2), self.out_proj.weight, self.out_proj.bias)
        if query.ndim == 3:
            return out, weights
        return out.squeeze(0 if self.batch_first else 1), None if weights is None else weights[0]

    def _heads(self, *inputs: Tensor) -> list[Tensor]:
        """The projections, as (batch, heads, tokens, dim)."""
        if {x.ndim for x in inputs} not in ({2}, {3}):
            shapes = [tuple(x.shape) for x in inputs]
            raise ValueError(f"query, key and value have shapes {shapes}: give all 2 or 3 axes")
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and inputs[0] is inputs[1] is inputs[2]:
            made = list(linear(inputs[0], packed, bias).chunk(3, dim=-1))
        else:
            apart = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            weights = apart if packed is None else packed.chunk(3)
            biases = (None, None, None) if bias is None else bias.chunk(3)
            made = [linear(*each) for each in zip(inputs, weights, biases, strict=True)]
        if inputs[0].ndim == 2:
            return [self._by_head(x[None]) for x in made]
        return [self._by_head(x if self.batch_first else x.transpose(0, 1)) for x in made]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _masks(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
    ) -> list[Tensor]:
        """Those that are given, with the scores' four axes. True hides."""
        (batch, heads, queries, _), keys, masks = q.shape, k.shape[2], []
        if attn_mask is not None:
            _check_shape("attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
            masks.append(
                attn_mask.unflatten(0, (batch, heads) if attn_mask.ndim == 3 else (1, 1, -1))
            )
        if padding is not None:
            _check_shape("key_padding_mask", torch.atleast_2d(padding), (batch, keys))
            masks.append(padding.reshape(batch, 1, 1, keys))
        return masks

    def _with_added_keys(
        self, k: Tensor, v: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """`add_bias_kv` and `add_zero_attn` each append a key that every query sees."""
        one, added = (*k.shape[:2], 1, self.head_dim), []
        if self.bias_k is not None and self.bias_v is not None:
            biases = (self._by_head(x.to(k.dtype)) for x in (self.bias_k, self.bias_v))
            added.append([broadcast(x, one) for x in biases])
        if self.add_zero_attn:
            added.append([k.new_zeros(one)] * 2)
        if not added:
            return k, v, masks
        k, v = (torch.cat(parts, dim=2) for parts in zip((k, v), *added, strict=True))
        return k, v, [nn.functional.pad(mask, (0, len(added))) for mask in masks]


def _check_shape(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(mask.shape == shape for shape in shapes):
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {tuple(mask.shape)}: it must be {allowed}")


def _merged(masks: list[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    """What is added to the scores, and which of them are kept."""
    bias = keep = None
    for mask in masks:
        if mask.dtype == torch.bool:
            keep = ~mask if keep is None else keep & ~mask
        else:
            bias = mask if bias is None else broadcast_add(bias, mask, torch.float32)
    return bias, keep


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, keep: Tensor | None) -> Tensor:
    scores = product(q * q.shape[3] ** -0.5, k, None, torch.float32, transpose_b=True)
    if bias is not None:
        scores = broadcast_add(scores, bias, torch.float32)
    return softmax(scores if keep is None else scores.where(keep, -torch.inf))


def _mean_of_heads(weights: Tensor) -> Tensor:
    batch, heads, queries, keys = weights.shape
    shares = weights.new_full((1, heads), 1 / heads)
    return matmul(shares, weights.flatten(2)).view(batch, queries, keys)
