"""Stand-ins for what nki-library's `attention_const_max` imports, above all `neurotile`.

They keep its instructions and buffers: one plain DMA for each load or store, a ring of buffers for
each stream, and a PSUM tensor for each accumulator. They serve only the kernel's default layouts,
which need no transposes. The kernel imports this file in the simulator.
"""

from enum import Enum
from typing import Any

import nki.isa as nisa
import nki.language as nl
import numpy as np

Size = tuple[int, int]
NDSlice = np.ndarray
"""A grid of tiles."""
AttentionLayout = Enum("AttentionLayout", "HEAD_MAJOR SEQ_MAJOR")


def div_ceil(a: int, b: int) -> int:
    return -(-a // b)


def kernel_assert(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


class _Tile:
    def __init__(self, data: nl.NkiTensor) -> None:
        self.data, self.element_shape = data, data.shape

    def load(self) -> "_Tile":
        buffer = nl.ndarray(self.data.shape, self.data.dtype, buffer=nl.sbuf)
        nisa.dma_copy(dst=buffer, src=self.data)
        return _Tile(buffer)

    def store(self, source: nl.NkiTensor) -> None:
        nisa.dma_copy(dst=self.data, src=source)


class _Block:
    """A row or a column of tiles in HBM. In SBUF, either lies along the free axis."""

    def __init__(self, source: nl.NkiTensor, tile_size: Size) -> None:
        self.source, self.tile_size = source, tile_size
        self.stacked = div_ceil(source.shape[0], tile_size[0])
        self.rows, self.columns = source.shape[0] // self.stacked, source.shape[1]

    def new_buffer(self) -> nl.NkiTensor:
        shape = (self.rows, self.stacked, self.columns)
        return nl.ndarray(shape, self.source.dtype, buffer=nl.sbuf)

    def load(self, buffer: nl.NkiTensor | None = None, **options: Any) -> NDSlice:
        kernel_assert(not any(options.values()), f"no stand-in for a load with {options}")
        buffer = self.new_buffer() if buffer is None else buffer
        filled = buffer[:, : self.stacked, : self.columns]
        source = self.source.reshape_dim(0, (self.stacked, self.rows)).permute((1, 0, 2))
        nisa.dma_copy(dst=filled, src=source)
        return np.vstack([tiles(filled[:, row], self.tile_size) for row in range(self.stacked)])


class _Stream:
    def __init__(self, steps: Any, buffer_count: int) -> None:
        self.steps, self.ring = steps, [steps[0].new_buffer() for _ in range(buffer_count)]

    def load(self, index: int, **options: Any) -> NDSlice:
        return self.steps[index].load(self.ring[index % len(self.ring)], **options)


class _Blocks(np.ndarray):
    def stream(self, buffer_count: int, transpose: bool) -> _Stream:
        kernel_assert(not transpose, "no stand-in for a transposed stream")
        return _Stream(self, buffer_count)


def tiles(source: nl.NkiTensor, tile_size: Size) -> NDSlice:
    rows, columns = map(_cut, source.shape, tile_size)
    return np.array([[_Tile(source[row, column]) for column in columns] for row in rows])


def blocks(source: nl.NkiTensor, tile_size: Size, block_size: Size) -> _Blocks:
    grid = tiles(source, (tile_size[0] * block_size[0], tile_size[1] * block_size[1]))
    return np.array([[_Block(part.data, tile_size) for part in row] for row in grid]).view(_Blocks)


def psum_pool(tile_size: Size, element_shape: Size) -> NDSlice:
    """One column of accumulators."""
    heights = [rows.stop - rows.start for rows in _cut(element_shape[0], tile_size[0])]
    return np.array([_Tile(nl.ndarray(tile_size, nl.float32, buffer=nl.psum)[:h]) for h in heights])


def _cut(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
