"""The core of `nki.language`: allocation, and the place of a core in its launch."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..chips import MAX_STATIONARY, PARTITIONS, PSUM_BANK_BYTES
from .assignment import AssignableTensor
from .coherence import settle
from .core import Core, running
from .faults import caller, refuse
from .isa.operands import member, since
from .layouts import row_major
from .memory import Allocation, Storage
from .names import HBM, ON_CHIP, PSUM, SBUF, SHARED_HBM, MemoryRegion, nc_version
from .tensor import NkiTensor, itemsize
from .values import elements, write


def ndarray(
    shape: Sequence[int],
    dtype: str,
    buffer: MemoryRegion = SBUF,
    name: str = "",
    address: tuple[int, int] | None = None,
) -> NkiTensor:
    """A new tensor, whose elements are NaN until they are written."""
    core = running()
    shape = _checked_shape(shape)
    width = itemsize(dtype)
    if dtype == "float8_e4m3fn":
        since(4, dtype)
    buffer = member(MemoryRegion, buffer)
    nbytes, site = math.prod(shape) * width, caller()[1]
    if buffer in HBM:
        tensor = _in_hbm(core, Allocation(name, buffer, site, 1, nbytes), shape, dtype)
    elif len(shape) < 2:
        refuse(f"a tile on chip needs a partition and a free dimension, not the shape {shape}")
    else:
        place = None if address is None else (address[0], address[1])
        tile = Allocation(name, buffer, site, shape[0], nbytes // shape[0], place)
        tensor = AssignableTensor(core.place(tile), dtype, shape, row_major(shape))
    if core.loops.running:
        core.loops.born_in[tensor.storage.allocation] = core.loops.running[-1]
    return tensor


def _checked_shape(shape: Any) -> tuple[int, ...]:
    with contextlib.suppress(TypeError, ValueError):
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
        if min(sizes) > 0:
            return sizes
    refuse(f"shape must hold positive compile-time integers, not {shape}")


def _in_hbm(core: Core, allocation: Allocation, shape: tuple[int, ...], dtype: str) -> NkiTensor:
    shared = core.machine.shared
    if allocation.buffer is SHARED_HBM:
        core.shared_allocations += 1
        if core.shared_allocations <= len(shared):
            theirs = shared[core.shared_allocations - 1]
            if (theirs.shape, theirs.dtype) != (shape, dtype):
                refuse(
                    f"both cores must allocate alike in shared_hbm: the other made {theirs}",
                    "shared-allocations",
                )
            return theirs
    storage = Storage(allocation, core.fresh(allocation.nbytes))
    if storage.data is not None:
        storage.marks = np.zeros(allocation.nbytes, np.uint8)
    tensor = AssignableTensor(storage, dtype, shape, row_major(shape))
    if allocation.buffer is SHARED_HBM:
        shared.append(tensor)
    return tensor


def program_id(axis: int = 0) -> int:
    return running().index


def num_programs(axes: int = 0) -> int:
    return running().machine.lnc


def program_ndim() -> int:
    return 1


def is_hbm(buffer: MemoryRegion) -> bool:
    return buffer in HBM


def is_on_chip(buffer: MemoryRegion) -> bool:
    return buffer in ON_CHIP


def is_psum(buffer: MemoryRegion) -> bool:
    return buffer is PSUM


def is_sbuf(buffer: MemoryRegion) -> bool:
    return buffer is SBUF


def get_nc_version() -> nc_version:
    return nc_version(running().chip.generation)


def get_nc_sub_version() -> int:
    return 0


def shared_constant(constant: np.ndarray | str) -> NkiTensor:
    """An array, or the contents of a .npy file, in shared HBM."""
    array = np.load(constant) if isinstance(constant, str) else np.asarray(constant)
    tensor = ndarray(array.shape, array.dtype.name, SHARED_HBM)
    if running().machine.values:
        write(tensor, array)
        settle(tensor.storage, all_written=True)
    elif running().machine.following:
        tensor.storage.data = array.flatten().view(np.uint8)
    return tensor


def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    if running().machine.values and not running().loops.rehearsing:
        print(print_prefix, elements(tensor))


class _TileSize:
    """`nl.tile_size`. What depends on the chip works only inside a kernel."""

    pmax = PARTITIONS
    psum_fmax = psum_bank_fmax = gemm_moving_fmax = bn_stats_fmax = PSUM_BANK_BYTES // 4
    psum_bank_fmax_bytes = PSUM_BANK_BYTES
    gemm_stationary_fmax = MAX_STATIONARY
    psum_min_align = 4
    sbuf_min_align = 1

    @property
    def psum_num_banks(self) -> int:
        return running().capacity[PSUM] // PSUM_BANK_BYTES

    @property
    def sbuf_fmax_bytes(self) -> int:
        return running().chip.sbuf_bytes

    total_available_sbuf_size = sbuf_fmax_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    @property
    def sbuf_size_bytes(self) -> int:
        return self.sbuf_fmax_bytes * PARTITIONS


tile_size = _TileSize()
