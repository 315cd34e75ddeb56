"""Ragged batches on tensors: packed, paged and padded."""

import pytest
import torch
import torch.nn.functional as F

import nki_kernels.torch as nkt

CU = torch.tensor([0, 5, 5, 12])


def randn(*shape, **options):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)), **options)


def stock(q, k, v, **options):
    """Of one sequence that is (tokens, heads, dim)."""
    arrays = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*arrays, enable_gqa=True, **options).transpose(0, 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_sequences(compiled):
    def attend(q, k, cu):
        return nkt.varlen_attention(q, k, k, cu, cu, causal=True, max_seqlen_k=7)

    q, k = randn(12, 2, 8, requires_grad=True), randn(12, 1, 8, requires_grad=True)
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    each = [stock(q[rows], k[rows], k[rows], is_causal=True) for rows in (slice(5), slice(5, 12))]
    outs = attend(q, k, CU), torch.cat(each)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.square().sum(), (q, k))) for x in outs))


def test_an_fp8_pool_on_the_path_of_device_tensors():
    q, pool = randn(3, 2, 8), randn(3, 4, 1, 8).to(torch.float8_e5m2)
    options = {"block_table": torch.tensor([[2, 0]]), "cache_layout": "NHD", "k_scale": 0.5}
    with nkt.profile() as profile:
        out = nkt.varlen_attention(q, pool, pool, torch.tensor([0, 3]), [0, 6], **options)
    keys = pool.float()[[2, 0]].flatten(0, 1)[:6]
    torch.testing.assert_close(out, stock(q, keys * 0.5, keys))
    assert sum(each.nbytes for each in profile.pytorch if each.kind != "indices") < pool.nbytes


def test_a_filled_prefix_of_a_cache_has_gradients():
    q, k = (randn(2, length, 2, 8, requires_grad=True) for length in (3, 9))
    offset, spans = torch.tensor([2, 6]), torch.tensor([[1, 9], [0, 9]])
    key = torch.arange(9)
    mask = (key <= offset[:, None, None] + key[:3, None]) & (key >= spans[:, :1, None])
    views = [x.transpose(1, 2) for x in (q, k, k)]
    with nkt.profile() as profile, torch.no_grad():
        nkt.attention(*views, causal=True, key_spans=spans, query_offset=offset)
        nkt.attention(*views, causal=True)
    assert not [each for each in profile.pytorch if each.kind != "indices"]
    with nkt.profile():
        out = nkt.attention(*views, causal=True, key_spans=spans, query_offset=offset)
        found = out, *torch.autograd.grad(out.square().sum(), (q, k))
    out = F.scaled_dot_product_attention(*views, mask[:, None])
    torch.testing.assert_close(found, (out, *torch.autograd.grad(out.square().sum(), (q, k))))
