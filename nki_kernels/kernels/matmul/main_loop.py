"""The block-stationary loop: a block of the result stays on chip while K streams past.

    for block in this core's blocks:                            partition.py
        for chunk in this core's chunks of K:                   one step
            load the chunks of a and b for a later step         operands.py
            for tile in block:
                multiply the chunks into a PSUM tile            factors.py
                add that to the block's sums,
                or, on the last chunk, hand it over             results.py

Loads run `prefetch` steps ahead, across the ends of blocks and of products, so the tensor engine
does not wait. To fuse other work with a matmul, give a `Product` another `Source` or `Sink`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol, TypeAlias

import nki.language as nl

from ..tiles import BANK, TILE, Span, share, span, spans
from .factors import Factors, factors_of
from .operands import Chunk
from .partition import Block, Tile
from .results import Sink, add_tiles

Work: TypeAlias = Callable[[], None]


class Source(Protocol):
    """Where an operand's chunks come from. It is asked for them in the order of the steps."""

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk: ...


@dataclass(frozen=True)
class Product:
    """`a.T @ b`, where both have K down their rows."""

    a: Source
    b: Source
    sink: Sink
    sums: nl.NkiTensor | None = None
    """A block of SBUF for the sums between chunks. Without one they stay in PSUM."""
    double_row: bool = False

    def steps(self, blocks: Iterable[Block], chunks: list[Span]) -> Iterator[ProductStep]:
        for block in blocks:
            for depth in chunks:
                yield ProductStep(self, block, depth, depth is chunks[0], depth is chunks[-1])


class ProductStep(NamedTuple):
    product: Product
    block: Block
    depth: Span
    is_first: bool
    is_last: bool
    other_work: tuple[Work, ...] = ()
    """It is done between this step's matmuls."""


def meanwhile(steps: list[ProductStep], work: list[Work]) -> list[ProductStep]:
    """The steps, with other work spread evenly over them, in its order."""
    shares = (_part(work, index, len(steps)) for index in range(len(steps)))
    return [step._replace(other_work=(*step.other_work, *next(shares))) for step in steps]


def main_loop(steps: list[ProductStep], prefetch: int) -> None:
    loads = (_load(step, in_pieces=step is steps[0]) for step in steps)
    loaded = deque(islice(loads, prefetch))
    open_sums: dict[Tile, nl.NkiTensor] = {}
    _finish_next(loaded, 0, 1)
    for product, block, _, is_first, is_last, other_work in steps:
        factors = loaded.popleft()
        if is_last:
            product.sink.open(block)
        loaded.extend(islice(loads, 1))

        tiles, in_psum = block.tiles(), product.sums is None
        for index, tile in enumerate(tiles):
            begun = open_sums[tile] if in_psum and not is_first else None
            open_sums[tile] = factors.multiply(tile, begun)
            _finish_next(loaded, index, len(tiles))
            for work in _part(other_work, index, len(tiles)):
                work()
            earlier = None if in_psum or is_first else tile.of(product.sums)
            if is_last:
                product.sink.write(tile, *factors.total(tile, open_sums[tile], earlier))
            elif not in_psum:
                add_tiles(tile.of(product.sums), open_sums[tile], earlier)
        if is_last:
            product.sink.close()


def _load(step: ProductStep, in_pieces: bool) -> Factors:
    """Start a step's loads. `in_pieces`, in the order of use, the first matmul starts sooner."""
    block = step.block
    a = step.product.a.chunk(block, step.depth, block.rows)
    b = step.product.b.chunk(block, step.depth, block.columns)
    whole = span(0, step.depth.size)
    depths, a_pieces, b_pieces = [whole], [span(0, a.width)], [span(0, b.width)]
    if in_pieces and block.matrices == 1:
        a_pieces, b_pieces = _cut(a.width, TILE, BANK), spans(0, b.width, BANK)
        if min(a.width, b.width) >= BANK:  # So much to multiply leaves time for more transfers.
            depths, a_pieces = _cut(whole.size, 2 * TILE, whole.size), _cut(a.width, 2 * TILE, BANK)
    for depth in depths:
        b.load(depth, b_pieces[0])
        a.load(depth, a_pieces[0])
    for chunk, pieces in ((b, b_pieces), (a, a_pieces)):
        for piece in pieces[1:]:
            chunk.load(whole, piece)
    return factors_of(a, b, whole.size, step.is_last, step.product.double_row)


def _cut(size: int, first: int, later: int) -> list[Span]:
    return [span(0, min(first, size)), *spans(first, size, later)]


def _finish_next(loaded: deque[Factors], part: int, parts: int) -> None:
    """Do one of `parts` shares of finishing the next step's chunks.

    Spread between the matmuls of the step before, this work keeps no engine waiting for another.
    """
    for chunk in (loaded[0].b, loaded[0].a) if loaded else ():
        for finish in _part(chunk.finishing, part, parts):
            finish()


def _part(work: Sequence[Work], part: int, parts: int) -> Sequence[Work]:
    return work[share(len(work), parts, part).slice]
