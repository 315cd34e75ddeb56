"""The float64 reference against PyTorch's autograd."""

import numpy as np
import pytest

from nki_kernels_reference.attention import attention
from nki_kernels_reference.attention_backward import (
    attention_backward,
)
from tests.attention_backward.helpers import NAMES, normal, operands

torch = pytest.importorskip("torch")


def leaf(array):
    return torch.tensor(array, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_autograd_of_pytorchs_own_attention(causal):
    q, k, v, d_out = operands(2, 4, 2, 9, 9, 8, 5)
    leaves = [leaf(x) for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(
        *leaves, is_causal=causal, enable_gqa=True
    )
    out.backward(torch.tensor(d_out, dtype=torch.float64))
    found = attention_backward(q, k, v, None, None, d_out, causal=causal)
    for gradient, tensor in zip(found, leaves, strict=False):
        np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=1e-12)


@pytest.mark.parametrize("given", [False, True], ids=["recomputed", "from out and lse"])
@pytest.mark.parametrize("bias_shape", [(2, 4, 7, 11), (4, 1, 11), (7, 1), (11,), ()])
def test_agrees_with_autograd_under_every_option(bias_shape, given):
    q, k, v, d_out = operands(2, 4, 2, 7, 11, 8, 5)
    bias, sinks, d_lse = normal(bias_shape, seed=1), normal(4, seed=2), normal((2, 4, 7), seed=3)
    mask = normal((2, 1, 7, 11), seed=4) > -1
    q_ids, k_ids = np.arange(4, 11) // 6, np.arange(11) // 6

    tq, tk, tv, t_bias, t_sinks = leaves = [leaf(x) for x in (q, k, v, bias, sinks)]
    ahead = np.arange(11) - np.arange(4, 11)[:, None]
    keep = mask & (ahead >= -3) & (ahead <= 1) & (q_ids[:, None] == k_ids)
    products = 0.7 * tq @ tk.repeat_interleave(2, dim=1).mT
    logits = (3 * torch.tanh(products / 3) + t_bias).masked_fill(torch.tensor(~keep), -torch.inf)
    logits = torch.cat([logits, t_sinks.reshape(4, 1, 1).expand(2, 4, 7, 1)], dim=-1)
    out = logits.softmax(-1)[..., :-1] @ tv.repeat_interleave(2, dim=1)
    loss = (out * torch.tensor(d_out)).sum() + (logits.logsumexp(-1) * torch.tensor(d_lse)).sum()
    loss.backward()

    v = v.swapaxes(2, 3)
    options = {
        "scale": 0.7, "softcap": 3, "window": (3, 1), "bias": bias, "mask": mask, "sinks": sinks,
        "segment_ids": (q_ids, k_ids), "transpose_v": True,
    }  # fmt: skip
    forward = attention(q, k, v, return_lse=True, **options) if given else (None, None)
    found = attention_backward(q, k, v, *forward, d_out, d_lse=d_lse, **options)
    found = found._replace(dv=found.dv.swapaxes(2, 3))
    for name, gradient, tensor in zip(NAMES, found, leaves, strict=True):
        assert gradient.shape == tensor.shape
        np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=1e-12, err_msg=name)
