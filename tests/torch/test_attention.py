"""scaled_dot_product_attention means what PyTorch's does; attention and decode have gradients."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    TOLERANCES,
    assert_close,
    assert_only_kernels,
    assert_same_function,
    causal_window,
    plain_attention,
    random_tensors,
    value_and_gradients,
)

ours = nkt.scaled_dot_product_attention


def stock(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def assert_as_pytorch(tensors, **options):
    assert_same_function(lambda *x: ours(*x, **options), lambda *x: stock(*x, **options), tensors)


@given(
    lengths=st.tuples(st.sampled_from([1, 7, 130]), st.sampled_from([2, 7, 140])),
    heads=st.sampled_from([(1, 1), (2, 1), (4, 2)]),
    masking=st.sampled_from([None, "causal", "boolean", "additive"]),
    scale=st.sampled_from([None, 0.1]),
    dtype=st.sampled_from(list(TOLERANCES)),
)
def test_values_and_gradients_are_pytorchs(lengths, heads, masking, scale, dtype):
    queries, keys = lengths
    shapes = (2, heads[0], queries, 16), (2, heads[1], keys, 16), (2, heads[1], keys, 8), lengths
    *tensors, noise = random_tensors(*shapes, dtype=dtype)
    options = {"scale": scale, "enable_gqa": True, "is_causal": masking == "causal"}
    if masking == "boolean":
        options["attn_mask"] = noise > -0.5
    assert_as_pytorch([*tensors, noise] if masking == "additive" else tensors, **options)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (6, 8), (6, 4), (5, 6)),
        ((3, 5, 8), (3, 6, 8), (3, 6, 8), (3, 1, 6)),
        ((2, 3, 2, 5, 8), (2, 3, 2, 6, 8), (2, 3, 2, 6, 8), (2, 1, 1, 5, 6)),
        ((2, 3, 2, 5, 8), (3, 1, 6, 8), (6, 8), (6,)),
        ((1, 1, 5, 8), (2, 3, 6, 8), (2, 3, 6, 8)),
        ((0, 2, 5, 8), (0, 2, 6, 8), (0, 2, 6, 8)),
        ((1, 2, 0, 8), (1, 2, 6, 8), (1, 2, 6, 8)),
    ],
)
def test_any_rank_broadcasts(shapes):
    assert_as_pytorch(random_tensors(*shapes))


def test_kernels_sum_the_gradients_of_what_is_broadcast_or_repeated():
    tensors = random_tensors((2, 1, 6, 5, 8), (3, 2, 5, 8), (3, 5, 8), (2, 1, 1, 1, 5))
    assert_as_pytorch(tensors, enable_gqa=True)
    assert_only_kernels(lambda *x: ours(*x, enable_gqa=True), tensors)


@pytest.mark.parametrize("kind", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_is_taken_for_what_it_stands_for(kind):
    tensors = random_tensors((1, 2, 5, 8), (1, 2, 6, 8), (1, 2, 6, 8))
    assert_as_pytorch(tensors, attn_mask=kind(5, 6))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_an_expanded_mask_is_not_copied_out(dtype):
    q, row = random_tensors((2, 2, 5, 8), (5,))
    mask = row.relu().to(dtype).expand(2, 2, 5, 5)
    with nkt.profile() as launches:
        assert_as_pytorch([q] * 3, attn_mask=mask)
    assert [row.shapes[-1] for row in launches.rows] == [(1, 1, 1, 5)] * 2


@pytest.mark.parametrize(("queries", "keys", "expected"), [(2, 5, [0, 0.5]), (3, 2, [0, 0.5, 0.5])])
def test_is_causal_aligns_the_first_query_with_the_first_key(queries, keys, expected):
    counts = torch.arange(float(keys))[:, None]
    out = ours(torch.zeros(queries, 1), counts, counts, is_causal=True)
    assert_close(out[:, 0], torch.tensor(expected))


@pytest.mark.parametrize("additive", [False, True])
def test_a_row_without_keys_gives_zeros_and_finite_gradients(additive):
    keep = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    mask = torch.zeros(4, 4).masked_fill(~keep, -torch.inf) if additive else keep
    assert_same_function(
        lambda *x: ours(*x, mask), lambda *x: stock(*x, keep), random_tensors(*[(1, 2, 4, 8)] * 3)
    )


def test_a_row_filled_with_the_lowest_number_has_pytorchs_gradients():
    mask = torch.zeros(4, 4).index_fill(0, torch.tensor(1), torch.finfo(torch.float32).min)
    assert_as_pytorch([*random_tensors(*[(1, 2, 4, 8)] * 3), mask])


def test_autocast_lowers_attention():
    q, k, v, bias = random_tensors(*[(1, 2, 9, 8)] * 3, (9, 9))
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(q, k.bfloat16(), v, bias)
    assert out.dtype == torch.bfloat16
    assert_close(out, stock(q, k, v, attn_mask=bias))


def joined(out_and_lse):
    out, lse = out_and_lse
    return torch.cat([out, lse[..., None]], -1)


def test_every_option_of_attention_has_gradients_also_through_lse():
    ids = torch.tensor([[0] * 11 + [1] * 9, [0] * 20])
    keep = causal_window(20, 20, 6) & (ids[:, None, :, None] == ids[:, None, None, :])
    options = {"causal": True, "window": 6, "softcap": 2.0, "segment_ids": ids, "return_lse": True}
    assert_same_function(
        lambda q, k, v, bias, sinks: joined(
            nkt.attention(q, k, v, bias=bias, sinks=sinks, **options)
        ),
        lambda q, k, v, bias, sinks: joined(plain_attention(q, k, v, keep, bias, 2.0, sinks)),
        random_tensors((2, 4, 20, 8), (2, 2, 20, 8), (2, 2, 20, 8), (4, 1, 20), (4,)),
    )


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("paged", [False, True])
def test_decode_has_gradients_and_ignores_unused_slots(paged, window):
    lengths, table = torch.tensor([40, 7]), torch.tensor([[2, 0], [2, -1]])
    cache_shape = (3, 2, 32, 8) if paged else (2, 2, 64, 8)
    q, k, v, sinks = random_tensors((2, 4, 3, 8), cache_shape, cache_shape, (4,))
    for cache in (k, v):
        cache[1, :, 0 if paged else 7 :] = torch.nan

    def by_formula(q, k, v, sinks):
        rows = []
        for i, length in enumerate(lengths):
            own = [torch.cat(list(x[table[i]]), 1) if paged else x[i] for x in (k, v)]
            keep = causal_window(3, length, window)
            valid = (x[None, :, :length] for x in own)
            rows.append(joined(plain_attention(q[i : i + 1], *valid, keep, 0, 3.0, sinks)))
        return torch.cat(rows)

    options = {"block_table": table if paged else None, "window": window, "softcap": 3.0}
    assert_same_function(
        lambda *x: joined(
            nkt.decode_attention(*x[:3], lengths, sinks=x[3], return_lse=True, **options)
        ),
        by_formula,
        [q, k, v, sinks],
    )


def test_a_kernel_sums_the_gradients_of_a_shared_page_and_rounds_once():
    """Five sequences read one value. Their 256 + 1 + 1 + 1 - 256 is 3 only in float32."""
    q, k, v = (torch.zeros(n, 1, size, 8).bfloat16() for n, size in ((5, 1), (2, 32), (2, 32)))
    k[0] = v[0] = k[1, :, 1:] = v[1, :, 1:] = torch.nan
    table, lengths = torch.tensor([[1, -1]] * 5), torch.ones(5, dtype=torch.int32)

    def decode(*tensors):
        return nkt.decode_attention(*tensors, lengths, block_table=table)

    d_out = torch.tensor([256, 1, 1, 1, -256]).bfloat16().reshape(5, 1, 1, 1).expand(q.shape)
    (d_v,) = torch.autograd.grad(decode(q, k, v.requires_grad_()), v, d_out)
    assert (d_v[1, 0, 0].tolist(), d_v.count_nonzero()) == ([3] * 8, 8)
    assert_only_kernels(decode, [q, k, v])


def test_a_window_of_any_size():
    (x,) = random_tensors((1, 1, 4, 8))
    q, lengths = x[:, :, :1], torch.tensor([4])
    assert_close(nkt.attention(q, x, x, window=(2**70, sys.maxsize)), stock(q, x, x))
    assert_close(nkt.decode_attention(q, x, x, lengths, window=2**70), stock(q, x, x))


def test_an_empty_sequence_has_gradients_of_zero():
    q, cache = torch.ones(1, 1, 1, 8), torch.full((1, 1, 4, 8), torch.nan)
    results = value_and_gradients(
        lambda *x: nkt.decode_attention(*x, torch.tensor([0])), [q, cache, cache]
    )
    assert not any(x.any() for x in results)


def test_a_second_derivative_is_a_clear_error():
    x = torch.ones(1, 1, 2, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(ours(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        slope.sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours(x, x, x, dropout_p=1.1), ValueError, "dropout_p is 1.1"),
        (lambda x: ours(*[x.double()] * 3), TypeError, "float64"),
        (lambda x: ours(x, x.half(), x), TypeError, "float16"),
        (lambda x: ours(x, x[:, :2], x[:, :2]), ValueError, "enable_gqa=True"),
        (lambda x: ours(x, x[:, :3], x[:, :3], enable_gqa=True), ValueError, "must divide"),
        (lambda x: ours(x, x[:2], x[:2]), ValueError, "one batch"),
        (lambda x: ours(x, x, x[:, :, :4]), ValueError, "length"),
        (lambda x: ours(x, x, x, torch.ones(5, 4)), ValueError, r"attn_mask has shape \(5, 4\)"),
        (lambda x: ours(x, x, x, torch.ones(5, 5).int()), TypeError, "attn_mask has dtype"),
        (lambda x: ours(x, x, x, causal_lower_right(5, 6)), ValueError, r"right\(5, 5\)"),
        (lambda x: ours(x, x, x, is_causal="no"), TypeError, "is_causal='no'"),
        (lambda x: ours(x, x, x, scale="1"), TypeError, "scale is a str"),
        (lambda x: ours(x[0, 0, 0], x, x), ValueError, "query has shape"),
        (lambda x: nkt.attention(x, x, x, segment_ids=(x, x)), TypeError, "segment_ids is a tuple"),
        (lambda x: nkt.attention(x, x, x, window=0), ValueError, "window is 0"),
        (lambda x: nkt.decode_attention(x, x, x, torch.tensor([5, 5, 9])), ValueError, "9"),
    ],
)
def test_what_is_not_supported_is_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 4, 5, 8))
