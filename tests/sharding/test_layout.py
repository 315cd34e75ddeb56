"""Layouts cover their problems exactly once, print, draw, and are chosen well."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import TRN2
from nki_kernels.core.op import Call
from nki_kernels.core.partition import index_of
from nki_kernels.ops.rows.softmax import SOFTMAX
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.sharding.run import run_on
from nki_kernels.sharding.transfers import Transfer, transfers
from nki_kernels_reference.attention import visible
from tests.sharding.helpers import meshes

pytestmark = pytest.mark.simulator_only
SIZES = st.integers(1, 12)


def bf16(*shape):
    return nk.Spec(shape, "bfloat16")


def matmul_layout(m, k, n, mesh, **options):
    return nk.layout(nk.matmul, bf16(m, k), bf16(k, n), mesh=mesh, **options)


def find_layout(with_rounds, op, *args, **options):
    with nk.using(small_partial_bytes=1 if with_rounds else None):
        return nk.layout(op, *args, **options)


def times_covered(layout, sizes):
    counts = np.zeros(tuple(sizes.values()), int)
    for shard in layout.shards:
        counts[index_of(tuple(shard.spans[name] for name in sizes))] += 1
    return counts


def assert_results_are_made_once(layout):
    for name, tensor in layout.results.items():
        made, returned, merged = (np.zeros(tensor.shape, int) for _ in range(3))
        for task in layout.tasks:
            if name in layout.finished(task):
                made[index_of(layout.outputs(task)[name])] += 1
                merged[index_of(layout.outputs(task)[name])] += len(getattr(task, "shards", [0]))
        for shard in layout.shards:
            if name in layout.outputs(shard):
                returned[layout.slices(shard)[name]] += 1
        assert (made == 1).all()
        assert (merged == returned).all()
    for merge in layout.merges:
        assert list(merge.shards) == sorted(merge.shards)
        assert merge.device in layout.devices


@settings(max_examples=120)
@given(
    st.sampled_from([((), ()), ((5,), ()), ((2, 1), (3,)), ((3, 1, 2), (1, 2, 2))]),
    st.tuples(SIZES, SIZES, SIZES),
    meshes(("batch", "m", "n", "k"), 64),
    st.booleans(),
)
def test_matmul_shards_cover_every_product_once(batches, sizes, mesh, with_rounds):
    m, k, n = sizes
    a, b = bf16(*batches[0], m, k), bf16(*batches[1], k, n)
    layout = find_layout(with_rounds, nk.matmul, a, b, mesh=mesh)
    names = [name for name in layout.shards[0].spans if name.startswith("batch")]
    batch = dict(zip(names, np.broadcast_shapes(*batches), strict=True))
    assert (times_covered(layout, batch | {"m": m, "n": n, "k": k}) == 1).all()
    assert_results_are_made_once(layout)


@settings(max_examples=120)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), SIZES, SIZES),
    st.sampled_from([None, 1, 3, (2, 1), (0, 4)]),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    meshes(("batch", "heads", "keys"), 64),
)
def test_attention_shards_cover_every_visible_score_once(sizes, window, flags, mesh):
    batch, kv_heads, group, queries, keys = sizes
    causal, has_sinks, has_bias, backward, with_rounds = flags
    q, k = bf16(batch, kv_heads * group, queries, 4), bf16(batch, kv_heads, keys, 4)
    args = (q, k, k, q, nk.Spec(q.shape[:3], "float32"), q) if backward else (q, k, k)
    layout = find_layout(
        with_rounds,
        nk.attention_backward if backward else nk.attention,
        *args,
        causal=causal,
        window=window,
        sinks=nk.Spec((kv_heads * group,), "float32") if has_sinks else None,
        bias=bf16(1, 1, queries, keys) if has_bias else None,
        mesh=mesh,
    )
    sizes = {"batch": batch, "heads": kv_heads * group, "queries": queries, "keys": keys}
    counts = times_covered(layout, sizes)
    seen = np.broadcast_to(visible(queries, keys, causal=causal, window=window), counts.shape)
    assert (counts[seen] == 1).all()
    assert counts.max() == 1
    for shard in layout.shards:
        assert {head // group for head in shard.spans["heads"]} == set(shard.spans["kv_heads"])
    if has_sinks:
        with_sinks = np.zeros(q.shape[:3], int)
        for shard in (shard for shard in layout.shards if "sinks" in layout.inputs(shard)):
            with_sinks[layout.slices(shard)["q"][:3]] += 1
        assert (with_sinks == 1).all()
    assert_results_are_made_once(layout)


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("devices", [2, 3, 8])
def test_causal_work_is_balanced(devices, window):
    q = bf16(1, 1, 32768, 128)
    layout = nk.layout(
        nk.attention, q, q, q, causal=True, window=window, mesh=nk.Mesh(keys=devices)
    )
    seeing = np.minimum(32768 - np.arange(32768), window or 32768)
    scores = [seeing[shard.spans["keys"]].sum() for shard in layout.shards]
    assert len(scores) == devices
    assert max(scores) <= 1.08 * np.mean(scores)


def test_a_layout_tells_the_shapes_and_slices():
    layout = matmul_layout(10, 6, 4, nk.Mesh(m=3, n=2))
    (shard,) = layout.on(3)
    assert layout.shapes(shard) == {"a": (3, 6), "b": (6, 2), "out": (3, 2)}
    assert layout.slices(shard)["out"] == np.s_[4:7, 2:4]
    assert layout == matmul_layout(10, 6, 4, nk.Mesh(m=3, n=2)) != matmul_layout(10, 6, 5, 6)
    lines = str(layout).splitlines()
    assert lines[0] == "matmul on Mesh(m=3, n=2): 6 of 6 devices"
    assert "  device 3  a[4:7, :] (3, 6)   b[:, 2:4] (6, 2)  out[4:7, 2:4] (3, 2)" in lines


def test_devices_without_a_row_stay_idle():
    assert matmul_layout(3, 6, 4, nk.Mesh(m=8)).devices == (0, 1, 2)


def test_a_drawing_names_the_devices_of_each_part(tmp_path):
    pytest.importorskip("matplotlib")
    layout = matmul_layout(10, 6, 4, nk.Mesh(m=2, k=2), bias=bf16(4))
    figure = layout.draw(tmp_path / "layout.png")
    labels = {axes.get_title(): [text.get_text() for text in axes.texts] for axes in figure.axes}
    assert labels["a (10, 6)"] == ["0", "1", "2", "3"]
    assert labels["b (6, 4)"] == ["0, 2", "1, 3"]
    assert (tmp_path / "layout.png").read_bytes().startswith(b"\x89PNG")


def test_transfers_count_what_crosses_between_devices():
    a, b, out = 512 * 256 * 2, 256 * 1024 * 2, 512 * 1024 * 2
    assert transfers(matmul_layout(512, 256, 1024, nk.Mesh(m=4))) == [
        Transfer("scatter", 3 * a // 4 + 3 * b, 3 * a // 4 + b),
        Transfer("gather", 3 * out // 4, 3 * out // 4),
    ]
    assert transfers(matmul_layout(512, 256, 1024, nk.Mesh(k=2))) == [
        Transfer("scatter", (a + b) // 2, (a + b) // 2),
        Transfer("exchange", 2 * out, out),
        Transfer("gather", out // 2, out // 2),
    ]
    assert Transfer("gather", 0, 320_000_000).microseconds(TRN2, 2) == pytest.approx(1010)


def test_rounds_bound_the_partial_sums_in_flight():
    layout = matmul_layout(4096, 4096, 4096, nk.Mesh(k=8))
    assert (
        layout.partial_bytes / layout.rounds <= sum(t.nbytes for t in layout.tensors.values()) / 2
    )
    assert len({tuple(layout.shapes(shard).values()) for shard in layout.shards}) == 1


@pytest.mark.parametrize(
    ("m", "k", "n", "expected"),
    [
        (65536, 512, 128, nk.Mesh(m=8)),
        (16, 4096, 14336, nk.Mesh(n=8)),
        (128, 2**20, 128, nk.Mesh(k=8)),
        (1, 4096, 1, nk.Mesh()),
    ],
)
def test_the_planner_shards_what_is_long(m, k, n, expected):
    assert matmul_layout(m, k, n, 8).mesh == expected


def test_the_planner_takes_heads_before_keys():
    for heads, devices in itertools.product((1, 8), (7, 8)):
        q = bf16(1, heads * devices, 8192, 128)
        assert nk.layout(nk.attention, q, q, q, mesh=devices).mesh == nk.Mesh(heads=devices)
    q = bf16(1, 2, 8192, 128)
    assert nk.layout(nk.attention, q, q, q, mesh=8).mesh == nk.Mesh(heads=2, keys=4)


def test_the_planner_leaves_devices_idle_where_that_is_faster():
    q = bf16(1, 12, 2048, 64)
    assert nk.layout(nk.attention, q, q, q, causal=True, mesh=16).mesh == nk.Mesh(heads=12)


def test_an_empty_call_has_no_layout():
    with pytest.raises(ValueError, match="empty dimension"):
        matmul_layout(0, 4, 4, 2)


@pytest.mark.parametrize("mesh", [nk.Mesh(m=3), 2])
def test_a_result_without_axes_is_merged(mesh):
    total = dataclasses.replace(
        SOFTMAX,
        results=lambda arguments: {"total": ()},
        reduction=SUM,
        launch=lambda call, plan: {"total": np.asarray(call.x.sum())},
    )
    call = Call(total, {"x": np.ones((5, 4), np.float32)}, {"total": "float32"})
    assert run_on(mesh, call)["total"] == 20
