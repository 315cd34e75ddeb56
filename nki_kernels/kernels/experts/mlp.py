"""One expert's gated MLP on one block of rows, as steps of the matmul's main loop.

    for each block:
        for each panel of the inner columns:
            gate, up = x @ w_gate[expert], x @ w_up[expert]
            gate them, round, and transpose into the block's middle
        for each panel of the hidden columns, of the block before:
            hand middle @ w_down[expert] to the sink

The rows are stationary, so that a weight passes through the tensor engine once for 128 of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle
from typing import Any, NamedTuple

import nki.language as nl

from ..grouped.biased import BiasedMatrices, end_in_ones
from ..grouped.rows import GroupMatrices
from ..matmul.epilogue import Epilogue
from ..matmul.gated import gated_sinks
from ..matmul.main_loop import Product, ProductStep, Source, main_loop
from ..matmul.operands import Chunk, Operand
from ..matmul.partition import Block, Tile
from ..matmul.results import Sink, Tee
from ..matmul.scales import Scales
from ..matmul.schedule import Stream
from ..tiles import TILE, Span, copy_tile, new_block, new_ring, span, spans, transpose_block
from .records import Experts, MlpSchedule


class Weight(NamedTuple):
    """A matrix for each expert, in HBM. Codes of 8 bits have `scales`. A `bias` is a last row."""

    matrices: nl.NkiTensor
    scales: nl.NkiTensor | None
    bias: nl.NkiTensor | None = None

    def operand(self, stream: Stream) -> Operand:
        if self.bias is not None:
            return BiasedMatrices(self.matrices, stream, self.bias)
        return GroupMatrices(self.matrices, stream, self.scales)


@dataclass(frozen=True)
class Half:
    """The gate's or the other factor's share of columns that hold both."""

    index: int
    inner: int
    interleaved: bool

    def stored(self, columns: Span) -> Span:
        """The stored columns that hold these of the half's."""
        if self.interleaved:
            return span(2 * columns.start, 2 * columns.stop)
        return columns.shifted(self.index * self.inner)

    def of(self, stored: nl.NkiTensor) -> nl.NkiTensor:
        """The half's own, of a block with those."""
        return stored[:, :, self.index :: 2] if self.interleaved else stored


def halves(experts: Experts) -> list[Half]:
    return [Half(index, experts.inner, experts.interleaved) for index in range(2)]


def run_experts(
    blocks: Sequence[Block],
    x: Source,
    w_gate_up: Weight,
    w_down: Weight,
    gate_up_terms: Epilogue,
    sink: Sink,
    schedule: MlpSchedule,
    savers: Sequence[Callable[[Epilogue], Sink]] = (),
) -> None:
    """`savers` make a further sink for each half's product, which is to apply those terms."""
    experts, height = schedule.experts, blocks[0].rows.size
    hidden = experts.hidden + (w_gate_up.bias is not None)
    inner = experts.inner + (w_down.bias is not None)
    gate_up, down = w_gate_up.operand(schedule.gate_up), w_down.operand(schedule.down)
    sources = [_HalfOperand(gate_up, half) for half in halves(experts)]
    terms = [_HalfTerms(**vars(gate_up_terms), half=half) for half in halves(experts)]
    copies = [saver(each) for saver, each in zip(savers, terms, strict=False)]

    def first_steps(block: Block, middle: _Middle) -> Iterator[ProductStep]:
        sinks: Sequence[Sink] = gated_sinks(middle, experts.gating, height, schedule.panel, *terms)
        sinks = list(map(Tee, copies, sinks)) if copies else sinks
        sizes = hidden, schedule.gate_up.depth, experts.inner, schedule.panel
        both = [panel_steps(block, x, *each, *sizes) for each in zip(sources, sinks, strict=True)]
        return chain.from_iterable(zip(*both, strict=True))

    middles = new_ring(min(len(blocks), 2), inner, height, schedule.dtype)
    for buffer in middles if w_down.bias is not None else ():
        end_in_ones(buffer)
    steps: list[ProductStep] = []
    waiting: list[ProductStep] = []
    for block, middle in zip(blocks, cycle(map(_Middle, middles))):
        steps += [*first_steps(block, middle), *waiting]
        sizes = inner, schedule.down.depth, experts.hidden, schedule.down.width
        waiting = panel_steps(block, middle, down, sink, *sizes)
    main_loop(steps + waiting, schedule.prefetch)


def panel_steps(
    block: Block, a: Source, b: Source, sink: Sink, k: int, depth: int, n: int, width: int
) -> list[ProductStep]:
    """A block's product over `k` in chunks of `depth`, for `n` columns in panels of `width`."""
    sums = new_block(block.rows.size, width, nl.float32) if k > depth else None
    panels = [replace(block, columns=columns) for columns in spans(0, n, width)]
    return list(Product(a, b, sink, sums).steps(panels, spans(0, k, depth)))


@dataclass(frozen=True)
class _HalfOperand:
    """Interleaved halves ask for the same chunk in turn, so it is loaded once."""

    operand: Source
    half: Half

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        stored = self.operand.chunk(block, depth, self.half.stored(across))
        scales: Any = stored.scales
        if scales and self.half.interleaved:
            scales = _AlternateScales(scales, self.half.index)
        return replace(stored, buffer=self.half.of(stored.buffer), scales=scales)


class _AlternateScales:
    """Those of every other channel."""

    def __init__(self, scales: Scales, first: int) -> None:
        self.scales, self.first, self.stream = scales, first, scales.stream

    def load_channels(self, rows: int | None) -> None:
        self.scales.load_channels(rows)
        self.sbuf = self.scales.sbuf[:, self.first :: 2]


@dataclass(frozen=True, kw_only=True)
class _HalfTerms(Epilogue):
    half: Half

    def load(self, block: Block) -> Epilogue:
        stored = replace(block, columns=self.half.stored(block.columns))
        loaded = Epilogue(**self.tensors).load(stored)
        return Epilogue(**{name: self.half.of(term) for name, term in loaded.tensors.items()})


class _Middle:
    """The first products' sink and the last one's source: the transpose of what they gated."""

    def __init__(self, buffer: nl.NkiTensor) -> None:
        self.buffer = buffer

    def open(self, block: Block) -> None:
        self.first_tile = block.columns.start // TILE

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        rows, columns = partial.shape
        rounded = new_block(rows, columns, self.buffer.dtype)
        copy_tile(rounded[:, 0], partial, "scalar")
        transpose_block(self.buffer[:, self.first_tile :, tile.rows.slice], rounded, rows, columns)

    def close(self) -> None:
        pass

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        return Chunk(self.buffer[:, depth.start // TILE :], across.size)
