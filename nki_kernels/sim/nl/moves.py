"""Loading, storing and rearranging tiles."""

from collections.abc import Sequence

from ..composites import copied, tile_like
from ..core import running
from ..faults import refuse
from ..isa.dma import dma_copy
from ..isa.operands import require
from ..isa.partitions import nc_stream_shuffle
from ..isa.searches import nc_n_gather
from ..isa.tensor_engine import nc_transpose
from ..language import ndarray
from ..names import HBM, ON_CHIP, PSUM, SBUF
from ..tensor import NkiTensor


def load(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    require(HBM, src=src)
    tile = ndarray(src.shape if src.ndim > 1 else (*src.shape, 1), dtype or src.dtype)
    dma_copy(tile, src)
    return tile


def load_transpose2d(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    require(HBM, src=src)
    return load(src.permute((1, 0)), dtype)


def store(dst: NkiTensor, value: NkiTensor) -> None:
    require(HBM, dst=dst)
    require((SBUF,), value=value)
    dma_copy(dst, value)


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    return x.expand_dim(axis % (x.ndim + 1))


def broadcast_to(x: NkiTensor, shape: Sequence[int], dtype: str | None = None) -> NkiTensor:
    require(ON_CHIP, x=x)
    if len(shape) != x.ndim or any(x.shape[d] not in (1, shape[d]) for d in range(x.ndim)):
        refuse(f"x ({x}) doesn't broadcast to {tuple(shape)}")
    if x.shape == tuple(shape) and dtype in (None, x.dtype):
        return x
    for dim in range(1, x.ndim):
        x = x if x.shape[dim] == shape[dim] else x.broadcast(dim, shape[dim])
    result = copied(x, dtype)
    if x.shape[0] == shape[0]:
        return result
    row, result = result, ndarray(shape, result.dtype)
    for start in range(0, shape[0], 32):
        nc_stream_shuffle(result[start : min(start + 32, shape[0])], row, [0] * 32)
    return result


def transpose(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    moved = ndarray(x.shape[::-1], x.dtype if running().chip.generation >= 3 else "float32", PSUM)
    nc_transpose(moved, x)
    return copied(moved, dtype or x.dtype)


def gather_flattened(
    data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: str | None = None
) -> NkiTensor:
    """Within each partition, the elements of `data` at `indices`."""
    require(ON_CHIP, data=data, indices=indices)
    if axis != 0:
        refuse("the simulator lacks any axis but 0, as AWS's page defines none", "not-simulated")
    result = tile_like(indices, data.dtype)
    nc_n_gather(result, data, indices)
    return result if dtype in (None, data.dtype) else copied(result, dtype)
