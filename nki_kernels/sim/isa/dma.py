"""The DMA engines, and the instructions that join the two cores of a pair."""

from collections.abc import Sequence

import numpy as np

from .. import coherence, names
from ..core import Core, running
from ..faults import refuse, warn
from ..memory import Region
from ..names import HBM, SBUF, SHARED_HBM
from ..numerics import F32, ITEMSIZE, rounded
from ..tensor import NkiTensor
from ..values import elements, resolved, write
from .operands import require, since

REACH = (SBUF, *HBM)
TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
TRANSPOSE_ALIGNMENT = 32


def dma_copy(
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: names.oob_mode = names.oob_mode.error,
    dge_mode: names.dge_mode = names.dge_mode.unknown,
    engine: names.engine = names.engine.unknown,
    name: str | None = None,
) -> None:
    """Copy element by element, in order. A change of dtype goes through float32."""
    core = running()
    require(REACH, dst=dst, src=src)
    if dst.shape != src.shape and dst.size != src.size:
        refuse(f"dst ({dst}) and src ({src}) differ in their number of elements")
    _check_transfer(dst, src, priority, dge_mode)
    core.issue("dma_copy", "dma", {"dst": dst}, {"src": src})
    if core.values:
        _transfer(core, dst, src, None, oob_mode is names.oob_mode.skip)


def dma_transpose(
    dst: NkiTensor,
    src: NkiTensor,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: names.dge_mode = names.dge_mode.unknown,
    oob_mode: names.oob_mode = names.oob_mode.error,
    name: str | None = None,
) -> None:
    """Copy with the first and last dimensions swapped."""
    core = running()
    require((SBUF,), dst=dst)
    require(REACH, src=src)
    order = TRANSPOSE_AXES.get(src.ndim)
    if order is None or (axes is not None and tuple(axes) != order):
        refuse(f"axes must be one of {list(TRANSPOSE_AXES.values())}, to suit src ({src})")
    if dst.shape != tuple(src.shape[axis] for axis in order):
        refuse(f"dst ({dst}) must have the shape of src ({src}) in the order {order}")
    if dst.dtype != src.dtype or ITEMSIZE[src.dtype] == 1:
        refuse(f"it keeps a dtype of 2 or 4 bytes, but dst is {dst} and src {src}")
    if src.indirection and src.indirection.per_partition:
        since(3, "an indirect transpose")
        if (
            ITEMSIZE[src.dtype] != 2
            or src.shape[0] % 16
            or src.indirection.offsets.dtype != "uint32"
        ):
            refuse(f"indirect src ({src}) needs 2-byte elements, uint32 offsets and 16n rows")
    _check_transfer(dst, src, priority, dge_mode)
    _check_alignment(dst, core.issue("dma_transpose", "dma", {"dst": dst}, {"src": src}).writes[0])
    if core.values:
        _transfer(core, dst, src, order, oob_mode is names.oob_mode.skip)


def _check_alignment(dst: NkiTensor, region: Region) -> None:
    steps = [s for size, s in zip(dst.shape[1:-1], dst.strides[1:-1], strict=True) if size > 1]
    starts = [region.low, dst.storage.allocation.nbytes, *(s * ITEMSIZE[dst.dtype] for s in steps)]
    if any(start % TRANSPOSE_ALIGNMENT for start in starts):
        warn(f"the address and row step of dst ({dst}) should be multiples of 32 bytes")


def _check_transfer(
    dst: NkiTensor, src: NkiTensor, priority: int | None, dge_mode: names.dge_mode
) -> None:
    if priority is not None:
        since(4, "priority")
    if dge_mode is names.dge_mode.hwdge:
        since(3, "dge_mode.hwdge")
    for role, tensor in (("dst", dst), ("src", src)):
        if tensor.indirection:
            index = tensor.indirection.offsets
            if index.buffer is not SBUF or index.dtype not in ("int32", "uint32"):
                refuse(f"the offset of {role} must be int32 or uint32 in SBUF, not {index}")
            if index.size < (tensor.shape[0] if tensor.indirection.per_partition else 1):
                refuse(f"{role} ({tensor}) has more rows than its offsets ({index})")


def _transfer(
    core: Core, dst: NkiTensor, src: NkiTensor, order: tuple[int, ...] | None, skip: bool
) -> None:
    values, kept = _gather(core, src, skip)
    if order:
        values, kept = values.transpose(order), None if kept is None else kept.transpose(order)
    if src.dtype != dst.dtype:
        values = rounded(values.astype(F32), dst.dtype)
    values = values.reshape(dst.shape)
    if kept is not None:
        values = np.where(kept.reshape(dst.shape), values, elements(dst))
    for part, view in resolved(dst, skip):
        if view.buffer is SBUF:
            elements(view)[...] = values[part]
        else:
            coherence.store(core.index, view, values[part])


def _gather(core: Core, src: NkiTensor, skip: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The source's values, and, if any were skipped, which are real."""
    if not src.indirection:
        return coherence.load(core.index, src), None
    values, kept = rounded(np.zeros(src.shape, F32), src.dtype), np.zeros(src.shape, bool)
    for part, view in resolved(src, skip):
        values[part], kept[part] = coherence.load(core.index, view), True
    return values, None if kept.all() else kept


def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: names.dma_engine = names.dma_engine.dma,
    name: str | None = None,
) -> None:
    """Swap equal SBUF tiles with the other core."""
    core = _paired()
    require((SBUF,), src=src, dst=dst)
    if src.shape != dst.shape or src.dtype != dst.dtype:
        refuse(f"src ({src}) and dst ({dst}) must have one shape and dtype")
    if not send_to_rank == recv_from_rank == 1 - core.index:
        refuse(f"core {core.index} would hang: both ranks must be {1 - core.index}")
    core.issue("sendrecv", "dma", {"dst": dst}, {"src": src})
    sent = elements(src).copy() if core.values else None
    received, _ = core.machine.meet(core, f"sendrecv of {src} on pipe {pipe_id}", sent)
    if core.values:
        write(dst, received)


def core_barrier(
    data: NkiTensor,
    cores: Sequence[int],
    engine: names.engine = names.engine.gpsimd,
    name: str | None = None,
) -> None:
    """Wait until both cores have finished their writes to `data`."""
    core = _paired()
    require((SHARED_HBM,), data=data)
    if tuple(cores) != (0, 1):
        refuse(f"cores must be (0, 1), not {cores}")
    core.issue("core_barrier", "gpsimd", {"data": data}, {"data": data})
    file, line = data.storage.allocation.site
    _, came_last = core.machine.meet(core, f"core_barrier on the tensor from {file}:{line}")
    if came_last:
        coherence.settle(data.storage)


def _paired() -> Core:
    core = since(3)
    if len(core.machine.cores) != 2:
        refuse("it would hang at LNC 1, where there is no other core")
    return core
