"""The attention custom op, and the op that is its backward."""

from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops import attention as forward_op
from nki_kernels.ops import attention_backward as backward_op
from nki_kernels.plan.attention_problem import Band
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import as_in_forward, define, note_settings
from nki_kernels.torch.tensors import check_floats, without_repeats


def fake_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    check_floats(q=q, k=k, v=v)
    rows = q.shape[:-1]
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.float32)


@define(fake_attention, autocast=("q", "k", "v"))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    sinks: Tensor | None = None,
    low: int | None = None,
    high: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of `nki_kernels.attention`.

    Query i sees key j if `low <= j - i <= high`. None leaves a side open, so `high=0` alone is
    PyTorch's `is_causal`.
    """
    check_floats(q=q, k=k, v=v, bias=bias, sinks=sinks)
    options = _options(without_repeats(bias), mask, segment_ids, sinks, low, high, scale, softcap)
    return run(forward_op.attention, q, k, v, return_lse=True, **options)


def _options(*values: Any) -> dict[str, Any]:
    """The ops' positional options as the keywords of the numpy functions."""
    bias, mask, segment_ids, sinks, low, high, scale, softcap = values
    return {
        "bias": bias,
        "mask": without_repeats(mask),
        "segment_ids": segment_ids,
        "sinks": sinks,
        "window": Band(*(None if side is None else int(side) for side in (low, high))),
        "scale": scale,
        "softcap": softcap,
    }


def empty_gradients(q: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    """A tensor like each input. An op can't return None, so an absent one has no elements."""
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (q, *others))


def _fake_backward(*args: Any) -> tuple[Tensor, ...]:
    q, k, v, _, _, _, _, bias, _, _, sinks, *_, bias_grad = args
    return empty_gradients(q, k, v, bias if bias_grad else None, sinks)


@define(_fake_backward)
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    sinks: Tensor | None = None,
    low: int | None = None,
    high: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias_grad: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v, bias and sinks. Those not computed are empty tensors."""
    bias = bias if bias_grad else without_repeats(bias)
    options = _options(bias, mask, segment_ids, sinks, low, high, scale, softcap)
    tensors = (q, k, v, out, lse, d_out)
    d_q, d_k, d_v, *optional = run(
        backward_op.attention_backward, *tensors, d_lse=d_lse, bias_grad=bias_grad, **options
    )
    d_bias, d_sinks = (q.new_empty(0) if x is None else x for x in optional)
    return d_q, d_k, d_v, d_bias, d_sinks


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.numbers = inputs[7:]
    ctx.set_materialize_grads(False)
    note_settings(ctx)


@as_in_forward
def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, bias, mask, segment_ids, sinks, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    bias_grad = bias is not None and ctx.needs_input_grad[3]
    *d_qkv, d_bias, d_sinks = attention_backward(
        q, k, v, out, lse, d_out, d_lse, bias, mask, segment_ids, sinks, *ctx.numbers, bias_grad
    )
    d_bias, d_sinks = d_bias if bias_grad else None, None if sinks is None else d_sinks
    return (*d_qkv, d_bias, None, None, d_sinks, None, None, None, None)


attention.register_autograd(_backward, setup_context=_save)
