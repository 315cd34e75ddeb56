"""Who has written and read each byte of HBM: unwritten reads, and races between two cores."""

import numpy as np

from .core import Core
from .faults import breach
from .memory import Storage
from .numerics import ITEMSIZE
from .tensor import NkiTensor
from .values import elements, strided

_SETTLED = 1
"""Written before the last barrier, or by the host."""
_WRITTEN = (2, 4)
_READ = (8, 16)
"""By each core, since the last barrier."""
_ANY_WRITE = _SETTLED | sum(_WRITTEN)


def _marks(tensor: NkiTensor) -> np.ndarray:
    return strided(tensor, tensor.storage.marks, np.dtype(f"<u{ITEMSIZE[tensor.dtype]}"))


def _in_every_byte(flag: int, marks: np.ndarray) -> int:
    return int.from_bytes(bytes([flag]) * marks.itemsize)


def load(core: Core, source: NkiTensor) -> np.ndarray:
    """The values of a direct view of HBM, as the given core reads them."""
    if source.storage.marks is not None:
        marks = _marks(source)
        if (marks & _WRITTEN[1 - core.index]).any():
            breach(
                "race",
                f"src ({source}) reads what core {1 - core.index} wrote, with no core_barrier",
            )
        if not (marks & _ANY_WRITE).all():
            breach("unwritten-read", f"src ({source}) reads unwritten memory")
        marks |= _in_every_byte(_READ[core.index], marks)
    return elements(source)


def store(core: Core, target: NkiTensor, values: np.ndarray) -> None:
    """Write `values`, in the target's dtype and shape, to a direct view of HBM."""
    storage = target.storage
    if storage.marks is None and storage.data is not None:
        # An argument: the caller's array is left as it is.
        storage.data = storage.data.copy()
        storage.marks = np.full(storage.data.size, _SETTLED, np.uint8)
    marks, cells = _marks(target), elements(target)
    if (marks & (_WRITTEN[1 - core.index] | _READ[1 - core.index])).any():
        changed = cells.view(marks.dtype) != values.view(marks.dtype)
        race = f"cores 0 and 1 race on dst ({target}), with no core_barrier between them"
        if (changed & (marks & (_WRITTEN[1 - core.index] | _READ[1 - core.index]) != 0)).any():
            breach("race", race)
        else:
            breach("duplicate-write", f"{race}; both write the same values")
    marks |= _in_every_byte(_WRITTEN[core.index], marks)
    cells[...] = values


def settle(storage: Storage, all_written: bool = False) -> None:
    """Both cores have reached a barrier on this tensor, or the host has filled it."""
    if storage.marks is not None:
        storage.marks[...] = all_written or (storage.marks & _ANY_WRITE) != 0


def never_written(tensor: NkiTensor) -> int:
    """How many of a tensor's elements no core has written."""
    if tensor.storage.marks is None:
        return 0
    return tensor.size - int(np.count_nonzero(_marks(tensor) & _ANY_WRITE))
