"""Ragged batches, on a walk; first keys, masks, layouts and fp8; views; pools of several slabs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from nki_kernels.ops.attention import cache, decode_plan, decode_walk
from nki_kernels.runtime.launches import intercepting, recording
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.tuning.lookup import choosing
from tests.attention.helpers import TARGETS
from tests.checks.cases import RefusedError
from tests.checks.helpers import assert_agrees
from tests.checks.strategies.caches import decodes
from tests.decode.helpers import assert_matches_reference, on_device, restyled, step

LAYOUTS = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])
NAMES = ("q", "k_cache", "v_cache", "lengths")


@pytest.fixture
def walking(monkeypatch):
    """Every call walks, in pieces of 128 keys and short turns."""
    monkeypatch.setattr(decode_plan, "_walk_is_better", lambda *_: True)
    monkeypatch.setattr(decode_walk, "LONGEST_TURN", 4)
    decode_plan.plans.cache_clear()
    with choosing(lambda choice: min(choice.legal(), key=lambda p: (p.run, -p.step_heads))):
        yield
    decode_plan.plans.cache_clear()


def assert_right_on_device(arrays, **options):
    made = on_device(*arrays, return_lse=True, **options)
    arguments = dict(zip(NAMES, arrays, strict=True)) | options | {"return_lse": True}
    assert_agrees("decode_attention", arguments, made)


@pytest.mark.usefixtures("walking")
@pytest.mark.parametrize(
    ("page_size", "check", "target", "lnc"),
    [
        (None, assert_matches_reference, "trn1", 1),
        (16, assert_matches_reference, "trn2", 2),
        (None, assert_right_on_device, "trn2", 2),
        (16, assert_right_on_device, "trn3", 1),
    ],
)
def test_a_walk_through_all_its_loops(page_size, check, target, lnc):
    made = step([130, 0, 1008, 1, 700], 1008, 2, 8, page_size=page_size, heads=4, kv_heads=2)
    arrays, options = restyled(*made, starts=[5, 0, 0, 1, 131])
    with nk.using(target=target, lnc=lnc), recording() as record:
        check(arrays, **options, sinks=[0, 1, -2, 5])
    assert record.calls[0].arguments["launch"].turns.later


@pytest.mark.usefixtures("walking")
@pytest.mark.parametrize("lengths", [[0], [0, 300, 0], [128, 128], [1, 300], [300, 1], [300]])
def test_wherever_the_cores_meet(lengths):
    assert_matches_reference(step(lengths, 300, dim=8)[0])


@pytest.mark.usefixtures("walking")
def test_a_nan_stays_in_its_sequence():
    (q, k, v, lengths), _ = step([200, 100, 100, 200], 256, dim=8)
    k[0, 0, 150] = v[0, 0, 150] = k[3, 0, 5] = np.nan
    out = nk.decode_attention(q, k, v, lengths).astype(np.float32)
    assert np.isfinite(out).all(axis=(1, 2, 3)).tolist() == [False, True, True, False]


@pytest.mark.usefixtures("walking")
@LAYOUTS
def test_a_walk_on_unchecked_lengths_stays_in_the_cache(page_size):
    (q, k, v, _), table = step([256] * 3, 256, dim=8, page_size=page_size)
    out = on_device(q, k, v, [2**31 - 1, -(2**31), 256], max_length=128, **table)
    assert np.isfinite(out).all()
    assert not out[1].any()


@settings(max_examples=max(5, settings.default.max_examples // 2))
@given(decodes(effort=0.3), st.booleans())
def test_any_call_as_a_walk(case, is_hidden):
    case.settings.pop("max_instructions", None)
    for name in ("splits", *["mesh"] * is_hidden):
        case.arguments.pop(name, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode_plan, "_walk_is_better", lambda *_: True)
        try:
            case.run()
        except RefusedError:
            return
        if is_hidden:
            values = case.values()
            del values["return_lse"]
            with nk.using(**case.settings):
                assert_right_on_device([values.pop(name) for name in NAMES], **values)


@LAYOUTS
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize(("target", "lnc"), TARGETS[:3:2])
def test_scales_of_an_fp8_cache(page_size, layout, target, lnc):
    made = step([300, 20], 528, 2, 64, page_size=page_size, heads=4, kv_heads=2)
    arrays, options = restyled(*made, cache_layout=layout, fp8="float8_e4m3")
    with nk.using(target=target, lnc=lnc):
        assert_matches_reference(arrays, **options, k_scale=[0.25, 0.3], v_scale=0.5)


def test_fp8_by_hand():
    q, k = np.ones((1, 1, 1, 2), as_dtype("bfloat16")), np.float32([[[[0, 0], [2, 2]]]])
    k = k.astype(as_dtype("float8_e4m3"))
    out = nk.decode_attention(q, k, k, [2], scale=1, k_scale=0.25, v_scale=0.5)
    np.testing.assert_allclose(out.astype(np.float32), 0.731059, 2**-7)


@LAYOUTS
def test_first_keys_and_holes(page_size):
    made = step([600, 40, 9], 608, 3, 8, page_size=page_size, heads=2, kv_heads=2)
    arrays, options = restyled(*made, starts=[550, 3, 8], holes=True, cache_layout="NHD")
    assert_matches_reference(arrays, **options)


@pytest.mark.simulator_only
def test_what_lies_before_the_first_keys_is_not_read():
    q, k = nk.Spec((2, 1, 1, 128), "bfloat16"), nk.Spec((2, 1, 8192, 128), "bfloat16")
    report = nk.profile(nk.decode_attention, q, k, k, [8000, 5000], starts=[7800, 4900])
    assert report.hbm_bytes < 2 * 300 * 2 * 128 * 2


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_slices_are_read_in_place_by_few_kernels(layout):
    (q, k, v, _), options = restyled(
        *step([128, 128], 128, heads=2, kv_heads=2), cache_layout=layout
    )
    with recording() as record:
        for first, stop in ((0, 50), (0, 51), (0, 128), (7, 60), (9, 128)):
            cut = (slice(None),) * (2 if layout == "HND" else 1) + (slice(first, stop),)
            assert_matches_reference((q, k[cut], v[cut], [stop - first, 3]), **options)
    assert len({call.key for call in record.calls}) == 2
    assert np.shares_memory(cache.as_rows(k[cut], layout)[0], k)


@pytest.mark.parametrize("walks", [False, True])
@pytest.mark.parametrize("window", [None, 40])
def test_a_share_of_the_pages_ends_where_the_next_begins(monkeypatch, walks, window):
    monkeypatch.setattr(decode_plan, "_walk_is_better", lambda *_: walks)
    arrays, table = step([90, 33], 96, 3, 8, page_size=16)
    assert_matches_reference(arrays, **table, window=window, mesh=nk.Mesh(keys=3))


@pytest.mark.usefixtures("walking")
def test_padding_the_batch_of_many_queries():
    arrays, table = step([20, 17, 30], 32, 16, 2, page_size=16, heads=8, v_dim=520)
    assert_matches_reference(arrays, **table)


def test_batches_of_like_work_share_a_kernel():
    q, pool = nk.Spec((64, 32, 1, 128), "bfloat16"), nk.Spec((9, 8, 16, 128), "bfloat16")
    kernels = set()
    with intercepting(lambda call: kernels.add(call.key) or call.arguments["q"]):
        for lengths in ([8000, 8000, 3000], [4000] + [300] * 30, [1000] * 17):
            table = np.zeros((len(lengths), max(lengths) // 16 + 1), int)
            nk.decode_attention(q[: len(lengths)], pool, pool, lengths, block_table=table)
    assert len(kernels) == 1


def test_empty_sequences_take_no_steps():
    q, k = nk.Spec((32, 32, 1, 128), "bfloat16"), nk.Spec((32, 8, 2048, 128), "bfloat16")
    (call,) = launches_of(nk.decode_attention, q, k, k, [0] * 31 + [2048]).calls
    launch = call.arguments["launch"]
    assert 2 * launch.turns.first * launch.plan.keys <= 4096


def test_values_that_are_part_of_the_keys():
    (q, k, _, lengths), table = step([40, 17], 48, dim=24, page_size=16, heads=4)
    assert_matches_reference((q, k, k[..., :16], lengths), **table)
    assert np.shares_memory(cache.as_rows(k[..., :16], "HND")[0], k)


def test_a_pool_of_several_slabs(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 4 * 2 * 16 * 8 * 2)
    arrays, table = step([90, 33], 96, dim=8, page_size=16, heads=2, kv_heads=2)
    with recording() as record:
        assert_matches_reference(arrays, **table)
    assert record.calls[0].arguments["launch"].cache.k.slab == 4


@pytest.mark.simulator_only
def test_a_pool_past_4_gib():
    """The system gives memory only to the pages that are touched."""
    pool, other = (np.zeros((2**17 + 8, 8, 16, 128), np.float16) for _ in range(2))
    table, k = [[3, len(pool) - 1]], np.ones((1, 8, 2, 128), pool.dtype)
    k[:, :, 1] = 3
    nk.append_kv(pool, other, k, k, [15], block_table=table)
    assert (pool[3, 0, 15, 0], pool[-1, 7, 0, 0]) == (1, 3)
    out = nk.decode_attention(0 * k[:, :, :1], pool, other, [17], starts=[15], block_table=table)
    assert (out == 2).all()
