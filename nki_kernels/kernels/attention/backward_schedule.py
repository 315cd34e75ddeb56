"""The order in which a core walks the score matrix in the backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, TypeVar

import nki.language as nl

from ..spans import TILE, Span, ceil_div, round_up, span, spans
from ..tiles import block_matmul, core_share, new_accumulator
from .backward_blocks import Keys, Queries
from .backward_records import BackwardLaunch
from .records import Diagonals

AnyQueries = TypeVar("AnyQueries", bound=Queries)
AnyKeys = TypeVar("AnyKeys", bound=Keys)


@dataclass(eq=False)
class BackwardStep(Generic[AnyQueries, AnyKeys]):
    """One head's block of queries against one head's block of keys."""

    queries: AnyQueries
    q_head: int  # within `queries`
    keys: AnyKeys
    kv_head: int  # within `keys`
    starts_dkv: bool  # Of the steps in a row that share these keys, it is the first,
    ends_dkv: bool  # or the last.
    strips: list[Strip]
    p: nl.NkiTensor = None  # These blocks in SBUF are what its stages leave for each other.
    kept: nl.NkiTensor = None  # p, less any weights that are dropped
    ds: nl.NkiTensor = None
    ds_t: nl.NkiTensor = None
    dbias: nl.NkiTensor = None

    @property
    def starts_dq(self) -> bool:
        return self.keys.tokens.start == self.queries.sees.start

    @property
    def ends_dq(self) -> bool:
        return self.keys.tokens.stop == self.queries.sees.stop

    @property
    def opens_queries(self) -> bool:
        return self.starts_dq and self.q_head == 0

    @property
    def closes_queries(self) -> bool:
        return self.ends_dq and self.q_head == self.queries.heads.size - 1


@dataclass(eq=False)
class Strip:
    """One tile of a step's queries, against its keys as far as the band reaches."""

    step: BackwardStep
    tile: int
    rows: Span  # within the block
    keys: Span
    bias: nl.NkiTensor = None  # Its tiles in SBUF, for the options that are on.
    keep: nl.NkiTensor = None
    tanh: nl.NkiTensor = None

    def of(self, block: nl.NkiTensor) -> nl.NkiTensor:
        """Its part of a block of (queries, keys)."""
        return block[0 : self.rows.size, self.tile, 0 : self.keys.size]

    def rows_of(self, stack: nl.NkiTensor) -> nl.NkiTensor:
        """Its part of a stack that has a row for each query."""
        return stack[0 : self.rows.size, self.step.q_head, self.tile, :]

    def product(self, rows_t: nl.NkiTensor, columns_t: nl.NkiTensor, dim: int) -> nl.NkiTensor:
        """Its part of rows @ columns.T, in PSUM, from stacks of their transposes."""
        product_psum = new_accumulator(self.rows.size, self.keys.size)
        stationary = rows_t[:, self.step.q_head, :, self.rows.slice]
        moving = columns_t[:, self.step.kv_head, :, 0 : self.keys.size]
        block_matmul(product_psum, stationary, moving, dim, accumulate=None)
        return product_psum


class Schedule:
    """This core's `steps`, all its `queries`, and the `unseen` keys that none of them sees."""

    def __init__(self, q_shape: tuple, k_shape: tuple, launch: BackwardLaunch) -> None:
        self.launch, self.columns = launch, spans(0, k_shape[2], launch.block)
        self.steps: list[BackwardStep] = []
        self.queries: list[Queries] = []
        self.unseen: list[Keys] = []
        group, count = q_shape[1] // k_shape[1], k_shape[0] * k_shape[1]
        kv_heads = span(0, count) if launch.split_queries else core_share(count)
        heads = span(kv_heads.start * group, kv_heads.stop * group)
        order = list(range(count))
        if launch.sharing.batch_innermost:
            order.sort(key=lambda kv_head: kv_head % k_shape[1])
        walks = []
        for kv_head in order[kv_heads.slice]:
            blocks = []
            for head, tokens, sees in _query_blocks(kv_head, group, q_shape[2], k_shape[2], launch):
                stack = _stack_with(head, heads, launch.stack)
                if head == stack.start:
                    self.queries.append(Queries(stack, tokens, sees))
                blocks.append((self.queries[-1], head - stack.start))
            stack = _stack_with(kv_head, kv_heads, ceil_div(launch.stack, group))
            walks.append(list(self._walk(blocks, kv_head, stack)))
        for few in spans(0, len(walks), launch.together):
            for visits in zip(*walks[few.slice], strict=True):
                self.steps.extend(chain(*visits))

    def _walk(
        self, blocks: list[tuple[Queries, int]], kv_head: int, stack: Span
    ) -> Iterator[list[BackwardStep]]:
        """Stream a key head's blocks past each few of its query blocks: the steps of each visit."""
        launch, finishes = self.launch, not self.launch.split_queries
        passes = [blocks[few.slice] for few in spans(0, len(blocks), launch.resident)]
        seen = [sorted({j for q, _ in few for j in q.key_blocks(launch.block)}) for few in passes]
        last_pass = {j: index for index, columns in enumerate(seen) for j in columns}
        begun: set[int] = set()
        for index, resident in enumerate(passes):
            for j in seen[index]:
                if kv_head == stack.start:
                    is_last = finishes and last_pass[j] == index
                    self._keys = Keys(stack, self.columns[j], j not in begun, is_last)
                seeing = [block for block in resident if j in block[0].key_blocks(launch.block)]
                yield list(visit(seeing, self._keys, kv_head, launch.band))
            begun.update(seen[index])
        for j, tokens in enumerate(self.columns):
            if j not in begun:
                self.unseen.append(Keys(span(kv_head, kv_head + 1), tokens, True, finishes))


def visit(
    blocks: Sequence[tuple[Queries, int]], keys: Keys, kv_head: int, band: Diagonals
) -> Iterator[BackwardStep]:
    """The steps of a key head's block against these stacks of queries, each with a head in it."""
    for block in blocks:
        is_first, is_last = block is blocks[0], block is blocks[-1]
        step = BackwardStep(*block, keys, kv_head - keys.heads.start, is_first, is_last, [])
        step.strips.extend(_strips(step, band))
        yield step


def _query_blocks(
    kv_head: int, group: int, queries: int, keys: int, launch: BackwardLaunch
) -> Iterator[tuple[int, Span, Span]]:
    """(head, tokens, the keys that they see) of this core's blocks, by position and then by head.

    Blocks at one position see the same keys, which are then loaded once. The latest go first:
    under a causal mask their steps hide the others' loads. Cores that share the head take blocks
    in the order 0, 1, 1, 0, which balances a causal triangle.
    """
    for position, tokens in enumerate(reversed(spans(0, queries, launch.query_block))):
        sees = launch.band.visible(tokens, span(0, keys))
        if sees.size:
            start = sees.start - sees.start % launch.block
            sees = span(start, min(round_up(sees.stop, launch.block), keys))
        for head in range(group):
            turn = position if launch.sharing.splits_positions else position * group + head
            if (turn + 1) // 2 % 2 == nl.program_id(0) or not launch.split_queries:
                yield kv_head * group + head, tokens, sees


def _stack_with(head: int, heads: Span, size: int) -> Span:
    start = head - (head - heads.start) % size
    return span(start, start + 1 if size == 1 else min(start + size, heads.stop))


def _strips(step: BackwardStep, band: Diagonals) -> Iterator[Strip]:
    """The tiles of queries that see a key, last first, so that none is wider than the one before.

    The matmul that begins dk and dv in PSUM has to write all of them, so its strip has every key.
    """
    queries, keys, has_every_key = step.queries.tokens, step.keys.tokens, step.starts_dkv
    for rows in reversed(spans(0, queries.size, TILE)):
        seen = band.visible(rows.shifted(queries.start), keys)
        if seen.size:
            stop = keys.stop if has_every_key else min(round_up(seen.stop, TILE), keys.stop)
            yield Strip(step, rows.start // TILE, rows, span(keys.start, stop))
            has_every_key = False
