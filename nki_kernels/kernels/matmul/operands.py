"""Bringing the chunks of an operand into SBUF, with K along the partitions.

Chunks go to rotating buffers, and one that a buffer still holds is not loaded again. So an
operand with a buffer for each chunk of K keeps its panel resident, with no further mechanism.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import nki.language as nl

from .. import tiles
from ..tiles import TILE, Span
from .partition import Block
from .scales import Scales, widening
from .schedule import ENGINES, Stream


@dataclass(frozen=True)
class Chunk:
    """A buffer for some rows of K, of one or more `matrices` of `width` columns side by side."""

    buffer: nl.NkiTensor
    width: int
    matrices: int = 1
    load: Callable[[Span, Span], None] = lambda depth, columns: None
    """Starts the transfer of a piece of each matrix. It begins at a pair of tiles of K."""
    finishing: tuple[Callable[[], None], ...] = ()
    """What engines have to do once it has landed."""
    scales: Scales | None = None
    """Those of a weight in 8 bits, if they are left to the main loop."""

    def columns(self, matrix: int, columns: Span) -> nl.NkiTensor:
        return self.buffer[:, :, columns.shifted(matrix % self.matrices * self.width).slice]


class Operand:
    """A batch of matrices in HBM, and the buffers through which its chunks pass.

    A weight in 8 bits comes with its `scales`. Its codes may come as bytes, of any dtype.
    """

    skips = False
    """Whether a matrix that is chosen at run time may be out of bounds, and is then not read."""

    def __init__(
        self, hbm: nl.NkiTensor, stream: Stream, scales: nl.NkiTensor | None = None
    ) -> None:
        as_bytes = stream.format and hbm.dtype != stream.stored_dtype
        self.hbm = hbm.view(stream.stored_dtype) if as_bytes else hbm
        self.stream, self.scales = stream, scales
        self.unused = tiles.new_ring(stream.buffers, stream.depth, stream.width, stream.dtype)
        self.landings = stream.landing and tiles.new_ring(stream.prefetch + 1, *stream.landing)
        self.held: dict[tuple, tuple[nl.NkiTensor, int]] = {}
        """By chunk, oldest first: its buffer, and the last step that reads it."""
        self.steps = 0

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        """Reserve a buffer for the next step, which needs these rows of K and columns across it."""
        items, step = block.items_of(self.hbm), self.steps
        key = (items, depth, across)
        is_held = key in self.held
        buffer = self.held.pop(key)[0] if is_held else self._idle_buffer()
        self.held[key] = (buffer, step)
        self.steps += 1
        scales = None if self.scales is None else self.scales_of(block, depth, across)
        own, left = (scales, None) if self.stream.scaled == "weights" else (None, scales)
        if is_held:
            return Chunk(buffer, across.size, items.size, scales=left)
        target = tiles.slot(self.landings, step) if self.landings else buffer
        finishing = self._finishing(buffer, target, depth.size, items.size * across.size)
        if own:
            own.load_blocks()
            widens = self.stream.route == "widen"  # Scaling does that too.
            scaling = own.finishing(buffer, target if widens else buffer)
            finishing = scaling if widens else finishing + scaling
        load = self.loader(target, block, depth, across)
        return Chunk(buffer, across.size, items.size, load, tuple(finishing), left)

    def scales_of(self, block: Block, depth: Span, across: Span) -> Scales:
        return Scales(block.matrices_of(self.scales)[0], self.stream, depth, across)

    def loader(
        self, target: nl.NkiTensor, block: Block, depth: Span, across: Span
    ) -> Callable[[Span, Span], None]:
        """A chunk's `load`, which fills `target`. A subclass may fetch it in another way."""
        rows, columns = (across, depth) if self.stream.k_last else (depth, across)
        return partial(self._load, target, self.matrices(block)[:, rows.slice, columns.slice])

    def matrices(self, block: Block) -> nl.NkiTensor:
        return block.matrices_of(self.hbm)

    def _idle_buffer(self) -> nl.NkiTensor:
        if self.unused:
            return self.unused.pop()
        buffer, last_step = self.held.pop(next(iter(self.held)))
        assert last_step < self.steps - self.stream.prefetch, "too few buffers for the prefetch"
        return buffer

    def _load(self, target: nl.NkiTensor, hbm: nl.NkiTensor, depth: Span, across: Span) -> None:
        route = self.stream.route
        rows, columns = (across, depth) if route in ENGINES else (depth, across)
        first_tile = rows.start // TILE // (2 if route == "unpair" else 1)
        piece = target[:, first_tile:, columns.start :]
        if route in ("copy", "widen"):
            tiles.load_stack(piece, hbm[:, depth.slice, across.slice], self.skips)
        elif route == "copy pairs":
            for odd in range(2):
                tiles.load_block(piece[:, odd::2], hbm[0, depth.slice, across.slice][odd::2])
        else:
            rows_hbm = hbm[:, across.slice, depth.slice].flatten_dims(0, 1)
            if route in ENGINES:
                tiles.load_block(piece, rows_hbm, self.skips)
            elif route == "unpair":
                tiles.load_block_transposed(piece, rows_hbm.view(piece.dtype))
            else:
                tiles.load_block_transposed(piece, rows_hbm, skips=self.skips)

    def _finishing(
        self, buffer: nl.NkiTensor, landing: nl.NkiTensor, depth: int, width: int
    ) -> list[Callable[[], None]]:
        route = self.stream.route
        if route == "convert":
            return [partial(tiles.copy_block, buffer, landing, depth, width, "scalar")]
        if route == "widen":
            return widening(buffer, landing, depth, width)
        if route == "unpair":
            return [partial(_unpair, buffer, landing.view(self.hbm.dtype), depth // 2, width)]
        if route not in ENGINES:
            return []
        transpose = partial(tiles.transpose, finite=self.hbm.dtype == nl.int8)
        runs = enumerate(tiles.transpose_runs(buffer, landing, width, depth))
        return [partial(transpose, *run, route, tiles.alternating(index)) for index, run in runs]


def _unpair(buffer: nl.NkiTensor, pairs: nl.NkiTensor, rows: int, columns: int) -> None:
    if buffer.dtype == pairs.dtype and tiles.itemsize(pairs.dtype) == 1:
        buffer, pairs = buffer.view(nl.uint8), pairs.view(nl.uint8)  # No conversion is needed.
    tiles.copy_block(buffer[:, 0::2, :], pairs[:, :, 0::2], rows, columns, "scalar")
    tiles.copy_block(buffer[:, 1::2, :], pairs[:, :, 1::2], rows, columns, "vector")
