"""Every op refuses work of too many launches before it makes one, and cuts what is below that."""

import dataclasses
import math

import pytest

import nki_kernels as nk
from nki_kernels.chips import LAUNCH_NS
from nki_kernels.core.op import Call, Planner, Priced
from nki_kernels.core.plans import cheapest
from nki_kernels.core.split import MAX_ELEMENTS, estimate
from nki_kernels.ops.rows.softmax import SOFTMAX
from nki_kernels.runtime.launches import intercepting
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.sharding.run import call_of
from tests.core.helpers import launches


def spec(*shape, dtype="bfloat16"):
    return nk.Spec(shape, dtype)


def attend(batch, heads, queries, keys, **options):
    kv = spec(batch, heads, keys, 128)
    return nk.attention(spec(batch, heads, queries, 128), kv, kv, **options)


def decode(batch, heads, capacity, **options):
    cache = spec(batch, heads, capacity, 128)
    lengths = spec(batch, dtype="int32")
    return nk.decode_attention(spec(batch, heads, 1, 128), cache, cache, lengths, **options)


TOO_LARGE = {
    "attention": lambda: attend(64, 64, 10**6, 10**6),
    "attention-batch": lambda: attend(10**12, 1, 128, 128),
    "attention-queries": lambda: attend(1, 1, 10**12, 1),
    "attention-keys": lambda: attend(1, 1, 1, 10**13),
    "attention-causal": lambda: attend(1, 1, 10**7, 10**7, causal=True),
    "attention-window": lambda: attend(1, 1, 10**11, 10**11, window=128),
    "attention-mesh": lambda: attend(64, 64, 10**6, 10**6, mesh=nk.Mesh(heads=2)),
    "decode-batch": lambda: decode(10**10, 1, 128),
    "decode-keys": lambda: decode(64, 1024, 2**22),
    "softmax-rows": lambda: nk.softmax(spec(10**12, 1024)),
    "softmax-columns": lambda: nk.softmax(spec(10**6, 2**29)),
    "chain-rows": lambda: nk.matmul_chain(spec(10**11, 512), spec(512, 512), spec(512, 512)),
    "chain-batch": lambda: nk.matmul_chain(*[spec(4000, 10**7, 64, 64)] * 3),
    "chain-middle": lambda: nk.matmul_chain(spec(4096, 10**6), *[spec(10**6, 10**6)] * 2),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_too_many_launches_are_refused_before_the_first(name):
    def launch(call):
        raise AssertionError("a kernel was launched")

    with intercepting(launch), pytest.raises(ValueError, match="more than 4,096 launches"):
        TOO_LARGE[name]()


def test_the_limit_is_met_exactly():
    with nk.using(target="trn2", lnc=1, max_launches=40):
        assert len(launches(attend, 1, 40, 2**17, 3072)) == 40
        with pytest.raises(ValueError, match=r"q \(1, 41, 131072, 128\).* more than 40 launches"):
            attend(1, 41, 2**17, 3072)


@pytest.mark.parametrize("limit", [0, -1, 2.5, "many", True])
def test_a_limit_is_a_positive_integer(limit):
    with pytest.raises((TypeError, ValueError), match="max_instructions="):
        nk.using(max_instructions=limit).__enter__()


def test_a_limit_that_no_launch_can_keep_is_refused():
    with nk.using(max_instructions=3), pytest.raises(ValueError, match="=3: raise that"):
        nk.profile(attend, 1, 1, 300, 300)


def test_a_long_window_visits_each_query_once():
    launched = launches(attend, 1, 1, 2 * 10**7, 2 * 10**7, window=128)
    assert sum(call.problem.queries for call, _ in launched) < 2.1 * 10**7


def test_a_pool_past_4_gib_is_read_in_place_and_sharded_by_heads():
    pool, table = spec(131072, 8, 16, 128), spec(2, 64, dtype="int32")
    arguments = (spec(2, 8, 1, 128), pool, pool, [1000, 3])
    assert nk.profile(nk.decode_attention, *arguments, block_table=table).hbm_bytes < 2**25
    for mesh in (nk.Mesh(heads=8), 8):
        calls = launches_of(nk.decode_attention, *arguments, block_table=table, mesh=mesh).calls
        sizes = [x.nbytes for x in calls[0].arguments.values() if isinstance(x, nk.Spec)]
        assert max(sizes) == pool.nbytes // len({call.device for call in calls}) < 2**32


WIDE, TALL = spec(8, 1_500_000), spec(1_500_000, 8)


@pytest.mark.parametrize(
    ("function", "args", "mesh"),
    [
        (decode, (1, 2048, 128), nk.Mesh(heads=2)),
        (nk.matmul_chain, (spec(8, 8), spec(8, 8), WIDE), nk.Mesh(n=2)),
        (nk.matmul_chain, (spec(8, 8), WIDE, TALL), nk.Mesh(hidden=2)),
    ],
)
def test_a_size_is_judged_after_it_is_sharded(function, args, mesh):
    with pytest.raises(ValueError, match="on one device"):
        nk.profile(function, *args)
    call = call_of(function, *args, mesh=mesh)
    for shard in nk.layout(function, *args, mesh=mesh).shards:
        assert estimate(call.part(shard.spans)).instructions > 0


@pytest.mark.parametrize(("extra_launches", "winner"), [(2.5, "short"), (3.5, "fast")])
def test_a_plan_is_judged_with_the_launches_that_it_takes(extra_launches, winner):
    plans = [Priced("fast", 0, 600), Priced("short", extra_launches * LAUNCH_NS, 300)]
    op = dataclasses.replace(SOFTMAX, plans=Planner(lambda call: None, lambda *where: plans))
    with nk.using(max_instructions=100):
        assert cheapest(Call(op, {}, {})).plan == winner


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 32, 1, 2**20), {}),
        ((1, 1, 2**16, 2**16), {"mask": spec(2**16, 2**16, dtype="bool")}),
        ((3, 4, 2**15, 2**15), {"bias": spec(4, 2**15, 2**15)}),
    ],
)
def test_attention_launches_no_tensor_past_32_bit_offsets(sizes, options):
    launched = launches(attend, *sizes, window=128, **options)
    tensors = [x for call, _ in launched for x in (call.k, call.bias, call.mask) if x is not None]
    assert max(x.size for x in tensors) <= MAX_ELEMENTS


@pytest.mark.parametrize("sizes", [(4, 8, 2**20), (1, 8, 2**21), (1, 32, 2**22)])
def test_decode_launches_no_tensor_past_32_bit_offsets(sizes):
    assert math.prod(sizes) * 128 > MAX_ELEMENTS
    calls = launches_of(decode, *sizes, window=128).calls
    tensors = [x for call in calls for x in call.arguments.values() if isinstance(x, nk.Spec)]
    assert max(x.size for x in tensors) <= MAX_ELEMENTS
