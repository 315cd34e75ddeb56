"""The kernels' gradients over shapes, options, plans and chips."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.core.run import run
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan
from nki_kernels.ops.attention.forward import partial_attention
from nki_kernels.sharding.run import call_of
from nki_kernels_reference import attention_backward as reference
from nki_kernels_reference.attention_backward import (
    attention_backward,
    attention_backward_tolerance,
)
from tests.attention_backward.helpers import arguments, check, normal, operands
from tests.checks.helpers import checked

DTYPES = ("bfloat16", "float16", "float32")
SMALL_BLOCKS = AttentionBackwardPlan(block=128, resident=2)


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2), ("trn3", 1)])
def test_every_option_at_once(target, lnc):
    q, k, v, d_out = operands(1, 2, 1, 530, 600, 136, 40, "bfloat16")
    with nk.using(target=target, lnc=lnc):
        check(
            q, k, v.swapaxes(2, 3), d_out, transpose_v=True, causal=True, window=400, softcap=5.0,
            bias=normal((2, 530, 600), "bfloat16"), mask=normal((530, 600)) > -1,
            segment_ids=(np.arange(70, 600) // 450, np.arange(600) // 450), sinks=normal(2),
            d_lse=normal((1, 2, 530)),
        )  # fmt: skip


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 140, 270), (2, 140, 270), (2, 1, 1, 270), (140, 270), (2, 2, 140, 1), (2, 1, 1), ()],
    ids=str,
)
def test_dbias_has_the_shape_of_the_bias(shape, lnc):
    arrays = operands(2, 2, 1, 140, 270, 4)
    with nk.using(lnc=lnc):
        check(*arrays, plan=SMALL_BLOCKS, bias=normal(shape), window=(20, 3))


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
@pytest.mark.parametrize(("group", "stack"), [(1, 4), (2, 3), (5, 2)])
def test_stacks_of_heads_run_across_groups_and_batches(target, lnc, group, stack):
    batch, heads, queries, keys = 3, 2 * group if group < 5 else 5, 150, 133
    q, k, v, d_out = operands(batch, heads, heads // group, queries, keys, 130, 8, "bfloat16")
    ids = tuple((normal((batch, size)) > 0).astype(np.int32) for size in (queries, keys))
    options = {"segment_ids": ids, "bias": normal((batch, heads, queries, keys)), "causal": True}
    if group == 2:
        v, options = (
            v.swapaxes(2, 3),
            {"transpose_v": True, "mask": normal((batch, 1, 1, keys)) > 0},
        )
    with nk.using(target=target, lnc=lnc):
        check(q, k, v, d_out, plan=AttentionBackwardPlan(stack=stack), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_the_error_is_at_most_twice_that_of_plain_autograd(dtype, causal):
    q, k, v, d_out = operands(1, 1, 1, 640, 640, 64, dtype=dtype)
    out, lse = nk.attention(q, k, v, causal=causal, return_lse=True)
    found = nk.attention_backward(q, k, v, out, lse, d_out, causal=causal)
    true = attention_backward(q, k, v, None, None, d_out, causal=causal)
    plain = attention_backward(q, k, v, None, None, d_out, causal=causal, precision=q.dtype)
    for ours, baseline, right in zip(found[:3], plain[:3], true[:3], strict=True):
        assert np.abs(ours.astype(np.float64) - right).max() <= 2 * np.abs(baseline - right).max()


@pytest.mark.parametrize("split_queries", [False, True])
def test_results_repeat_bit_for_bit_and_inputs_stay(split_queries):
    options = {"bias": normal((300, 300)), "sinks": normal(2), "causal": True}
    arrays = arguments(*operands(1, 2, 2, 300, 300, 32, dtype="bfloat16"), **options)
    before = [array.tobytes() for array in arrays]
    plan = AttentionBackwardPlan(block=128, resident=1, split_queries=split_queries)
    with nk.using(target="trn2", lnc=2):
        first, second = (nk.attention_backward(*arrays, plan=plan, **options) for _ in range(2))
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    assert [array.tobytes() for array in arrays] == before


def test_slices_of_the_keys_add_up_in_float32():
    q, k, v, out, lse, d_out = arguments(*operands(1, 2, 1, 150, 400, 32, dtype="bfloat16"))
    whole = nk.attention_backward(q, k, v, out, lse, d_out, grad_dtype="float32")
    left, right = (
        nk.attention_backward(q, k[:, :, s], v[:, :, s], out, lse, d_out, grad_dtype="float32")
        for s in (slice(0, 170), slice(170, None))
    )
    assert whole.dq.dtype == whole.dk.dtype == whole.dv.dtype == np.float32
    np.testing.assert_allclose(left.dq + right.dq, whole.dq, atol=1e-4)
    np.testing.assert_allclose(np.concatenate([left.dk, right.dk], axis=2), whole.dk, atol=1e-4)
    np.testing.assert_allclose(np.concatenate([left.dv, right.dv], axis=2), whole.dv, atol=1e-4)


def test_out_may_be_float32():
    q, k, v, d_out = operands(1, 1, 1, 130, 130, 32, dtype="bfloat16")
    out, lse = nk.attention(q, k, v, return_lse=True, out_dtype="float32")
    found = nk.attention_backward(q, k, v, out, lse, d_out)
    true = attention_backward(q, k, v, None, None, d_out)
    allowed = attention_backward_tolerance(q, k, v, None, None, d_out)
    assert found.dq.dtype == q.dtype
    assert np.abs(found.dq.astype(np.float64) - true.dq).max() <= allowed.dq


def test_some_gradients_can_be_left_unrounded():
    q, k, v, out, lse, d_out = arguments(*operands(1, 1, 1, 40, 50, 8, dtype="bfloat16"))
    call = call_of(nk.attention_backward, q, k, v, out, lse, d_out)
    mixed = list(run(call.in_terms(["dq", "dv"])).values())
    assert [x.dtype.name for x in mixed[:3]] == ["float32", "bfloat16", "float32"]
    for ours, rounded in zip(
        mixed[:3], nk.attention_backward(q, k, v, out, lse, d_out)[:3], strict=True
    ):
        assert ours.astype(q.dtype).tobytes() == rounded.tobytes()


def test_dbias_can_be_left_out():
    bias = normal((40, 50))
    arrays = arguments(*operands(1, 1, 1, 40, 50, 8), bias=bias)
    wanted = nk.attention_backward(*arrays, bias=bias)
    skipped = nk.attention_backward(*arrays, bias=bias, bias_grad=False)
    assert skipped.dbias is None
    for with_dbias, without in zip(wanted[:3], skipped[:3], strict=True):
        np.testing.assert_array_equal(with_dbias, without)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "length", "causal"), [(4, 4096, True), (1, 8192, False)])
def test_the_benchmarked_sizes(heads, length, causal):
    with nk.using(target="trn2", lnc=1):
        check(*operands(1, heads, 1, length, length, 128, dtype="bfloat16"), causal=causal)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_rows_maximum_and_sum_in_place_of_lse(dtype):
    q, k, v, d_out = operands(1, 2, 1, 140, 130, 16, dtype=dtype)
    bias = normal((140, 130))
    bias[-3], bias[-4] = -1e9, -np.inf
    options = {"bias": bias, "causal": True}
    out, row_stats = partial_attention(q, k, v, **options)
    checked(nk.attention_backward, q, k, v, out, row_stats, d_out, **options)


def test_renormalizing_takes_an_lse_that_has_the_rounding_of_the_weights():
    """Values with a large mean make dq sensitive to delta."""
    q, k, v, d_out = operands(1, 1, 1, 128, 128, 64, dtype="bfloat16")
    q, v = (q * 3).astype(q.dtype), (v + 30).astype(v.dtype)
    out, lse = nk.attention(q, k, v, return_lse=True)
    dq = nk.attention_backward(q, k, v, out, lse, d_out, renormalize=True).dq
    expected = reference.attention_backward(q, k, v, None, None, d_out).dq
    assert np.linalg.norm(dq - expected) < 0.006 * np.linalg.norm(expected)
