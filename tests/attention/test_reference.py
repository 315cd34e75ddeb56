"""The reference itself, against PyTorch in float64."""

import numpy as np
import pytest
from hypothesis import given

from nki_kernels_reference import attention as reference
from tests.attention.helpers import BF16, calls, operands

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


def wide(array):
    return torch.from_numpy(np.array(array, np.float64))


def additive_mask(q, k, options):
    """The bias and all the masks as one term, built from torch's triangles."""
    queries, keys = q.shape[2], k.shape[2]
    keep = torch.ones(queries, keys, dtype=torch.bool)
    window = options.get("window", (None, None))
    left, right = (window - 1, 0) if isinstance(window, int) else window
    if options.get("causal"):
        keep = keep.tril(keys - queries)
    if right is not None:
        keep = keep.tril(keys - queries + right)
    if left is not None:
        keep = keep.triu(keys - queries - left)
    keep = keep & torch.tensor(options.get("mask", True))
    if "segment_ids" in options:
        q_ids, k_ids = map(torch.tensor, options["segment_ids"])
        keep = keep & (q_ids[:, :, None] == k_ids[:, None, :])[:, None]
    term = torch.where(keep, wide(options.get("bias", 0)), -torch.inf)
    return term.expand(*q.shape[:3], keys)


@given(calls(longest=40))
def test_agrees_with_torch(call):
    q, k, v, options = call
    out, lse = reference.attention(q, k, v, return_lse=True, **options)
    q, k, v = wide(q), wide(k), wide(v).mT if options.get("transpose_v") else wide(v)
    scale = options.get("scale", q.shape[3] ** -0.5)
    term = additive_mask(q, k, options)
    logits = scale * q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT
    if cap := options.get("softcap"):
        term = term + cap * torch.tanh(logits / cap) - logits
    if "sinks" in options:
        # A sink is one more key, with zeros for k and v and the sink for its bias.
        k, v, logits = (
            torch.nn.functional.pad(x, pad)
            for x, pad in ((k, (0, 0, 0, 1)), (v, (0, 0, 0, 1)), (logits, (0, 1)))
        )
        sinks = wide(options["sinks"])[:, None, None].expand(*q.shape[:3], 1)
        term = torch.cat([term, sinks], dim=3)
    want = sdpa(q * scale, k, v, attn_mask=term, scale=1.0, enable_gqa=True)
    np.testing.assert_allclose(out, want, atol=1e-12)
    np.testing.assert_allclose(lse, torch.logsumexp(logits + term, dim=3), atol=1e-12)


@pytest.mark.slow  # for its import
def test_causal_is_torchs_lower_right():
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = operands(5, 9, dtype=np.float32)
    want = sdpa(wide(q), wide(k), wide(v), attn_mask=causal_lower_right(5, 9))
    np.testing.assert_allclose(reference.attention(q, k, v, causal=True), want, atol=1e-12)


def test_the_baseline_errs_as_plain_torch_does_in_bfloat16():
    q, k, v = operands(256, 256, 64)
    exact = reference.attention(q, k, v)
    tq, tk, tv = (wide(x).bfloat16() for x in (q, k, v))
    plain = (torch.softmax(tq @ tk.mT / 8, dim=3) @ tv).double().numpy()
    ours = reference.attention(q, k, v, precision=BF16)
    assert np.abs(ours - exact).max() == pytest.approx(np.abs(plain - exact).max(), rel=0.2)


def test_the_tolerance_notices_one_missing_key():
    q, k, v = operands(256, 256, 64)
    error = reference.attention(q, k, v) - reference.attention(q, k[:, :, 1:], v[:, :, 1:])
    assert np.abs(error).max() > 5 * reference.attention_tolerance(q, k, v)
