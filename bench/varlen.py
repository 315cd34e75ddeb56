"""Attention on ragged batches, beside the dense kernel and nki-library's `attention_cte`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import nki_kernels as nk
from bench.attention import PEER_FILE
from bench.harness import LIBRARY, Job, Section, Table, Target
from bench.peers import Peers
from nki_kernels.core.costs import launch_ns
from nki_kernels.ops.attention import varlen_launch

HEADS, KV_HEADS, DIM = 32, 8, 128
EVEN = (512,) * 8
CHUNK, CACHED, PAGE = 512, 4096, 16


def drawn_mix(tokens: int = 16384, shortest: int = 20, longest: int = 4000) -> list[int]:
    """Lengths that are uniform in their logarithm. The last is cut to fit."""
    rng, lengths = np.random.default_rng(0), list[int]()
    while (room := tokens - sum(lengths)) > 0:
        lengths.append(min(int(np.exp(rng.uniform(np.log(shortest), np.log(longest)))), room))
    return lengths


MIX = drawn_mix()
EVEN_NAME, MIX_NAME = "8 packed sequences of 512", f"A mix of {len(MIX)}, 16K tokens"


def bounds(lengths: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _bf16(*shape: int) -> nk.Spec:
    return nk.Spec(shape, "bfloat16")


def _us(function: Any, *arrays: Any, **options: Any) -> float:
    return Job(partial(function, *arrays, causal=True, **options), lnc=2).profile().latency_us


def dense_us(batch: int, queries: int, keys: int, **options: Any) -> float:
    cache = _bf16(batch, KV_HEADS, keys, DIM)
    return _us(nk.attention, _bf16(batch, HEADS, queries, DIM), cache, cache, **options)


def packed_us(lengths: Sequence[int]) -> float:
    q, kv = (_bf16(sum(lengths), heads, DIM) for heads in (HEADS, KV_HEADS))
    return _us(nk.varlen_attention, q, kv, kv, bounds(lengths), bounds(lengths))


def dense_backward_us(batch: int, length: int, **options: Any) -> float:
    q, kv = (_bf16(batch, heads, length, DIM) for heads in (HEADS, KV_HEADS))
    lse = nk.Spec(q.shape[:3], "float32")
    return _us(nk.attention_backward, q, kv, kv, q, lse, q, **options)


def packed_backward_us(lengths: Sequence[int]) -> float:
    q, kv = (_bf16(sum(lengths), heads, DIM) for heads in (HEADS, KV_HEADS))
    lse, ends = nk.Spec((HEADS, sum(lengths)), "float32"), bounds(lengths)
    return _us(nk.varlen_attention_backward, q, kv, kv, q, lse, q, ends, ends)


def paged_us(dtype: str = "bfloat16") -> float:
    pool, table = nk.Spec((4096, KV_HEADS, PAGE, DIM), dtype), np.arange((CACHED + CHUNK) // PAGE)
    arrays = _bf16(CHUNK, HEADS, DIM), pool, pool, [0, CHUNK], [0, CACHED + CHUNK]
    return _us(nk.varlen_attention, *arrays, block_table=table[None])


def unread() -> Any:
    """Within the block the kernel builds its own table, as it does for tensors on a device."""
    return mock.patch.object(varlen_launch, "can_read", return_value=False)


def _peer_us(peers: Peers, queries: int, heads: int = HEADS, **options: Any) -> float:
    """With fewer `heads`, its time after the launch is scaled up: it takes them one by one."""
    kernel = nk.load(f"{peers.path('nki-library', PEER_FILE)}:attention_cte")
    q, kv = _bf16(heads, queries, DIM), _bf16(heads * KV_HEADS // HEADS, queries, DIM)
    call = partial(kernel, q, kv, kv, scale=1.0, tp_q=True, tp_k=True, **options)
    launch = launch_ns(2) / 1e3
    return launch + (Job(call, lnc=2, peer=True).profile().latency_us - launch) * HEADS / heads


def _peer_packed_us(peers: Peers, tokens: int) -> float:
    """Its bounds are masks, so their values don't change its time."""
    bound = nk.Spec((tokens, 1), "float32")
    return _peer_us(peers, tokens, HEADS // 8, bound_min=bound, bound_max=bound)


class Row(NamedTuple):
    batch: str
    ours: float
    dense: float
    peer: float | None = None
    most: float | None = None
    """The target for ours against dense."""

    def cells(self) -> list[str]:
        times = f"{self.ours:,.0f}", f"{self.dense:,.0f}", f"{self.ours / self.dense:.2f}x"
        return [self.batch, *times, f"{self.peer:,.0f}" if self.peer else ""]


def _alone_us(time_of: Callable[[int], float]) -> float:
    return sum(time_of(length) - launch_ns(2) / 1e3 for length in MIX)


def _packed_rows(peers: Peers) -> list[Row]:
    unpacked, peer = dense_us(len(EVEN), EVEN[0], EVEN[0]), _peer_packed_us(peers, sum(EVEN))
    alone = _alone_us(lambda length: dense_us(1, length, length))
    by_ids = dense_us(1, 4096, 4096, segment_ids=np.repeat(np.arange(len(EVEN)), EVEN))
    with unread():
        on_device, padded = packed_us(EVEN), dense_us(1, 4096, 4096, key_spans=[1024, 4096])
    return [
        Row(EVEN_NAME, packed_us(EVEN), unpacked, peer, 1.25),
        Row("The same, lengths on the device", on_device, unpacked, peer),
        Row("The same as `segment_ids`", by_ids, unpacked, peer),
        Row(MIX_NAME, packed_us(MIX), alone, _peer_packed_us(peers, sum(MIX)), 1.5),
        Row("3,072 padded to 4,096, `key_spans` on the device", padded, dense_us(1, 3072, 3072)),
    ]


def _chunk_rows(peers: Peers) -> list[Row]:
    prior, used = _bf16(KV_HEADS, CACHED, DIM), nk.Spec((1,), "int32")
    peer = _peer_us(peers, CHUNK, k_prior=prior, v_prior=prior, prior_used_len=used)
    dense = dense_us(1, CHUNK, CACHED + CHUNK)
    with unread():
        cached = dense_us(1, CHUNK, 6144, query_offset=[CACHED])
    return [
        Row("512 queries after 4,096 paged keys", paged_us(), dense, peer, 1.15),
        Row("The same pages in fp8", paged_us("float8_e4m3"), dense, peer),
        Row("The same in a cache of 6,144, `query_offset` on the device", cached, dense, peer),
    ]


def _backward_rows() -> list[Row]:
    unpacked = dense_backward_us(len(EVEN), EVEN[0])
    alone = _alone_us(partial(dense_backward_us, 1))
    return [
        Row(f"Backward: {EVEN_NAME}", packed_backward_us(EVEN), unpacked, most=1.25),
        Row(f"Backward: {MIX_NAME.replace('A ', 'a ')}", packed_backward_us(MIX), alone, most=1.5),
    ]


def run(peers: Peers) -> Section:
    rows = [*_packed_rows(peers), *_chunk_rows(peers), *_backward_rows()]
    columns = ("Batch", "Ours (us)", "Dense (us)", "Against dense", "attention_cte (us)")
    return Section(
        title="Ragged attention",
        method=(
            "Causal, 32/8 heads of 128 in bfloat16, on trn2 at LNC 2. *Dense* is `nk.attention`, "
            "or its backward pass, on the same tokens with no padding: for the mix, whose lengths "
            "are log-uniform from 20 to 4,000, the sum of its sequences less their launches. "
            "`attention_cte` gets its bounds, and is modelled on 4 heads and scaled to 32. For the "
            "chunk it gets a contiguous prefix. " + LIBRARY
        ),
        tables=[Table("Modelled", columns, [row.cells() for row in rows])],
        targets=[
            Target(f"{row.batch}, against dense", row.ours / row.dense, row.most, "{:.2f}x", True)
            for row in rows
            if row.most
        ],
    )
