"""The instructions that join the two cores of a pair."""

from collections.abc import Sequence

from .. import coherence, names
from ..core import Core
from ..faults import refuse
from ..names import SBUF, SHARED_HBM
from ..tensor import NkiTensor
from ..values import elements, write
from .operands import member, require, row_length, since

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
    if src.shape != dst.shape or src.dtype != dst.dtype:
        refuse(f"src ({src}) and dst ({dst}) must have one shape and dtype")
    if not send_to_rank == recv_from_rank == 1 - core.index:
        refuse(f"core {core.index} would hang: both ranks must be {1 - core.index}", "deadlock")
    dma_engine = member(names.dma_engine, dma_engine)
    if dma_engine is names.dma_engine.gpsimd_dma and row_length(src) > MAX_GPSIMD_ELEMENTS:
        refuse(
            f"gpsimd_dma moves up to {MAX_GPSIMD_ELEMENTS} elements a partition, not src ({src})"
        )
    core.issue("sendrecv", "dma", {"dst": dst}, {"src": src})
    sent = elements(src).copy() if core.values else None
    received, _ = core.machine.meet(core.index, f"sendrecv of {src} on pipe {pipe_id}", sent)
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
    purpose = f"core_barrier on the tensor from {file}:{line}"
    other, came_last = core.machine.meet(core.index, purpose, data.storage)
    if other is not data.storage:
        refuse(f"the cores would hang: they wait on different tensors as data ({data})", "deadlock")
    if came_last:
        coherence.settle(data.storage)


def _paired() -> Core:
    core = since(3)
    if core.machine.lnc != 2:
        refuse("it would hang at LNC 1, where there is no other core", "deadlock")
    return core
