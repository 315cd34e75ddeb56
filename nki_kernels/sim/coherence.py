"""Who has written and read each byte of HBM: unwritten reads, and races between two cores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .core import Core
from .faults import breach, caller
from .memory import Storage
from .names import SHARED_HBM
from .numerics import ITEMSIZE
from .tensor import NkiTensor
from .values import elements, strided

_SETTLED = 1
"""Written before the last barrier, or by the host."""
_WRITTEN = (2, 4)
_READ = (8, 16)
"""By each core, since the last barrier. Both have written a byte only if they wrote it alike."""
_ANY_WRITE = _SETTLED | sum(_WRITTEN)


class _Read(NamedTuple):
    core: int
    swaps: int
    """How many sendrecvs came before it."""
    layout: tuple
    """The view, but for its storage, which holds this record."""


def load(core: Core, source: NkiTensor) -> np.ndarray:
    """The values of a direct view of HBM, as the given core reads them."""
    storage = source.storage
    if core.machine.lnc == 2 and source.buffer is SHARED_HBM:
        layout = (source.dtype, source.shape, source.strides, source.offset)
        storage.reads.append(_Read(core.index, core.swaps, layout))
    if storage.marks is not None:
        marks = _marks(source)
        if _has(marks, _WRITTEN[1 - core.index]).any():
            _judge_read(core, source)
        if not storage.filled and not _has(marks, _ANY_WRITE).all():
            breach("unwritten-read", f"src ({source}) reads unwritten memory")
        _mark(marks, _READ[core.index])
    return elements(source)


def store(core: Core, target: NkiTensor, values: np.ndarray) -> None:
    """Write `values`, in the target's dtype and shape, to a direct view of HBM."""
    if target.storage.marks is None:
        _start_marking(target.storage)
    marks, other = _marks(target), 1 - core.index
    if _has(marks, _WRITTEN[other] | _READ[other]).any():
        _judge_write(core, target, values)
    _mark(marks, _WRITTEN[core.index])
    elements(target)[...] = values


def check_fills(core: Core, storage: Storage | None = None) -> None:
    """At a barrier on `storage`, or at the end: has the core written again what it zeroed?

    Two cores that both zero a tensor and then write the same results do no harm.
    """
    for target, where, theirs, place in core.fills:
        if storage in (None, target.storage):
            if (elements(target).view(theirs.dtype)[where] == theirs).all():
                breach(
                    "duplicate-write", f"{_race_on(target)}; both end with the same values", place
                )
            else:
                breach("race", f"{_race_on(target)}; core {core.index} zeroes a result", place)
    core.fills = [fill for fill in core.fills if storage not in (None, fill[0].storage)]


def settle(storage: Storage, all_written: bool = False) -> None:
    """Both cores have reached a barrier on this tensor, or the host has filled it."""
    storage.reads.clear()
    if storage.marks is not None:
        storage.marks[...] = all_written or (storage.marks & _ANY_WRITE) != 0


def never_written(tensor: NkiTensor) -> int:
    """How many of a tensor's elements no core has written."""
    if tensor.storage.marks is None or tensor.storage.filled:
        return 0
    return tensor.size - int(np.count_nonzero(_marks(tensor) & _ANY_WRITE))


def _start_marking(argument: Storage) -> None:
    """An argument is written for the first time. Zeros take no memory until they are marked."""
    assert argument.data is not None
    if not argument.in_place:
        argument.data = argument.data.copy()
    argument.marks, argument.filled = np.zeros(argument.data.size, np.uint8), True
    for read in argument.reads:
        _mark(_marks(NkiTensor(argument, *read.layout)), _READ[read.core])


def _judge_read(core: Core, source: NkiTensor) -> None:
    """A read meets a write of the other core. AWS's kernels rely on two kinds ending well."""
    marks, other = _marks(source), 1 - core.index
    only_theirs = _has(marks, _WRITTEN[other]) & ~_has(marks, _WRITTEN[core.index])
    if elements(source).view(marks.dtype)[only_theirs].any():
        rule, what = "race", f"what core {other} wrote"
    elif only_theirs.any():
        rule, what = "unordered-access", f"what core {other} zeroed"
    else:
        rule, what = "unordered-access", "what both cores wrote alike"
    breach(rule, f"src ({source}) reads {what}, with no core_barrier between")


def _judge_write(core: Core, target: NkiTensor, values: np.ndarray) -> None:
    """A write meets an access of the other core. AWS's kernels rely on some kinds ending well."""
    marks, other = _marks(target), 1 - core.index
    old, new = elements(target).view(marks.dtype), values.view(marks.dtype)
    over_write = (old != new) & _has(marks, _WRITTEN[other])
    over_read = (old != new) & _has(marks, _READ[other])
    if (old[over_write].any() and new.any()) or (
        over_read.any() and any(np.shares_memory(marks, r) for r in _late_reads(core, target))
    ):
        breach("race", _race_on(target))
    elif old[over_write].any():
        core.fills.append((target, over_write, old[over_write], caller()))
    elif over_write.any():
        breach("unordered-access", f"{_race_on(target)}; core {other} must have zeroed it first")
    elif over_read.any():
        problem = f"{_race_on(target)}; only a sendrecv follows core {other}'s read"
        breach("unordered-access", problem)
    else:
        breach("duplicate-write", f"{_race_on(target)}; both write the same values")
    marks[over_write] &= ~marks.dtype.type(_in_every_byte(_WRITTEN[other], marks))


def _race_on(target: NkiTensor) -> str:
    return f"cores 0 and 1 race on dst ({target}), with no core_barrier between them"


def _late_reads(core: Core, target: NkiTensor) -> Iterator[np.ndarray]:
    """The marks of what the other core has read in this tensor since their last sendrecv."""
    for read in reversed(target.storage.reads):
        if read.core != core.index:
            if read.swaps < core.swaps:
                return
            yield _marks(NkiTensor(target.storage, *read.layout))


def _marks(tensor: NkiTensor) -> np.ndarray:
    return strided(tensor, tensor.storage.marks, np.dtype(f"<u{ITEMSIZE[tensor.dtype]}"))


def _has(marks: np.ndarray, flags: int) -> np.ndarray:
    return marks & flags != 0


def _mark(marks: np.ndarray, flag: int) -> None:
    marks |= _in_every_byte(flag, marks)


def _in_every_byte(flag: int, marks: np.ndarray) -> int:
    return int.from_bytes(bytes([flag]) * marks.itemsize)
