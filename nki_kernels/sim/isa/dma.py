"""The DMA engines."""

import functools
from collections.abc import Sequence

import numpy as np

from ...chips import PARTITIONS
from .. import coherence, names
from ..core import Core, running
from ..faults import breach, refuse
from ..memory import Region
from ..names import HBM, SBUF
from ..numerics import F32, ITEMSIZE, Operator, rounded
from ..tensor import NkiTensor
from ..values import elements, resolved
from .operands import (
    engine_name,
    member,
    operator_name,
    require,
    row_length,
    since,
    skips_partitions,
)

REACH = (SBUF, *HBM)
TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
TRANSPOSE_ALIGNMENT = 32
MAX_SUMMED = 16
_DETAILS = {mode: mode.name for mode in names.dge_mode} | {names.dge_mode.unknown: ""}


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
    _check_count(dst, "src", src)
    oob_mode, dge_mode = member(names.oob_mode, oob_mode), member(names.dge_mode, dge_mode)
    _check_transfer(oob_mode, dge_mode, priority, dst=dst, src=src)
    if dge_mode is names.dge_mode.hwdge:
        engine_name(engine, "sync", "scalar")
        if dst.dtype != src.dtype:
            breach("operand-dtype", f"hwdge can't convert src ({src}) to dst ({dst})")
    elif member(names.engine, engine) is not names.engine.unknown:
        refuse(f"engine={engine} needs dge_mode.hwdge")
    if dst.indirection or src.indirection:
        _check_batching(dst, src)
    core.issue("dma_copy", "dma", {"dst": dst}, {"src": src}, _DETAILS[dge_mode])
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
        breach("operand-dtype", f"it keeps a dtype of 2 or 4 bytes, but dst is {dst} and src {src}")
    oob_mode, dge_mode = member(names.oob_mode, oob_mode), member(names.dge_mode, dge_mode)
    _check_transfer(oob_mode, dge_mode, priority, dst=dst, src=src)
    _check_transposing_descriptors(src, dge_mode)
    for role, tensor in (("dst", dst), ("src", src)):
        if tensor.shape[-1] > 1 and tensor.strides[-1] != 1:
            breach(
                "transpose-layout", f"the last dimension of {role} ({tensor}) should be contiguous"
            )
    issued = core.issue("dma_transpose", "dma", {"dst": dst}, {"src": src}, _DETAILS[dge_mode])
    _check_alignment(dst, issued.writes[0])
    if core.values:
        _transfer(core, dst, src, order, oob_mode is names.oob_mode.skip)


def dma_compute(
    dst: NkiTensor,
    srcs: Sequence[NkiTensor],
    reduce_op: Operator,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: names.oob_mode = names.oob_mode.error,
    name: str | None = None,
) -> None:
    """The sum of the sources, in float32."""
    core = running()
    sources = {f"srcs[{number}]": src for number, src in enumerate(srcs)}
    require(REACH, dst=dst, **sources)
    operator_name("reduce_op", reduce_op, ("add",))
    if not 1 <= len(srcs) <= MAX_SUMMED or list(scales or [1] * len(srcs)) != [1] * len(srcs):
        refuse(f"srcs must be 1 to {MAX_SUMMED} tensors, and scales 1.0 for each")
    if any(tensor.indirection for tensor in (dst, *srcs)):
        _check_update(dst, srcs, unique_indices)
    for role, src in sources.items():
        _check_count(dst, role, src)
    oob_mode = member(names.oob_mode, oob_mode)
    _check_transfer(oob_mode, names.dge_mode.unknown, None, dst=dst, **sources)
    core.issue("dma_compute", "dma", {"dst": dst}, sources)
    if core.values:
        skip = oob_mode is names.oob_mode.skip
        terms = [_gather(core, src, skip)[0].astype(F32).reshape(dst.shape) for src in srcs]
        _scatter(core, dst, rounded(sum(terms), dst.dtype), skip)


def _check_update(dst: NkiTensor, srcs: Sequence[NkiTensor], unique_indices: bool) -> None:
    """A sum with run-time offsets adds gathered rows to a tile, or a tile to scattered rows."""
    if len(srcs) != 2 or not unique_indices:
        refuse("with a run-time offset, srcs must be two tensors and the indices unique")
    kinds = {tensor.indirection.kind for tensor in (dst, *srcs) if tensor.indirection}
    if kinds != {"vector"} or not any(src.storage is dst.storage for src in srcs):
        breach("indirect-sum", f"it takes only a vector_offset, with dst ({dst}) as one of srcs")


def _check_count(dst: NkiTensor, role: str, src: NkiTensor) -> None:
    if dst.shape != src.shape and dst.size != src.size:
        refuse(f"dst ({dst}) and {role} ({src}) differ in their number of elements")


def _check_alignment(dst: NkiTensor, region: Region) -> None:
    steps = [s for size, s in zip(dst.shape[1:-1], dst.strides[1:-1], strict=True) if size > 1]
    starts = [region.low, dst.storage.allocation.nbytes, *(s * ITEMSIZE[dst.dtype] for s in steps)]
    if any(start % TRANSPOSE_ALIGNMENT for start in starts):
        breach(
            "transpose-layout",
            f"the address and row step of dst ({dst}) should be multiples of 32 bytes",
        )


def _check_transposing_descriptors(src: NkiTensor, dge_mode: names.dge_mode) -> None:
    rows, narrow = src.shape[0], ITEMSIZE[src.dtype] == 2 and src.shape[-1] <= PARTITIONS
    if not (src.indirection and src.indirection.per_partition):
        member(names.dge_mode, dge_mode, "unknown", "hwdge", "none")
        sixteens = rows == 16 if src.ndim == 2 else 16 % rows == rows * src.shape[-2] % 16 == 0
        if dge_mode is names.dge_mode.hwdge and not (narrow and sixteens):
            refuse(f"hwdge transposes 2-byte elements in groups of 16 rows, not src ({src})")
        return
    since(3, "an indirect transpose")
    if not narrow or rows % 16 or (src.ndim == 4 and 1 not in src.shape[1:3]):
        refuse(f"indirect src ({src}) needs 2-byte elements, 16n rows and up to 3 real dimensions")
    index = src.indirection.offsets
    heights = range(16, PARTITIONS + 1, 16) if row_length(index) == 1 else (PARTITIONS,)
    if index.dtype != "uint32" or index.ndim != 2 or index.shape[0] not in heights:
        refuse(f"the offsets of src must be uint32, (16n, 1) or (128, n), not {index}")


def _check_transfer(
    oob_mode: names.oob_mode, dge_mode: names.dge_mode, priority: int | None, **ends: NkiTensor
) -> None:
    if priority is not None:
        since(4, "priority")
        if priority not in range(4):
            refuse(f"priority must be 0 to 3, not {priority}")
    if dge_mode is names.dge_mode.hwdge:
        since(3, "dge_mode.hwdge")
    for role, tensor in ends.items():
        if tensor.buffer is SBUF and skips_partitions(tensor):
            breach("dma-partitions", f"{role} ({tensor}) should use consecutive partitions")
        if tensor.indirection:
            if tensor.buffer is SBUF:
                problem = (
                    f"a run-time offset is reported to fail on a DMA's {role} in SBUF ({tensor})"
                )
                breach("offset-operand", f"{problem}: go through tensor_copy")
            gathers = tensor.indirection.per_partition
            member(names.dge_mode, dge_mode, "unknown", "swdge", *(() if gathers else ("hwdge",)))
            if gathers and tensor.indirection.offsets.size < tensor.shape[0]:
                refuse(
                    f"{role} ({tensor}) has more rows than offsets ({tensor.indirection.offsets})"
                )
    if oob_mode is names.oob_mode.skip:
        if not any(end.indirection for end in ends.values()):
            refuse("oob_mode.skip needs an operand with a run-time offset")
        running().machine.need_values()


def _is_batched(tensor: NkiTensor) -> bool:
    """Whether it takes its rows from more than one column of offsets."""
    index = tensor.indirection
    return bool(index and index.per_partition and tensor.shape[0] > index.offsets.shape[0])


def _check_batching(dst: NkiTensor, src: NkiTensor) -> None:
    if _is_batched(dst):
        breach("batched-gather", f"only src can have several columns of offsets, not dst ({dst})")
    elif src.indirection and _is_batched(src):
        offsets = src.indirection.offsets
        if offsets.shape[0] != PARTITIONS or not (dst.is_contiguous() and src.is_contiguous()):
            problem = f"several columns of offsets ({offsets}) need {PARTITIONS} partitions"
            breach("batched-gather", f"{problem}, and dst ({dst}) and src ({src}) contiguous")
        # AWS's docs leave these out. nki-library says the first, and a user of trn1 the second.
        if dst.dtype != src.dtype:
            breach("batched-gather", f"several columns of offsets can't convert {src} to {dst}")
        if running().chip.generation < 3:
            breach("batched-gather", f"trn1 takes one column of offsets, not {offsets}")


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
    _scatter(core, dst, values, skip)


def _scatter(core: Core, dst: NkiTensor, values: np.ndarray, skip: bool) -> None:
    for part, view in resolved(dst, skip):
        if view.buffer is SBUF or not core.machine.values:
            elements(view)[...] = values[part]
        else:
            coherence.store(core, view, values[part])


def _gather(core: Core, src: NkiTensor, skip: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The source's values, and, if any were skipped, which are real."""
    # A trace that follows only some values can't judge races.
    load = functools.partial(coherence.load, core) if core.machine.values else elements
    if not src.indirection:
        return load(src), None
    values, kept = rounded(np.zeros(src.shape, F32), src.dtype), np.zeros(src.shape, bool)
    for part, view in resolved(src, skip):
        values[part], kept[part] = load(view), True
    return values, None if kept.all() else kept
