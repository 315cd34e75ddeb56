"""Grids: tensors that are indexed by tile, or by block of tiles."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..faults import refuse
from ..isa.dma import TRANSPOSE_AXES
from ..language import ndarray
from ..names import HBM, ON_CHIP, SBUF, MemoryRegion
from ..tensor import NkiTensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Axis:
    """What a grid has selected of one dimension of its tensor."""

    cells: tuple[tuple[range, ...], ...]
    """For each coordinate, the elements of each of its tiles."""
    stride: int
    tile: int
    """0 for a leading dimension that is not tiled."""
    block: int = 1
    fold: int = 0
    """Where tiles share the same partitions, the stride from one to the next."""
    indexed: bool = False
    """Whether an integer has used its coordinate up."""

    @property
    def tiles(self) -> list[range]:
        return [tile for cell in self.cells for tile in cell]

    def offset(self, element: int) -> int:
        return element // self.tile * self.fold if self.fold else element * self.stride

    def grouped(self, block: int) -> "_Axis":
        tiles = self.tiles
        cells = tuple(tuple(tiles[at : at + block]) for at in range(0, len(tiles), block))
        return dataclasses.replace(self, cells=cells, block=block, indexed=False)

    def retiled(self, tile: int) -> "_Axis":
        whole = range(self.tiles[0].start, self.tiles[-1].stop)
        if tile != self.tile and (self.fold or len(whole) != sum(map(len, self.tiles))):
            refuse(f"tiles of {self.tile} that don't lie side by side can't become tiles of {tile}")
        return self if tile == self.tile else _cut(whole, self.stride, tile)

    def pattern(self, split: bool) -> list[tuple[int, int]] | None:
        """Its sizes and strides as an access pattern, if it has one. `split` keeps tiles apart."""
        tiles = self.tiles
        gaps = {self.offset(b.start) - self.offset(a.start) for a, b in itertools.pairwise(tiles)}
        if not gaps or (gaps == {(self.tile or 1) * self.stride} and not split):
            return [(sum(map(len, tiles)), self.stride)]
        if len(gaps) > 1 or len(tiles[0]) != len(tiles[-1]):
            return None
        return [(len(tiles), gaps.pop()), (len(tiles[0]), self.stride)][: 2 if self.tile else 1]


def _cut(elements: range, stride: int, tile: int, fold: int = 0) -> _Axis:
    size = tile or 1
    cells = tuple((elements[at : at + size],) for at in range(0, len(elements), size))
    return _Axis(cells, stride, tile, fold=fold)


class NkiGrid:
    def __init__(self, tensor: NkiTensor, axes: Sequence[_Axis]) -> None:
        self._tensor, self._axes = tensor, tuple(axes)
        self._kept = [axis for axis in axes if axis.tile or not axis.indexed]
        self.dtype, self.buffer = tensor.dtype, tensor.buffer
        self.shape = tuple(len(axis.cells) for axis in axes if not axis.indexed)
        self.tile_shape = tuple(axis.tile for axis in axes if axis.tile)
        self.element_shape = tuple(sum(map(len, axis.tiles)) for axis in self._kept)
        self.is_remainder = any(len(axis.cells[-1][-1]) < axis.tile for axis in axes)

    def __repr__(self) -> str:
        return f"a grid of {self.shape} with tiles of {self.tile_shape} in {self.buffer.name}"

    @property
    def index_step_elements(self) -> Shape:
        return tuple(
            axis.cells[1][0].start - axis.cells[0][0].start
            if len(axis.cells) > 1
            else (axis.tile or 1) * axis.block
            for axis in self._axes
            if not axis.indexed
        )

    def __getitem__(self, key: Any) -> Any:
        keys, axes = key if type(key) is tuple else (key,), list(self._axes)
        free = [number for number, axis in enumerate(axes) if not axis.indexed]
        if len(keys) > len(free):
            refuse(f"{len(keys)} indices into {self}")
        for number, item in zip(free, keys, strict=False):
            cells = axes[number].cells
            if isinstance(item, int) and -len(cells) <= item < len(cells):
                axes[number] = dataclasses.replace(axes[number], cells=(cells[item],), indexed=True)
            elif isinstance(item, slice) and (item.step or 1) > 0 and cells[item]:
                axes[number] = dataclasses.replace(axes[number], cells=cells[item])
            else:
                refuse(f"{item!r} is no compile-time index or slice within {self}")
        return type(self)(self._tensor, axes)

    @property
    def is_data_representable(self) -> bool:
        return self._pattern() is not None

    @property
    def data(self) -> NkiTensor:
        """The selection as one tensor: a tile's rows, then the tiles below it, then the columns."""
        pattern, tensor = self._pattern(), self._tensor
        if pattern is None:
            refuse(f"no one access pattern holds {self}: select its partial tiles apart")
        shape, strides = zip(*pattern, strict=True)
        offset = tensor.offset + sum(axis.offset(axis.cells[0][0].start) for axis in self._axes)
        return type(tensor)(tensor.storage, tensor.dtype, shape, strides, offset)

    def _pattern(self) -> list[tuple[int, int]] | None:
        rows = next(axis for axis in self._kept if axis.tile)
        pattern: list[tuple[int, int]] = []
        for axis in self._kept:
            split = axis is rows and (bool(axis.fold) or self.buffer in HBM)
            dims = axis.pattern(split)
            if dims is None or (axis is rows and len(dims) > 1 and not split):
                return None
            pattern = [dims[-1], *pattern, *dims[:-1]] if axis is rows else pattern + dims
        return pattern


class NkiTileGrid(NkiGrid):
    pass


class NkiBlockGrid(NkiGrid):
    @property
    def block_shape(self) -> Shape:
        return tuple(axis.block for axis in self._axes if axis.tile)


def _checked(role: str, shape: Any, ranks: Sequence[int]) -> Shape:
    is_shape = type(shape) is tuple and all(type(size) is int and size > 0 for size in shape)
    if not is_shape or len(shape) not in ranks:
        count = " or ".join(map(str, ranks)) or "at least 2"
        refuse(f"{role} must be a tuple of {count} positive integers, not {shape!r}")
    return shape


def tiles(source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None) -> NkiTileGrid:
    if isinstance(source, NkiTileGrid) and tile_shape is None:
        return source
    if isinstance(source, NkiGrid):
        rank = [len(source.tile_shape)]
        sizes = iter(_checked("tile_shape", tile_shape or source.tile_shape, rank))
        axes = [a.retiled(next(sizes)).grouped(1) if a.tile else a for a in source._axes]
        return NkiTileGrid(source._tensor, axes)
    if not isinstance(source, NkiTensor) or source.indirection:
        refuse(f"source must be a grid, or a tensor without a run-time offset, not {source!r}")
    ranks = range(source.ndim if source.buffer in ON_CHIP else 2, source.ndim + 1)
    shape = _checked("tile_shape", tile_shape, ranks)
    dims = zip(source.shape, source.strides, (0,) * (source.ndim - len(shape)) + shape, strict=True)
    return NkiTileGrid(source, [_cut(range(size), stride, tile) for size, stride, tile in dims])


def blocks(
    source: NkiTensor | NkiGrid,
    *,
    tile_shape: Shape | None = None,
    block_shape: Shape | None = None,
) -> NkiBlockGrid:
    grid = tiles(source, tile_shape=tile_shape)
    counts = iter(_checked("block_shape", block_shape, [len(grid.tile_shape)]))
    return NkiBlockGrid(
        grid._tensor, [a.grouped(next(counts)) if a.tile else a for a in grid._axes]
    )


def alloc_tiles(
    *,
    tile_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: str,
    address: tuple[int, int] | None = None,
    name: str = "",
) -> NkiTileGrid:
    return _allocated(tile_shape, element_shape, buffer, dtype, address, name)


def _allocated(
    tile_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: str,
    address: tuple[int, int] | None,
    name: str,
) -> NkiTileGrid:
    """On chip, each row of tiles lies beside the one above it, in the same partitions."""
    if buffer not in ON_CHIP:
        return tiles(ndarray(element_shape, dtype, buffer, name, address), tile_shape=tile_shape)
    height, *widths = _checked("tile_shape", tile_shape, range(2, 5))
    rows, *columns = _checked("element_shape", element_shape, [len(tile_shape)])
    padded = [math.ceil(size / tile) * tile for size, tile in zip(columns, widths, strict=True)]
    shape = (min(rows, height), math.ceil(rows / height), *padded)
    tensor = ndarray(shape, dtype, buffer, name, address)
    row_stride, fold, *strides = tensor.strides
    others = map(_cut, map(range, columns), strides, widths)
    return NkiTileGrid(tensor, [_cut(range(rows), row_stride, height, fold), *others])


def alloc_blocks(
    *,
    tile_shape: Shape,
    block_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: str,
    address: tuple[int, int] | None = None,
    name: str = "",
) -> NkiBlockGrid:
    grid = _allocated(tile_shape, element_shape, buffer, dtype, address, name)
    return blocks(grid, block_shape=block_shape)


def empty_like(
    x: NkiTensor | NkiGrid,
    dtype: str | None = None,
    buffer: MemoryRegion | None = None,
    name: str = "",
    transpose_axes: Shape | None = None,
    address: tuple[int, int] | None = None,
) -> NkiTensor | NkiGrid:
    dtype, buffer = dtype or x.dtype, buffer or x.buffer
    shape = x.element_shape if isinstance(x, NkiGrid) else x.shape
    order = transpose_axes or range(len(shape))
    if transpose_axes and (transpose_axes != TRANSPOSE_AXES.get(len(shape)) or buffer is not SBUF):
        refuse(f"transpose_axes must be the order of a dma_transpose of {x}, and buffer nl.sbuf")
    shape = tuple(shape[dim] for dim in order)
    if not isinstance(x, NkiGrid):
        return ndarray(shape, dtype, buffer, name, address)
    old = [x._kept[dim] for dim in order]
    grid = _allocated(tuple(a.tile for a in old if a.tile), shape, buffer, dtype, address, name)
    axes = [
        dataclasses.replace(new.grouped(axis.block), indexed=axis.indexed)
        for new, axis in zip(grid._axes, old, strict=True)
    ]
    return type(x)(grid._tensor, axes)
