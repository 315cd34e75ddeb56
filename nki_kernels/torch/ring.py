"""Ring attention: each rank keeps its queries, while keys and values travel round the ranks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from nki_kernels.core.partition import between, split
from nki_kernels.ops.attention.backward import attention_backward
from nki_kernels.ops.attention.forward import partial_attention
from nki_kernels.ops.attention.merge import merge_attention
from nki_kernels.ops.attention.options import check_attention, check_band
from nki_kernels.ops.attention.problem import Band
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.torch.autograd import as_in_forward, note_settings
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import autocast_input
from nki_kernels.torch.sums import rounded
from nki_kernels.torch.tensors import check_floats, common_device

TOKENS = 2
"""The axis that the ranks share out."""


def zigzag_positions(length: int, rank: int, ranks: int) -> Tensor:
    """The tokens that `rank` holds under `zigzag=True`: an early run and a late one."""
    if not 0 <= rank < ranks:
        raise ValueError(f"rank is {rank}: with {ranks} ranks it must be from 0 to {ranks - 1}")
    return torch.cat([torch.arange(span.start, span.stop) for span in _zigzag(length, ranks)[rank]])


def _zigzag(length: int, ranks: int) -> list[list[range]]:
    spans = split(range(length), 2 * ranks)
    return [[spans[rank], spans[-1 - rank]] for rank in range(ranks)]


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    zigzag: bool = False,
) -> Tensor:
    """Attention over a sequence whose tokens are shared out among the ranks of `group`.

    Every rank calls this with its own (batch, heads, tokens, dim) and gets its own queries' output,
    with gradients. The ranks hold consecutive runs of any lengths, or with `zigzag=True` the tokens
    of `zigzag_positions`, which balances causal work. DTensors with `Shard(2)` bring their group.
    """
    options: dict[str, Any] = {"scale": scale, "softcap": softcap}
    if any(isinstance(x, DTensor) for x in (q, k, v)):
        options |= {"causal": causal, "window": window, "zigzag": zigzag}
        return _on_dtensors(q, k, v, group, options)
    if not dist.is_initialized():
        raise RuntimeError("ring_attention needs a process group: call init_process_group first")
    q, k, v = map(autocast_input, (q, k, v))
    check_floats(q=q, k=k, v=v)
    common_device(q=q, k=k, v=v)
    run(check_attention, {"q": q, "k": k, "v": v, "causal": causal, "window": window} | options)
    ring = _Ring(group or dist.group.WORLD)
    queries, keys = ring.token_ranges(q, k, v, zigzag)
    totals = (sum(len(span) for spans in held for span in spans) for held in (queries, keys))
    blocks = _Blocks(queries[ring.rank], keys, check_band(causal, window, *totals), options)
    return _RingAttention.apply(q, k, v, ring, blocks)


def _on_dtensors(q: Any, k: Any, v: Any, group: Any, options: dict[str, Any]) -> Tensor:
    placements = [getattr(x, "placements", None) for x in (q, k, v)]
    allowed = (Replicate(), Shard(0), Shard(1), Shard(TOKENS))
    if (
        group is not None
        or any(places != placements[0] for places in placements)
        or any(place not in allowed for place in q.placements)
        or q.placements.count(Shard(TOKENS)) != 1
    ):
        raise ValueError(
            f"q, k and v have placements {placements}: give all three the same, with Shard(2) on "
            "one mesh dimension and Replicate, Shard(0) or Shard(1) on any others, and no group"
        )
    mesh = q.device_mesh
    head_shards = torch.Size(
        n for n, p in zip(mesh.shape, q.placements, strict=True) if p == Shard(1)
    )
    if q.shape[1] != k.shape[1] and k.shape[1] % head_shards.numel():
        raise ValueError(f"k has {k.shape[1]} heads: shard them by a number that divides that")
    group = mesh.get_group(q.placements.index(Shard(TOKENS)))
    out = ring_attention(q.to_local(), k.to_local(), v.to_local(), group=group, **options)
    whole = torch.empty((*q.shape[:3], v.shape[3]), device="meta")
    return DTensor.from_local(out, mesh, q.placements, shape=whole.shape, stride=whole.stride())


@dataclass(frozen=True)
class _Ring:
    """The ranks of a group, each passing tensors to the next."""

    group: Any

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self.group)

    def token_ranges(
        self, q: Tensor, k: Tensor, v: Tensor, zigzag: bool
    ) -> list[list[list[range]]]:
        """For queries and for keys, the runs of the whole sequence that each rank holds."""
        sizes = [q.shape[TOKENS], k.shape[TOKENS], *k.shape[:2], k.shape[3], v.shape[3], k.itemsize]
        own = torch.tensor(sizes, dtype=torch.int32, device=q.device)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own, self.group)
        rows = [row.tolist() for row in gathered]
        if any(row[2:] != sizes[2:] for row in rows):
            raise ValueError(
                "the ranks' (batch, key heads, key dim, value dim, bytes an element) are "
                f"{[tuple(row[2:]) for row in rows]}: only their numbers of tokens may differ"
            )
        return [_ranges([row[column] for row in rows], zigzag) for column in (0, 1)]

    def shift(self, tensors: Sequence[Tensor], tokens: int) -> tuple[list[Tensor], list[Any]]:
        """Start sending to the next rank, and receiving that many tokens from the one before."""
        if self.size == 1:
            return list(tensors), []
        arriving = [x.new_empty((*x.shape[:TOKENS], tokens, x.shape[-1])) for x in tensors]
        moves: list[tuple] = [(dist.isend, x.contiguous(), 1) for x in tensors]
        moves += [(dist.irecv, x, -1) for x in arriving]
        transfers = [
            dist.P2POp(move, x, group=self.group, group_peer=(self.rank + step) % self.size)
            for move, x, step in moves
            if x.numel()
        ]
        return arriving, dist.batch_isend_irecv(transfers) if transfers else []

    def visits(
        self, k: Tensor, v: Tensor, tokens: list[int]
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank in turn with its keys and values. The next arrive while these are in use."""
        for step in range(1, self.size):
            arriving, transfers = self.shift((k, v), tokens[self.rank - step])
            yield (self.rank - step + 1) % self.size, k, v
            _wait(transfers)
            k, v = arriving
        yield (self.rank + 1) % self.size, k, v


def _wait(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()


def _ranges(counts: list[int], zigzag: bool) -> list[list[range]]:
    if not zigzag:
        return [[span] for span in between([0, *itertools.accumulate(counts)])]
    held = _zigzag(sum(counts), len(counts))
    if counts != [sum(map(len, spans)) for spans in held]:
        raise ValueError(
            f"the ranks hold {counts} tokens: with zigzag=True, cut them with zigzag_positions"
        )
    return held


@dataclass(frozen=True)
class _Blocks:
    """The score matrix in blocks: runs of this rank's queries against runs of each rank's keys."""

    queries: list[range]
    keys: list[list[range]]
    band: Band
    options: dict[str, Any]

    @property
    def key_counts(self) -> list[int]:
        return [sum(map(len, spans)) for spans in self.keys]

    def visible(self, owner: int) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """The query run, key run and attention options of each block that isn't wholly hidden."""
        for (i, rows), (j, columns) in itertools.product(
            enumerate(self.queries), enumerate(self.keys[owner])
        ):
            band = self.band.shifted(rows.start, columns.start)
            low, high = band.bounds(len(rows), len(columns))
            if rows and columns and low <= high:
                yield i, j, {"window": band, **self.options}


def _cut(x: Tensor, spans: list[range]) -> list[Tensor]:
    return list(x.split([len(span) for span in spans], TOKENS))


def _zeros(x: Tensor) -> Tensor:
    return torch.zeros(x.shape, dtype=torch.float32, device=x.device)


def _rounded(parts: list[Tensor], like: Tensor) -> Tensor:
    return rounded(torch.cat(parts, TOKENS), like)


class _RingAttention(torch.autograd.Function):
    """Outputs and gradients are merged in float32, by kernels, and rounded once."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring, blocks: _Blocks) -> Tensor:
        qs = _cut(q, blocks.queries)
        outs = [x.new_zeros((*x.shape[:3], v.shape[3]), dtype=torch.float32) for x in qs]
        lses = [
            x.new_tensor([-torch.inf, 0], dtype=torch.float32).repeat(*x.shape[:3], 1) for x in qs
        ]
        for owner, *visiting in ring.visits(k, v, blocks.key_counts):
            ks, vs = (_cut(x, blocks.keys[owner]) for x in visiting)
            for i, j, options in blocks.visible(owner):
                out, lse = run(partial_attention, qs[i], ks[j], vs[j], **options)
                parts = [outs[i], out], [lses[i], lse]
                outs[i], lses[i] = run(merge_attention, *parts, statistics="row_stats")
        out = _rounded(outs, q)
        ctx.save_for_backward(q, k, v, out, torch.cat(lses, TOKENS))
        ctx.ring, ctx.blocks = ring, blocks
        note_settings(ctx)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        ring, blocks = ctx.ring, ctx.blocks
        qs, *results = (_cut(x, blocks.queries) for x in (q, out, lse, d_out))
        d_qs = [_zeros(x) for x in qs]
        # The gradients of keys and values follow them round, and end where those began.
        d_kv, transfers = [_zeros(k), _zeros(v)], list[Any]()
        for owner, *visiting in ring.visits(k, v, blocks.key_counts):
            ks, vs = (_cut(x, blocks.keys[owner]) for x in visiting)
            found = []
            for i, j, options in blocks.visible(owner):
                tensors = (qs[i], ks[j], vs[j], *(x[i] for x in results))
                d_q, d_k, d_v, *_ = run(
                    attention_backward, *tensors, grad_dtype="float32", **options
                )
                d_qs[i] = run(sum_partials, [d_qs[i], d_q])
                found.append((j, d_k, d_v))
            _wait(transfers)
            d_ks, d_vs = (_cut(x, blocks.keys[owner]) for x in d_kv)
            for j, d_k, d_v in found:
                d_ks[j] = run(sum_partials, [d_ks[j], d_k])
                d_vs[j] = run(sum_partials, [d_vs[j], d_v])
            leaving = [torch.cat(d_ks, TOKENS), torch.cat(d_vs, TOKENS)]
            d_kv, transfers = ring.shift(leaving, blocks.key_counts[owner - 1])
        _wait(transfers)
        return _rounded(d_qs, q), _rounded(d_kv[:1], k), _rounded(d_kv[1:], v), None, None
