"""The bounds hold for right kernels other than ours, with and without a chip's errors."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.cli.checking import compare
from nki_kernels.sim.inexact import chip_errors
from nki_kernels_reference.attention import attention, attention_tolerance
from nki_kernels_reference.attention_backward import attention_backward
from nki_kernels_reference.matmul import matmul, matmul_tolerance
from nki_kernels_reference.rounding import EXP_ERROR
from nki_kernels_reference.softmax import softmax, softmax_tolerance
from tests.attention.helpers import BF16, operands
from tests.checks.cases import Random
from tests.checks.helpers import assert_agrees, checked
from tests.checks.strategies.common import arrays, floats
from tests.cli.running import run


def table_exp(x):
    """With the largest error that AWS documents, of either sign."""
    return np.exp(x) * (1 + np.float32(EXP_ERROR) * np.sign(np.sin(9 * np.nan_to_num(x, neginf=0))))


def flash(q, k, v, *, subtracts_max, sums_rounded_weights):
    """Online softmax in float32 over tiles of keys, with weights rounded to q's dtype."""
    scores = q.astype("f4") @ k.astype("f4").swapaxes(2, 3) * np.float32(q.shape[3] ** -0.5)
    row_max, row_sum, out = np.float32(-np.inf if subtracts_max else 0), 0, 0
    for start in range(0, k.shape[2], 128):
        tile, previous = scores[..., start : start + 128], row_max
        if subtracts_max:
            row_max = np.maximum(row_max, tile.max(-1, keepdims=True))
        alpha, p = table_exp(previous - row_max), table_exp(tile - row_max)
        weights = p.astype(q.dtype).astype("f4")
        row_sum = alpha * row_sum + (weights if sums_rounded_weights else p).sum(-1, keepdims=True)
        out = alpha * out + weights @ v[:, :, start : start + 128].astype("f4")
    return out / row_sum, row_max + np.log(row_sum)


def merged_by_lse(parts):
    outs, lses = map(np.array, zip(*parts, strict=True))
    shares = table_exp(lses - lses.max(0))
    return (shares * outs).sum(0) / shares.sum(0), lses.max(0) + np.log(shares.sum(0))


@given(st.data(), floats, st.integers(3, 900), st.integers(1, 3), st.booleans(), st.booleans())
def test_other_flash_kernels_pass(data, dtype, keys, devices, subtracts_max, sums_rounded):
    shapes = [(1, 1, length, 16) for length in (20, keys, keys)]
    drawn = [data.draw(arrays(shape, dtype, magnitudes=(1, 0.1))) for shape in shapes]
    q, k, v = (each.make(seed) for seed, each in enumerate(drawn))
    scores = attention(q, k, v, return_lse=True)[1]
    how = {"sums_rounded_weights": sums_rounded}
    how["subtracts_max"] = subtracts_max or dtype == "float16" or np.abs(scores).max() > 60
    shards = [np.s_[:, :, device::devices] for device in range(devices)]
    out, lse = merged_by_lse([flash(q, k[own], v[own], **how) for own in shards])
    with chip_errors():
        arguments = {"q": q, "k": k, "v": v, "return_lse": True}
        assert_agrees("attention", arguments, (out.astype(q.dtype), lse[..., 0]))


def test_the_bound_is_reached_when_every_weight_rounds_the_wrong_way():
    """Weights just over a half round up where v is 1, and down where it is -1."""
    q, k = np.zeros((1, 1, 1, 1), BF16), np.zeros((1, 1, 201, 1), BF16)
    v = np.array([0] + [1, -1] * 100, BF16).reshape(k.shape)
    bias = np.log([1] + [0.5 + 2**-9 + 2**-16, 0.5 + 2**-9 - 2**-16] * 100).astype("f4")
    arguments = {"q": q, "k": k, "v": v, "bias": bias}
    assert assert_agrees("attention", arguments, nk.attention(**arguments)) > 0.9


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gradients_after_our_own_forward_pass_are_near_the_true_ones(dtype):
    q, k, v = operands(130, 200, heads=2, dtype=dtype)
    out, lse = nk.attention(q, k, v, causal=True, return_lse=True)
    found = nk.attention_backward(q, k, v, out, lse, q, causal=True)
    arguments = {"q": q, "k": k, "v": v, "out": None, "lse": None, "d_out": q, "causal": True}
    assert_agrees("attention_backward", arguments, found)


def test_a_slice_of_the_keys_is_checked_by_the_whole_rows_lse():
    q, k, v = operands(20, 200, dtype="float32")
    out, lse = nk.attention(q, k, v, return_lse=True)
    found = checked(nk.attention_backward, q, k[:, :, :70], v[:, :, :70], out, lse, q)
    true = attention_backward(q, k, v, None, None, q)
    np.testing.assert_allclose(found.dv, true.dv[:, :, :70], atol=1e-5)


@pytest.mark.parametrize("renormalize", [False, True])
def test_gradients_of_scores_past_the_last_place_of_lse_have_a_finite_reference(renormalize):
    q, k, v = operands(30, 64, dtype="float32")
    out, lse = attention(q, k, v, scale=1e10, return_lse=True)
    arrays = (q, k, v, out.astype("f4"), lse.astype("f4"), q)
    checked(nk.attention_backward, *arrays, scale=1e10, renormalize=renormalize)
    assert np.abs(attention_backward(*arrays, scale=1e10, renormalize=renormalize).dv).max() < 100


def test_a_long_sum_of_equal_terms_may_drift():
    a = np.full((1, 2**16), 0.7, np.float32)
    checked(nk.matmul, a, a, transpose_b=True, plan={"block_k": 128})


@pytest.mark.simulator_only
def test_a_chips_errors_are_allowed_for_only_where_they_are_made():
    x, a = Random((4, 50), "float32").make(0), Random((64, 256), "float8_e4m3").make(0)
    options = {"transpose_b": True, "out_dtype": "float32"}
    with nk.using(target="trn3"), chip_errors():
        p, product = checked(nk.softmax, x), checked(nk.matmul, a, a, **options)
    assert compare(p, softmax(x), softmax_tolerance(x, chip_errors=False)).wrong
    exactly = matmul_tolerance(a, a, chip_errors=False, **options)
    assert compare(product, matmul(a, a, **options), exactly).wrong


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    "cases",
    ["--quick --only fp8 --only decode", pytest.param("", marks=pytest.mark.slow, id="all")],
)
def test_verify_passes_with_a_chips_errors(tmp_path, cases):
    path = tmp_path / "report.json"
    finished = run(f"verify --chip-errors --target trn3 {cases} --report {path}")
    assert finished.status == 0, finished.out
    assert json.loads(path.read_text())["chip_errors"]


def test_bounds_judge_each_element_and_stand_for_their_largest():
    q, k, v = operands(40, 40)
    bounds = attention_tolerance(q, k, v, causal=True)
    plain = np.array(bounds)
    assert np.array_equal(np.full(q.shape, plain.mean()) <= bounds, plain.mean() <= plain)
    assert plain.max() <= bounds < 1.01 * plain.max()
    assert plain.max() > bounds / 2
    assert (float(bounds), bounds.max()) == (plain.max(), plain.max())
    np.testing.assert_allclose(nk.attention(q, k, v).astype(float), attention(q, k, v), 0, bounds)
