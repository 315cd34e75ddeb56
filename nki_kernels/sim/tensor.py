"""`NkiTensor`: a strided view of an allocation, with NKI's view methods."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .faults import breach, refuse
from .indices import DynamicSlice, Register
from .layouts import indexed, is_run_time, restrided, row_major, spelled_out
from .memory import Storage, pattern_extent
from .names import ON_CHIP, SBUF, MemoryRegion
from .numerics import ITEMSIZE

MAX_DIMS = 5


class Indirection(NamedTuple):
    """An offset that is known only at run time, in steps of `stride` elements."""

    offsets: Any
    """A tile or a register."""
    stride: int
    limit: int
    per_partition: bool

    @property
    def tiles(self) -> tuple["NkiTensor", ...]:
        return self.offsets.tiles if isinstance(self.offsets, Register) else (self.offsets,)

    @property
    def kind(self) -> str:
        return "vector" if self.per_partition else "scalar"


def itemsize(dtype: Any) -> int:
    if not isinstance(dtype, str) or dtype not in ITEMSIZE:
        refuse(f"dtype must be one that the simulator has, such as nl.float32, not {dtype!r}")
    return ITEMSIZE[dtype]


class NkiTensor:
    """Strides and offset count elements; on chip, as if the partitions lay end to end."""

    __slots__ = ("buffer", "dtype", "indirection", "offset", "shape", "storage", "strides")

    def __init__(
        self,
        storage: Storage,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int = 0,
        indirection: Indirection | None = None,
    ) -> None:
        self.storage = storage
        self.buffer: MemoryRegion = storage.allocation.buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.indirection = indirection

    @property
    def name(self) -> str:
        return self.storage.allocation.name

    @property
    def data(self) -> "NkiTensor":
        """Itself, so that a tensor can stand in for a grid."""
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} in {self.buffer.name}"

    def is_contiguous(self) -> bool:
        first = self.buffer in ON_CHIP
        _, _, count, run = pattern_extent(self.shape[first:], self.strides[first:])
        return count == run

    def is_indirect(self) -> bool:
        return self.indirection is not None

    def get_pattern(self) -> list[list[int]]:
        return [[stride, size] for stride, size in zip(self.strides, self.shape, strict=True)]

    def __getitem__(self, key: Any) -> "NkiTensor":
        layout = indexed(self, key)
        if layout is None:
            return self._at_run_time(spelled_out(self, key))
        shape, strides, offset = layout
        if self.indirection and self._pinned() and shape[0] != self.shape[0]:
            refuse("the indirect dimension of a view can't be sliced")
        if 0 in shape:
            breach("empty-view", f"{key} leaves nothing of {self}")
        offset += self.offset
        return type(self)(self.storage, self.dtype, shape, strides, offset, self.indirection)

    def __iter__(self) -> Any:
        refuse("a tensor can't be iterated: index it in a loop over a range")

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> "NkiTensor":
        if start < 0 or end < 0:
            refuse(f"start and end can't be negative: {start}, {end}")
        return self[(slice(None),) * self._dim(dim) + (slice(start, end, step),)]

    def select(self, dim: int, index: Any) -> "NkiTensor":
        if isinstance(index, int | np.integer) and index < 0:
            refuse(f"index can't be negative: {index}")
        return self[(slice(None),) * self._dim(dim) + (index,)]

    def vector_select(self, dim: int, vector_offset: "NkiTensor") -> "NkiTensor":
        if dim != 0 or self.buffer in ON_CHIP:
            refuse(f"it takes dimension 0 of a tensor in HBM, not dimension {dim} of {self}")
        chosen = self._with((vector_offset.shape[0], *self.shape[1:]), self.strides)
        chosen.indirection = self._indirect(0, vector_offset, per_partition=True)
        return chosen

    def permute(self, dims: Sequence[int]) -> "NkiTensor":
        if sorted(dims) != list(range(self.ndim)):
            refuse(f"{tuple(dims)} is no permutation of the dimensions of {self}")
        if dims[0] != 0:
            self._free_dim(0)
        return self._with([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def broadcast(self, dim: int, size: int) -> "NkiTensor":
        return self._splice(self._unit_dim(dim), 1, (size,), (0,))

    def expand_dim(self, dim: int) -> "NkiTensor":
        if not 0 <= dim <= self.ndim:
            refuse(f"{self} has no place for a dimension {dim}")
        if dim == self.ndim:
            return self._splice(dim, 0, (1,), (1,))
        return self._splice(self._free_dim(dim), 0, (1,), (self.strides[dim] * self.shape[dim],))

    def squeeze_dim(self, dim: int) -> "NkiTensor":
        return self._splice(self._unit_dim(dim), 1, (), ())

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> "NkiTensor":
        dim = self._dim(dim) if len(shape) == 1 else self._free_dim(dim)
        sizes = self._filled_in(shape, self.shape[dim])
        return self._splice(dim, 1, sizes, [self.strides[dim] * s for s in row_major(sizes)])

    def flatten_dims(self, start_dim: int, end_dim: int) -> "NkiTensor":
        start, end = self._free_dim(start_dim), self._dim(end_dim) + 1
        merged = math.prod(self.shape[start:end])
        return self.reshape((*self.shape[:start], merged, *self.shape[end:]))

    def reshape(self, shape: Sequence[int]) -> "NkiTensor":
        sizes, kept = self._filled_in(shape, self.size), int(self._pinned())
        if sizes[:kept] != self.shape[:kept]:
            refuse(f"{sizes} changes the partition dimension of {self}")
        strides = restrided(self.shape[kept:], self.strides[kept:], sizes[kept:])
        if strides is None:
            refuse(f"{self} with strides {self.strides} can't be viewed as {sizes}")
        return self._with(sizes, (*self.strides[:kept], *strides))

    def rearrange(
        self, src_pattern: tuple, dst_pattern: tuple, fixed_sizes: dict[str, int] | None = None
    ) -> "NkiTensor":
        source, target = (
            [(group,) if isinstance(group, str) else group for group in pattern]
            for pattern in (src_pattern, dst_pattern)
        )
        split = self
        for dim, group in reversed(list(enumerate(source))):
            split = split.reshape_dim(dim, [(fixed_sizes or {}).get(name, -1) for name in group])
        names = [name for group in source for name in group]
        sizes = dict(zip(names, split.shape, strict=True))
        moved = split.permute([names.index(name) for group in target for name in group])
        return moved.reshape([math.prod(sizes[name] for name in group) for group in target])

    def view(self, dtype: str) -> "NkiTensor":
        old, new = ITEMSIZE[self.dtype], itemsize(dtype)
        if self.indirection:
            refuse("an indirect view can't change its dtype")
        if old == new:
            return type(self)(self.storage, dtype, self.shape, self.strides, self.offset)
        counts = (self.shape[-1], self.offset, *self.strides[:-1])
        if (self.strides[-1] != 1 and self.shape[-1] > 1) or any(n * old % new for n in counts):
            refuse(f"the last dimension of {self} is no whole, contiguous number of {dtype}")
        last, offset, *strides = (n * old // new for n in counts)
        return type(self)(self.storage, dtype, (*self.shape[:-1], last), (*strides, 1), offset)

    reinterpret_cast = view

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: "NkiTensor | Register | None" = None,
        vector_offset: "NkiTensor | None" = None,
        indirect_dim: int = 0,
        dtype: str | None = None,
    ) -> "NkiTensor":
        strides, shape = zip(*pattern, strict=True)
        if any(map(is_run_time, strides + shape)):
            refuse("the simulator lacks run-time strides and counts", "not-simulated")
        result = self._with(shape, strides)
        result.dtype = dtype or self.dtype
        width = itemsize(result.dtype)
        result.offset = self.offset * ITEMSIZE[self.dtype] // width + (offset or 0)
        if self.buffer in ON_CHIP:
            row = self.storage.allocation.nbytes // width
            if shape[0] > 1 and strides[0] % row and self._is_sliced_to(strides[0] * width):
                breach("ap-on-slice", f"the first stride is the slice's row, not the tile's {row}")
                down, across = divmod(offset or 0, strides[0])
                result.offset += down * row + across - (offset or 0)
                result.strides = (row, *strides[1:])
            elif shape[0] > 1 and (strides[0] <= 0 or strides[0] % row):
                refuse(f"the first stride, {strides[0]}, must be the tile's row of {row} elements")
        if vector_offset is not None and (
            indirect_dim or self.buffer in ON_CHIP or scalar_offset is not None
        ):
            refuse("vector_offset takes dimension 0 of a tensor in HBM, and no scalar_offset")
        index = scalar_offset if vector_offset is None else vector_offset
        if index is not None:
            found = self._indirect(self._dim(indirect_dim), index, vector_offset is not None)
            result.indirection = found._replace(stride=found.stride * ITEMSIZE[self.dtype] // width)
        return result

    def indirect(self, index: "NkiTensor", num_elem: int | None = None) -> "NkiTensor":
        refuse("the simulator lacks NkiTensor.indirect", "not-simulated")

    def _with(self, shape: Sequence[int], strides: Sequence[int]) -> "NkiTensor":
        if len(shape) > MAX_DIMS or min(shape, default=0) < 1:
            refuse(f"a view has 1 to {MAX_DIMS} dimensions, none empty, not {tuple(shape)}")
        return type(self)(
            self.storage, self.dtype, tuple(shape), tuple(strides), self.offset, self.indirection
        )

    def _splice(
        self, dim: int, count: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> "NkiTensor":
        return self._with(
            (*self.shape[:dim], *sizes, *self.shape[dim + count :]),
            (*self.strides[:dim], *strides, *self.strides[dim + count :]),
        )

    def _is_sliced_to(self, row_bytes: int) -> bool:
        """Whether this view is one run of so many bytes in each partition."""
        return (
            self.is_contiguous() and self.size * ITEMSIZE[self.dtype] == self.shape[0] * row_bytes
        )

    def _pinned(self) -> bool:
        """Whether dimension 0 lies along the partitions."""
        return self.buffer in ON_CHIP or bool(self.indirection and self.indirection.per_partition)

    def _dim(self, dim: int) -> int:
        if not 0 <= dim < len(self.shape):
            refuse(f"{self} has no dimension {dim}")
        return dim

    def _free_dim(self, dim: int) -> int:
        if self._dim(dim) == 0 and self._pinned():
            refuse(f"no view moves, repeats or splits the partition dimension of {self}")
        return dim

    def _unit_dim(self, dim: int) -> int:
        if self.shape[self._free_dim(dim)] != 1:
            refuse(f"dimension {dim} of {self} must have size 1")
        return dim

    def _filled_in(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        known = math.prod(size for size in shape if size != -1)
        sizes = tuple(count // max(known, 1) if size == -1 else size for size in shape)
        if math.prod(sizes) != count:
            refuse(f"{tuple(shape)} doesn't hold the {count} elements of {self}")
        return sizes

    def _at_run_time(self, keys: tuple) -> "NkiTensor":
        dim, *others = (dim for dim, item in enumerate(keys) if is_run_time(item))
        if others:
            refuse("a view can have one run-time offset only")
        item = keys[dim]
        start, size = (item.start, item.size) if type(item) is DynamicSlice else (item, None)
        view = self[(*keys[:dim], 0 if size is None else slice(0, size), *keys[dim + 1 :])]
        found = self._indirect(self._free_dim(dim), start, per_partition=False)
        view.indirection = found._replace(limit=found.limit - (size or 1) + 1)
        return view

    def _indirect(self, dim: int, index: Any, per_partition: bool) -> Indirection:
        if isinstance(index, Register) and not per_partition:
            if index.dtype != "int32" and (index.dtype != "int64" or self.buffer in ON_CHIP):
                refuse(f"an offset must be int32, or int64 into HBM, not {index} into {self}")
        elif getattr(index, "buffer", None) is not SBUF or index.dtype not in ("int32", "uint32"):
            refuse(f"a run-time offset must be int32 or uint32 in SBUF, not {index!r}")
        elif not per_partition and math.prod(getattr(index, "shape", ())) > 1:
            refuse(f"a scalar offset has one element, unlike {index}")
        if self.indirection:
            refuse("a view can have one run-time offset only")
        return Indirection(index, self.strides[dim], self.shape[dim], per_partition)
