"""The gradients of packed sequences."""

from functools import partial

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.chips import chip_named
from nki_kernels.core.split import typical_launch
from nki_kernels.ops.attention import varlen_backward, varlen_checks, varlen_launch
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.sharding.run import call_of
from nki_kernels_reference.varlen_attention import varlen_attention
from tests.attention_backward.helpers import MACHINES, normal
from tests.checks.helpers import checked
from tests.varlen.helpers import bounds, packed

SMALL = {"block": 128}
"""Entries of up to 512 keys, so that short sequences have chunks and far entries."""


def arguments(q, k, v, cu_q, cu_k, **options):
    """Those of a backward call. The rows after the last sequence hold NaN."""
    out, lse = varlen_attention(q, k, v, cu_q, cu_k, return_lse=True, **options)
    out, lse, d_out = out.astype(q.dtype), lse.astype(np.float32), normal(out.shape, q.dtype)
    out[cu_q[-1] :] = lse[:, cu_q[-1] :] = d_out[cu_q[-1] :] = np.nan
    return q, k, v, out, lse, d_out, cu_q, cu_k


def check(batch, plan=None, d_lse=None, **options):
    arrays = arguments(*batch, **options)
    return checked(nk.varlen_attention_backward, *arrays, plan=plan, d_lse=d_lse, **options)


@pytest.mark.parametrize(("target", "lnc"), MACHINES[::2])
def test_spare_rows_of_nan_get_zeros_and_count_for_nothing(target, lnc):
    batch = packed([1, 0, 70, 5], [1, 3, 90, 0], spare=4, heads=2, kv_heads=2)
    d_lse = np.where(np.arange(80) < 76, normal((2, 80)), np.nan)
    with nk.using(target=target, lnc=lnc):
        found = check(batch, d_lse=d_lse, causal=True, sinks=normal(2))
    assert all(np.isfinite(gradient.astype(np.float32)).all() for gradient in found)
    assert not any(rows.any() for rows in (found.dq[71:], found.dk[94:], found.dv[1:4]))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"softcap": 3.0, "dropout": 0.3, "seed": 5},
        {"window": (600, 20)},
        pytest.param({"window": 40}, marks=pytest.mark.slow),
        pytest.param({"window": (50, None)}, marks=pytest.mark.slow),
        pytest.param({"window": (None, 200)}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_chunks_and_far_entries(options):
    with nk.using(lnc=1):
        check(packed([130, 9], [1100, 4], heads=1, dim=8), SMALL, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "lnc"), MACHINES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 128), (3, 1, 64), (1, 1, 576)])
def test_full_blocks(heads, kv_heads, dim, target, lnc):
    lengths = [2300, 20, 513, 300] if dim < 576 else [700, 20]
    with nk.using(target=target, lnc=lnc):
        check(packed(lengths, heads=heads, kv_heads=kv_heads, dim=dim), causal=True)


def test_nan_stays_in_its_sequence():
    q, k, v, out, lse, d_out, _, _ = arrays = arguments(*packed([30, 40, 50], heads=1))
    clean = nk.varlen_attention_backward(*arrays)
    for x in (q, k, v, out, lse.T, d_out):
        x[30:70] = np.nan
    for before, after in zip(clean[:3], nk.varlen_attention_backward(*arrays), strict=False):
        assert np.array_equal(*(np.delete(x, np.s_[30:70], 0) for x in (before, after)))


@pytest.mark.parametrize("level", [300, -300])
def test_padding_has_no_weight_at_huge_scores(level):
    q, k, v, *cu = packed([3], [2], heads=1, dim=1, dtype=np.float32)
    q[:], k[:, 0, 0] = 1, (level, level + 1)
    assert np.isfinite(check((q, k, v, *cu), scale=1).dq).all()


@pytest.mark.simulator_only
def test_other_lengths_use_the_same_kernel():
    q, lse = nk.Spec((120, 1, 8), "bfloat16"), nk.Spec((1, 120), "float32")
    function = partial(nk.varlen_attention_backward, q, q, q, q, lse, q, max_seqlen_k=120)
    with nk.using(lnc=1):
        runs = [launches_of(function, cu, cu) for cu in map(bounds, ([120], [3, 100], [1] * 50))]
    assert len({call.key for each in runs for call in each.calls}) == 1


@pytest.mark.parametrize("cu", [[7, 2, 900, -5], [0, 300, 300, 300], [-(2**31), 2**31 - 1, 0, 9]])
def test_lengths_that_nothing_checked_stay_inside_the_tensors(monkeypatch, cu):
    """As on a device. The simulator stops at any access outside, and any result left unwritten."""
    monkeypatch.setattr(varlen_checks, "_check_lengths", lambda *_: None)
    monkeypatch.setattr(varlen_launch, "can_read", lambda *_: False)
    arrays, cu = arguments(*packed([300], heads=1, dim=4))[:6], np.int32(cu)
    too_low = {"max_seqlen_q": 64, "max_seqlen_k": 64}
    with nk.using(lnc=1), nk.rules(error=["unwritten-output", "unwritten-read"]):
        found = nk.varlen_attention_backward(*arrays, cu, cu[::-1].copy(), causal=True, **too_low)
    assert [x.shape for x in found[:3]] == [x.shape for x in arrays[:3]]


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize(("target", "lnc"), MACHINES[:2])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [
        (12, 3, 128, "bfloat16"),
        (8, 8, 64, "float32"),
        (4, 1, 256, "bfloat16"),
        (2, 1, 576, "float32"),
    ],
)
def test_turns_fit_the_chip(heads, kv_heads, dim, dtype, target, lnc):
    q, k = (nk.Spec((3000, count, dim), dtype) for count in (heads, kv_heads))
    cu, lse = bounds([2400, 100, 250]), nk.Spec((heads, 3000), "float32")
    arrays = q, k, k, q, lse, q, cu, cu
    options = {"window": (2200, 0), "softcap": 5.0, "dropout": 0.1, "seed": 0}
    with nk.using(target=target, lnc=lnc):
        report = nk.profile(nk.varlen_attention_backward, *arrays, **options)
    assert report.peak_sbuf_bytes <= chip_named(target).sbuf_bytes


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(2**18, 48, 128), (2**19, 64, 8)])
def test_launches_stay_within_what_a_gather_reaches(tokens, heads, dim):
    """The first has float32 sums of 6 GiB, and the second more rows than float32 counts."""
    q, k = (nk.Spec((tokens, count, dim), "bfloat16") for count in (heads, 8))
    arrays = q, k, k, q, nk.Spec((heads, tokens), "float32"), q, [0, 5000], [0, 5000]
    launch, _ = typical_launch(call_of(nk.varlen_attention_backward, *arrays))
    assert 4 * launch.q.size < 2**32
    assert launch.lse.size < 2**24


def test_more_sequences_than_a_kernel_holds(monkeypatch):
    monkeypatch.setattr(varlen_backward, "MAX_UNREAD_SEQUENCES", 2)
    batch = packed([5, 2, 0, 0, 7], [5, 3, 1, 0, 9], spare=2)
    with nk.using(lnc=1):
        check(batch, sinks=normal(2), dropout=0.5, seed=1)


def test_a_mesh_shares_the_heads():
    with nk.using(lnc=1):
        check(packed([20, 9], heads=4, kv_heads=1), sinks=normal(4), mesh=nk.Mesh(heads=2))


@pytest.mark.parametrize(("queries", "keys"), [([], []), ([0], [4]), ([3], [0])])
def test_empty_batches(queries, keys):
    found = check(packed(queries, keys), sinks=normal(2))
    assert not any(gradient.any() for gradient in found)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lse": normal((5, 2))}, ValueError, r"pass \(heads, tokens\), \(2, 5\)"),
        ({"out": None}, TypeError, "return_lse=True"),
        ({"cu_seqlens_q": bounds([6])}, ValueError, "past the 5 tokens"),
        ({"dropout": 0.1}, ValueError, "give both passes one seed"),
        ({"plan": {"resident": 2}}, ValueError, "resident, which only attention_backward takes"),
    ],
)
def test_bad_arguments(change, error, message):
    names = ("q", "k", "v", "out", "lse", "d_out", "cu_seqlens_q", "cu_seqlens_k")
    given = dict(zip(names, arguments(*packed([5])), strict=True))
    with pytest.raises(error, match=message):
        nk.varlen_attention_backward(**given | change)
