"""The instructions that work on groups of 16 partitions."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(("run_length", "count"), [(1, 48), (4, 21)])
def test_local_gather(run, run_length, count):
    source = RANDOM.standard_normal((32, 40), np.float32)
    index = RANDOM.integers(0, 36, (32, 3), np.uint16)
    body = f"""
        t = sb(32, {count}, {run_length})
        nisa.local_gather(t, nl.load(a), nl.load(b), {run_length}, {None if count == 48 else count})
        return out(t)
    """
    for (row, place, step), value in np.ndenumerate(run(body, source, index)):
        assert value == source[row, index[row // 16 * 16 + place % 16, place // 16] + step]


def test_a_gather_past_the_row_is_undefined(run):
    body = "t = sb(16, 16); nisa.local_gather(t, sb(16, 4), nl.load(a)); return out(t)"
    with pytest.warns(nk.KernelWarning, match="index has 15"):
        result = run(body, np.arange(16, dtype=np.uint16)[:, None])
    np.testing.assert_array_equal(result[0], [1] * 4 + [np.nan] * 12)


def test_nonzero_with_count_touches_each_cores_first_partition(run):
    source = np.full((17, 5), 7, np.float32)
    source[0], source[16] = [0, 2, -0.5, 0, 1], 0
    body = (
        "t = sb(17, 6, dtype=int32); nisa.nonzero_with_count(t, nl.load(a), 10, -2); return out(t)"
    )
    result = run(body, source)
    assert result[0].tolist() == [11, 12, 14, -2, -2, 3]
    assert result[16].tolist() == [-2, -2, -2, -2, -2, 0]
    assert (result[1:16] == 1).all()


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_sequence_bounds(run, dtype):
    body = "t = sb(1, 2, 7, dtype=a.dtype); nisa.sequence_bounds(t, nl.load(a)); return out(t)"
    starts, ends = run(body, np.array([[4, 4, 0, 0, 4, 2, 2]], dtype))[0]
    assert starts.tolist() == [0, 0, 7, 7, 4, 5, 5]
    assert ends.tolist() == [2, 2, -1, -1, 5, 7, 7]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_topk_reads_and_writes_snakes(run, is_sorted):
    scores = np.stack([RANDOM.permutation(48) for _ in range(2)]).astype(bfloat16)
    body = f"""
        values, places = sb(32, 20, dtype=bfloat16), sb(32, 20, dtype=uint32)
        nisa.topk(values, places, nl.load(a), 42, sorted={is_sorted})
        return out(values), out(places)
    """
    results = run(body, np.concatenate([row.reshape(3, 16).T for row in scores]))
    for core, row in enumerate(scores):
        values, places = (tile[16 * core : 16 * core + 16].T.reshape(-1) for tile in results)
        largest = np.sort(row[:42].astype(np.float32))[-20:]
        np.testing.assert_array_equal(values[:20], largest[::-1] if is_sorted else largest)
        np.testing.assert_array_equal(row[places[:20]], values[:20])
        assert np.isnan(values[20:].astype(np.float32)).all()


INDEX = "sb(16, 1, dtype=nl.uint16)"
TOP = "sb(16, 9, dtype=bfloat16), sb(16, 9, dtype=uint32)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("local_gather(sb(8, 16), sb(8, 4), sb(8, 1, dtype=nl.uint16))", "a multiple of 16"),
        (f"local_gather(sb(32, 16), sb(32, 4), {INDEX})", "one number of partitions"),
        ("local_gather(sb(16, 16), sb(16, 4), sb(16, 1, dtype=int32))", "must be uint16"),
        (f"local_gather(sb(16, 16, dtype=bfloat16), sb(16, 4), {INDEX})", "must be float32"),
        (f"local_gather(sb(16, 48), sb(16, 4), {INDEX}, 3)", "num_elem_per_idx"),
        (f"local_gather(sb(16, 17), sb(16, 4), {INDEX}, 1, 17)", "not 17"),
        ("local_gather(sb(16, 4112), sb(16, 4), sb(16, 257, dtype=nl.uint16))", "1 to 4096"),
        (f"local_gather(sb(16, 8), sb(16, 4), {INDEX})", r"shape \(16, 16\)"),
        (f"local_gather(ps(16, 16), sb(16, 4), {INDEX})", "in sbuf"),
        ("nonzero_with_count(sb(1, 4, dtype=int32), sb(1, 4))", r"shape \(1, 5\)"),
        ("nonzero_with_count(sb(1, 5), sb(1, 4))", "must be int32"),
        ("nonzero_with_count(sb(1, 5, dtype=int32), sb(1, 4, dtype=bfloat16))", "float32 or int32"),
        ("nonzero_with_count(sb(1, 5, dtype=int32), sb(1, 4), 2**31)", "fit int32"),
        ("sequence_bounds(sb(2, 2, 4), sb(2, 4))", "one partition"),
        ("sequence_bounds(sb(1, 4), sb(1, 4))", r"shape \(1, 8\)"),
        ("sequence_bounds(sb(1, 2, 4), nl.full((1, 4), -1, int32))", "unlike -1"),
        ("sequence_bounds(sb(1, 2, 4), nl.full((1, 4), 0.5, float32))", "unlike 0.5"),
        (f"topk({TOP}, sb(16, 2), 32)", "must be bfloat16"),
        (f"topk({TOP}, sb(16, 2, dtype=bfloat16), 33)", "not 33"),
        (f"topk({TOP}, sb(16, 2, dtype=bfloat16), 7)", "not 7"),
        (f"topk({TOP}, sb(16, 2, dtype=bfloat16), 8)", "asks for 9"),
    ],
)
def test_errors(run, call, message):
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*{message}"):
        run(f"nisa.{call}")


def test_trn1_cannot_find_nonzeros(run):
    with pytest.raises(nk.KernelError, match="needs trn2"):
        run("nisa.nonzero_with_count(sb(1, 5, dtype=int32), sb(1, 4))", target="trn1")
