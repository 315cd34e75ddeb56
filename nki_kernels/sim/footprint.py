"""From a view to the region that it touches, with the limits of an access pattern."""

from ..chips import PARTITIONS
from .faults import refuse, warn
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
    allocation = tensor.storage.allocation
    key: tuple = (tensor.offset, tensor.shape, tensor.strides, tensor.dtype, not tensor.indirection)
    if allocation.address:
        key += (allocation.address, allocation.nbytes, allocation.partitions)
    region = allocation.space.regions.get(key)
    if region is None:
        region = _on_chip(tensor)
        allocation.space.add(key, region)
    return region


def _on_chip(tile: NkiTensor) -> Region:
    allocation, width = tile.storage.allocation, ITEMSIZE[tile.dtype]
    sizes, strides, row = tile.shape[1:], tile.strides[1:], allocation.nbytes // width
    partition, column = divmod(tile.offset, row)
    partitions, step = tile.shape[0], tile.strides[0] // row
    low, high, count, run = pattern_extent(sizes, strides)
    last = partition + (partitions - 1) * step
    if partition < 0 or last >= allocation.partitions or column + low < 0 or column + high > row:
        refuse(f"the access pattern of {tile} leaves its tile of {allocation.partitions} x {row}")
    if high > MAX_STRIDE or count > MAX_AXIS:
        for size, stride in zip(sizes, strides, strict=True):
            if size > MAX_AXIS or (size > 1 and abs(stride) > MAX_STRIDE):
                refuse(f"{tile} has size {size} and stride {stride}: they must fit 16 bits")
    base_partition, base = allocation.address or (0, 0)
    start, bits = base + (column + low) * width, pattern_bits(sizes, strides, width)
    if tile.indirection:
        start, bits = base, (1 << allocation.nbytes) - 1
    if tile.buffer is PSUM and start % 4:
        warn(f"{tile} starts at byte {start} of PSUM, which is no multiple of 4")
    partition += base_partition
    return Region(
        tile.buffer,
        tile.dtype,
        start,
        start + bits.bit_length(),
        partitions,
        count,
        run * width,
        None if allocation.address else allocation,
        partition,
        pattern_bits((partitions,), (step,), 1) << partition,
        bits,
    )


def _in_hbm(tensor: NkiTensor) -> Region:
    allocation, width = tensor.storage.allocation, ITEMSIZE[tensor.dtype]
    low, high, count, run = pattern_extent(tensor.shape, tensor.strides)
    low, high = (tensor.offset + low) * width, (tensor.offset + high) * width
    if tensor.indirection:
        low, high = 0, allocation.nbytes
        if tensor.indirection.per_partition:
            run = pattern_extent(tensor.shape[1:], tensor.strides[1:])[3]
    elif low < 0 or high > allocation.nbytes:
        refuse(f"the access pattern of {tensor} leaves the {allocation.nbytes} bytes of its tensor")
    elif high - low > MAX_ROW_SPAN:
        warn(f"the rows of {tensor} span more than 4 GiB of HBM: addresses wrap")
    partitions = min(tensor.shape[0], PARTITIONS)
    return Region(
        tensor.buffer, tensor.dtype, low, high, partitions, count, run * width, allocation
    )
