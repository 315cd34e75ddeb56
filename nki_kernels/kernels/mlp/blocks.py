"""The outer loop of both kernels: blocks of tokens, each prepared during the one before."""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

import nki.language as nl

from ..matmul.main_loop import ProductStep, main_loop, meanwhile
from ..matmul.norm import Norm
from ..matmul.partition import Block
from ..matmul.tokens import TokenBlock, Tokens
from ..tiles import Span, spans
from .schedule import Blocking


class BlockSteps(NamedTuple):
    reading: list[ProductStep]
    """Those that read the block of tokens."""
    later: list[ProductStep]


def for_each_block(
    x: nl.NkiTensor,
    norm: Norm | None,
    blocking: Blocking,
    steps_of: Callable[[TokenBlock], BlockSteps],
    prefetch: int,
) -> None:
    """Run the steps of this core's blocks of the rows of `x`."""
    own = blocking.blocks_of(x.shape[0], nl.program_id(0), nl.num_programs(0))
    if not own:
        return
    tokens = Tokens(x, own[0].size, blocking.buffers, norm)
    blocks = [tokens.block(rows) for rows in own]
    steps: list[ProductStep] = []
    for block, following in zip_longest(blocks, blocks[1:]):
        if not steps:
            for work in block.preparation:
                work()
        reading, later = steps_of(block)
        if following and blocking.buffers > 1:
            steps += meanwhile(reading + later, following.preparation)
        elif following and later:
            steps += reading + meanwhile(later, following.preparation)
        else:
            main_loop(steps + reading + later, prefetch)
            steps = []


def own_inner(inner: int, blocking: Blocking) -> Span:
    return blocking.inner_of(inner, nl.program_id(0), nl.num_programs(0))


def panels(inner: Span, width: int, tokens: TokenBlock) -> list[Block]:
    """Blocks of an array of (inner, tokens), as the middle is."""
    return [Block((), 0, rows, tokens.rows) for rows in spans(inner.start, inner.stop, width)]
