"""k . q in decode, for which both need the head dim on the partitions.

Each becomes a list of tiles, whose products add up: one for each 128 of the head dim.

Keys in fp8 are transposed as 16-bit words, which halves the tensor engine's work. A word holds an
even and an odd dim, so there are two tiles. Its 128 partitions have room for the words of several
keys, a *pack*. The queries are then repeated along a diagonal, which keeps the products apart.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, spans
from ..tiles import copy_tile, load_block_transposed, load_tile, new_block, new_tile, transpose
from .decode_cache import Cache
from .decode_schedule import keys_a_pack
from .decode_steps import Step
from .records import DecodeLaunch


def load_queries(step: Step, q: nl.NkiTensor, launch: DecodeLaunch) -> None:
    """Only if the step before has other queries, or may have."""
    step.pack = keys_a_pack(step.keys.run, q.shape[2]) if launch.packs else 1
    if _has_same_queries(step):
        return
    if step.source is not None or launch.packs:
        step.q = load_tile(step.rows_of(q, step.source))
        return
    rows = step.queries.rows
    q_t = new_block(q.shape[2], rows.size, q.dtype)
    load_block_transposed(q_t, q.reshape((q.shape[0] * q.shape[1], q.shape[2]))[rows.slice, :])
    step.q_t = [
        q_t[0 : dims.size, tile : tile + 1] for tile, dims in enumerate(spans(0, q.shape[2], TILE))
    ]


def transposed_queries(step: Step, launch: DecodeLaunch) -> list[nl.NkiTensor]:
    """Tiles of (dims, pack, queries)."""
    if _has_same_queries(step):
        step.q_t = step.previous.q_t  # type: ignore[union-attr]
    elif launch.packs:
        step.q_t = _on_a_diagonal(step.q, step.pack)
    elif step.q is not None:
        step.q_t = [
            _transposed(step.q[:, dims.slice].expand_dim(1))
            for dims in spans(0, step.q.shape[1], TILE)
        ]
    return step.q_t


def transposed_keys(step: Step, cache: Cache) -> list[nl.NkiTensor]:
    """Tiles of (dims, key heads, packs of a run, partitions)."""
    if cache.launch.plan.dma_turns:
        return [step.k]
    if cache.launch.packs:
        return _in_packs(step.k, step.pack)
    stored, k_t = cache.k.ordered(step.k), []
    for dims in spans(0, stored.shape[3], TILE):
        tile = new_tile((dims.size, *stored.shape[1:3], stored.shape[0]), stored.dtype)
        keys = stored.flatten_dims(1, 2)[:, :, dims.slice]
        transpose(tile.flatten_dims(1, 2), keys, copier=_copier, finite=True)
        k_t.append(cache.k.ordered(tile))
    return k_t


def products(q_t: nl.NkiTensor, k_t: nl.NkiTensor, keys: Span) -> nl.NkiTensor:
    """Those of some `keys` of a run, in a bank of PSUM. Each matmul has its own columns there."""
    (_, heads, _, partitions), (_, pack, rows) = k_t.shape, q_t.shape
    products_psum = nl.ndarray((partitions, keys.size, rows), dtype=nl.float32, buffer=nl.psum)
    for head, queries in enumerate(spans(0, rows, rows // heads)):
        for some in spans(0, keys.size, pack):
            nisa.nc_matmul(
                dst=products_psum[:, some.slice, queries.slice],
                stationary=k_t[:, head, (keys.start + some.start) // pack, :],
                moving=q_t[:, :, queries.slice],
            )
    return products_psum


def _has_same_queries(step: Step) -> bool:
    return (
        step.source is None and isinstance(step.previous, Step) and step.previous.pack == step.pack
    )


def _copier(bank: int) -> str:
    """The vector engine also clears the values, so it takes only a third of the keys' copies."""
    return "vector" if bank % 3 == 1 else "scalar"


def _transposed(tiles: nl.NkiTensor) -> nl.NkiTensor:
    result = new_tile(tiles.shape[::-1], tiles.dtype)
    transpose(result, tiles, copier="scalar")
    return result


def _on_a_diagonal(q: nl.NkiTensor, pack: int) -> list[nl.NkiTensor]:
    rows, words = q.shape[0], q.shape[1] // 2
    spread = new_tile((rows, 2, pack, pack * words), q.dtype)
    nisa.memset(dst=spread, value=0.0)
    by_parity = q.reshape_dim(1, (words, 2)).permute((0, 2, 1))
    for key, own in enumerate(spans(0, pack * words, words)):
        copy_tile(spread[:, :, key, own.slice], by_parity)
    q_t = _transposed(spread.flatten_dims(1, 2))
    return [q_t[:, 0:pack], q_t[:, pack:]]


def _in_packs(k: nl.NkiTensor, pack: int) -> list[nl.NkiTensor]:
    """The scalar engine copies through float32, which keeps every bit only of integers."""
    (partitions, heads, run, dim), words = k.shape, k.view(nl.bfloat16)
    packs = [words[:, head, keys.slice] for head in range(heads) for keys in spans(0, run, pack)]
    k_t = new_tile((pack * dim // 2, len(packs), partitions), nl.uint16)
    for some in spans(0, len(packs), 2 * BANK // TILE):
        whole_psum = nl.ndarray((k_t.shape[0], some.size, TILE), words.dtype, buffer=nl.psum)
        bank_psum = whole_psum[:, :, 0:partitions]
        for index, data in enumerate(packs[some.slice]):
            nisa.nc_transpose(dst=bank_psum[:, index], data=data, engine=nisa.engine.tensor)
        copy_tile(k_t[:, some.slice], bank_psum.view(nl.uint16), "scalar")
    by_parity = k_t.view(k.dtype).reshape((k_t.shape[0], heads, run // pack, partitions, 2))
    return [by_parity[:, :, :, :, parity] for parity in range(2)]
