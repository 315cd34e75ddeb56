"""From a view to the region that it touches, with the limits of an access pattern."""

import functools

from ..chips import PARTITIONS
from .faults import breach, refuse
from .memory import Region, pattern_bits, pattern_extent
from .names import ON_CHIP, PSUM
from .numerics import ITEMSIZE
from .tensor import NkiTensor

MAX_AXIS = 2**16 - 1
MAX_STRIDE = 2**15 - 1
MAX_ROW_SPAN = 2**32


def region_of(tensor: NkiTensor) -> Region:
    if tensor.buffer not in ON_CHIP:
        return _in_hbm(tensor)
    tile = tensor.storage.allocation
    key: tuple = (tensor.offset, tensor.shape, tensor.strides, tensor.dtype, not tensor.indirection)
    if tile.address:
        key += (tile.address, tile.nbytes, tile.partitions)
    region = tile.space.regions.get(key)
    if region is None:
        found = _on_chip(*key[:5], tile.address or (0, 0), tile.nbytes, tile.partitions)
        if isinstance(found, str):
            refuse(f"the access pattern of {tensor} {found}")
        home = None if tile.address else tile
        region = Region(tensor.buffer, tensor.dtype, *found[0], home, *found[1])
        region.indirect = tensor.indirection.kind if tensor.indirection else ""
        tile.space.add(key, region)
        if region.low % 4 and tensor.buffer is PSUM:
            breach(
                "psum-alignment",
                f"{tensor} starts at byte {region.low} of PSUM, which is no multiple of 4",
            )
    return region


@functools.lru_cache(maxsize=16384)
def _on_chip(
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    direct: bool,
    address: tuple[int, int],
    nbytes: int,
    height: int,
) -> tuple[tuple[int, int, int, int, int], tuple[int, int, int]] | str:
    """A region's extent and its bits, for a view of a tile of `height` x `nbytes`; or its fault."""
    width = ITEMSIZE[dtype]
    row = nbytes // width
    partition, column = divmod(offset, row)
    partitions, step = shape[0], strides[0] // row
    low, high, count, run = pattern_extent(shape[1:], strides[1:])
    last = partition + (partitions - 1) * step
    if partition < 0 or last >= height or column + low < 0 or column + high > row:
        return f"leaves its tile of {height} x {row}"
    for size, stride in zip(shape[1:], strides[1:], strict=True):
        if size > MAX_AXIS or (size > 1 and abs(stride) > MAX_STRIDE):
            return f"has size {size} and stride {stride}: they must fit 16 bits"
    start, bits = address[1], (1 << nbytes) - 1
    if direct:
        start, bits = start + (column + low) * width, pattern_bits(shape[1:], strides[1:], width)
    partition += address[0]
    extent = (start, start + bits.bit_length(), partitions, count, run * width)
    return extent, (partition, pattern_bits((partitions,), (step,), 1) << partition, bits)


def _in_hbm(tensor: NkiTensor) -> Region:
    allocation, width = tensor.storage.allocation, ITEMSIZE[tensor.dtype]
    low, high, count, run = pattern_extent(tensor.shape, tensor.strides)
    if not count:
        refuse(f"{tensor} is empty")
    low, high = (tensor.offset + low) * width, (tensor.offset + high) * width
    indirect = ""
    if tensor.indirection:
        low, high, indirect = 0, allocation.nbytes, tensor.indirection.kind
        if tensor.indirection.per_partition:
            run = pattern_extent(tensor.shape[1:], tensor.strides[1:])[3]
    elif low < 0 or high > allocation.nbytes:
        refuse(f"the access pattern of {tensor} leaves the {allocation.nbytes} bytes of its tensor")
    elif high - low > MAX_ROW_SPAN:
        breach("hbm-span", f"the rows of {tensor} span more than 4 GiB of HBM: addresses wrap")
    partitions = min(tensor.shape[0], PARTITIONS)
    return Region(
        tensor.buffer,
        tensor.dtype,
        low,
        high,
        partitions,
        count,
        run * width,
        allocation,
        0,
        0,
        0,
        indirect,
    )
