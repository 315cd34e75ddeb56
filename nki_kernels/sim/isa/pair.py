"""The instructions that join the two cores of a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import coherence, names
from ..core import Core, running
from ..faults import breach, refuse
from ..following import hide
from ..names import PRIVATE_HBM, SBUF, SHARED_HBM, MemoryRegion
from ..numerics import BINARY, F32, Operator, rounded
from ..tensor import NkiTensor
from ..values import elements, write
from .operands import member, operator_name, require, row_length, since

MAX_GPSIMD_ELEMENTS = 256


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
    _check_swap(core, src, dst, send_to_rank, recv_from_rank)
    dma_engine = member(names.dma_engine, dma_engine)
    if dma_engine is names.dma_engine.gpsimd_dma and row_length(src) > MAX_GPSIMD_ELEMENTS:
        refuse(
            f"gpsimd_dma moves up to {MAX_GPSIMD_ELEMENTS} elements a partition, not src ({src})"
        )
    received = _swap(core, "sendrecv", dst, src, f" on pipe {pipe_id}")
    if core.values:
        write(dst, received)


def sendrecv_compute(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Operator,
    name: str | None = None,
) -> None:
    """Combine a tile with the other core's, in float32."""
    core = _paired()
    require((SBUF, PRIVATE_HBM), src=src)
    require((src.buffer,), dst=dst)
    _check_swap(core, src, dst, send_to_rank, recv_from_rank)
    combine = BINARY[operator_name("reduce_op", reduce_op, ("add", "maximum", "minimum"))]
    received = _swap(core, "sendrecv_compute", dst, src)
    if core.values:
        result = rounded(combine(elements(src).astype(F32), received.astype(F32)), dst.dtype)
        if dst.buffer is SBUF or not core.machine.values:
            write(dst, result)
        else:
            coherence.store(core, dst, result)


def core_barrier(
    data: NkiTensor,
    cores: Sequence[int],
    engine: names.engine = names.engine.gpsimd,
    name: str | None = None,
) -> None:
    """Wait until both cores have finished their writes to `data`."""
    require(tuple(MemoryRegion), data=data)
    ranks = np.ravel(cores).tolist()
    if ranks == [0] and running().machine.lnc == 1:
        breach("barrier-operand", "only cores=(0, 1) is documented: leave it out at LNC 1")
        return
    core = _paired()
    if ranks != [0, 1]:
        refuse(f"cores must be (0, 1), not {cores}")
    core.issue("core_barrier", "gpsimd", {"data": data}, {"data": data})
    if core.loops.rehearsing:
        return
    coherence.check_fills(core, data.storage)
    file, line = data.storage.allocation.site
    purpose = f"core_barrier on the tensor from {file}:{line}"
    other, came_last = core.machine.meet(core.index, purpose, data.storage)
    if data.buffer is not SHARED_HBM:
        breach("barrier-operand", f"data ({data}) should be in shared_hbm: it orders nothing else")
    elif other is not data.storage:
        refuse(f"the cores would hang: they wait on different tensors as data ({data})", "deadlock")
    elif came_last:
        coherence.settle(data.storage)


def _paired() -> Core:
    core = since(3)
    if core.machine.lnc != 2:
        refuse("it would hang at LNC 1, where there is no other core", "deadlock")
    return core


def _check_swap(core: Core, src: NkiTensor, dst: NkiTensor, *ranks: int) -> None:
    if src.shape != dst.shape or src.dtype != dst.dtype:
        refuse(f"src ({src}) and dst ({dst}) must have one shape and dtype")
    if set(ranks) != {1 - core.index}:
        refuse(f"core {core.index} would hang: both ranks must be {1 - core.index}", "deadlock")


def _swap(core: Core, name: str, dst: NkiTensor, src: NkiTensor, channel: str = "") -> Any:
    """Issue the instruction, meet the other core, and give the values of its `src`."""
    core.issue(name, "dma", {"dst": dst}, {"src": src})
    if core.loops.rehearsing:
        return None
    core.swaps += 1
    sent = elements(src).copy() if core.values else None
    received, _ = core.machine.meet(core.index, f"{name} of {src}{channel}", sent)
    if core.values and received is None:  # Of a trace that follows what it can know.
        core.values = False
        hide(dst)
    return received
