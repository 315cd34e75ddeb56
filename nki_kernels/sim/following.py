"""A trace of shapes that follows the values it can know, for loop counts and skipped transfers.

Those are the integer arrays that it was given, and the kernel's own constants. An instruction
computes if all that it reads is known, and otherwise hides what it writes.
"""

import math
from typing import Any

import numpy as np

from .faults import Site
from .indices import Register
from .iterations import Iteration
from .memory import FRESH, Region, Storage
from .names import ON_CHIP, oob_mode, reduce_cmd
from .numerics import ITEMSIZE
from .tensor import NkiTensor
from .trace import Instruction
from .uses import running_instruction
from .values import offsets_of, resolved, strided

MAX_BYTES = 2**24
"""Of a tensor that the kernel allocates. Larger ones hold data, and no counts."""
_FROM_NOTHING = ("memset", "iota", "register_store")
_KEEP_SOME = ("tensor_copy_predicated", "nc_stream_shuffle", "nc_matmul")
"""The instructions that may leave, or add to, what was in their target."""


class ValuesNeeded(BaseException):
    """Stops a trace of shapes alone, to start it again and follow values."""


class Follower:
    """What one core can know."""

    def __init__(self, running: list[Iteration], assumptions: dict[Site, str]) -> None:
        self._running = running
        self._assumptions = assumptions
        self._hidden_accumulators: set[str] = set()

    def follows(self, issued: Instruction, writes: list[NkiTensor], reads: list[NkiTensor]) -> bool:
        """Whether the instruction that has just been issued can compute."""
        if issued.name == "core_barrier":
            return False
        arguments = running_instruction()[1]
        skips = arguments.get("oob_mode") is oob_mode.skip
        operands = zip(reads + writes, issued.reads[: len(reads)] + issued.writes, strict=True)
        placed = [self._placed(*each, skips, issued.site) for each in operands]
        keeps = skips or (issued.name in _KEEP_SOME and arguments.get("accumulate") is not False)
        known = (
            all(placed)
            and (bool(reads) or issued.name in _FROM_NOTHING)
            and all(each.value is not None for each in arguments.values() if _is_register(each))
            and all(map(_is_known, reads + writes if keeps else reads))
            and all(_fits(tensor.storage) for tensor in reads + writes)
        )
        known = self._accumulates(issued.engine, arguments, known)
        for tensor in reads + writes if known else ():
            _give_bytes(tensor.storage)
        for tensor, is_placed in zip(writes, placed[len(reads) :], strict=True):
            _mark(tensor, is_placed, hidden=not known)
        return known

    def _accumulates(self, engine: str, arguments: dict[str, Any], known: bool) -> bool:
        """Whether it is still known, if it uses its engine's accumulator."""
        command = arguments.get("reduce_cmd", reduce_cmd.idle)
        if command is reduce_cmd.idle and arguments.get("reduce_res") is None:
            return known
        if "reduce_cmd" in arguments and command in (reduce_cmd.reduce, reduce_cmd.idle):
            known = known and engine not in self._hidden_accumulators
        (self._hidden_accumulators.discard if known else self._hidden_accumulators.add)(engine)
        return known

    def _placed(self, tensor: NkiTensor, region: Region, skips: bool, site: Site) -> bool:
        """Whether it is known where an operand lies. Notes what its run-time offsets tell."""
        if not tensor.indirection:
            return True
        index = tensor.indirection.offsets
        if index.value is None if _is_register(index) else not _is_known(index):
            if skips:
                self._assumptions[site] = "no row is skipped, since its offsets are not known"
            return False
        if not _is_register(index):
            _give_bytes(index.storage)
        offsets, inside = offsets_of(tensor)
        assumed = [iteration for iteration in self._running if iteration.loop.assumed]
        for iteration in assumed:
            iteration.offsets += offsets[inside].tolist()
            iteration.skipped |= skips and not inside.any() and offsets.min() >= 0
        if skips and tensor.buffer not in ON_CHIP:
            region.elements = math.ceil(region.elements * inside.mean())
        elif not skips and not inside.all():
            if not assumed:
                resolved(tensor, skip=False)
            assumed[-1].overran = True
            return False
        return True


def hide(tensor: NkiTensor) -> None:
    """For what an instruction finds only later that it can't compute."""
    _mark(tensor, not tensor.indirection, hidden=True)


def _is_register(value: Any) -> bool:
    return isinstance(value, Register)


def _fits(storage: Storage) -> bool:
    allocation = storage.allocation
    return storage.data is not None or allocation.partitions * allocation.nbytes <= MAX_BYTES


def _give_bytes(storage: Storage) -> None:
    if storage.data is None:
        allocation = storage.allocation
        storage.data = np.full(allocation.partitions * allocation.nbytes, FRESH, np.uint8)
        storage.pitch = allocation.nbytes


def _flags(tensor: NkiTensor, hidden: np.ndarray) -> list[np.ndarray]:
    dtype = np.dtype(f"u{ITEMSIZE[tensor.dtype]}")
    return [strided(view, hidden, dtype) for _, view in resolved(tensor, skip=True)]


def _is_known(tensor: NkiTensor) -> bool:
    hidden = tensor.storage.hidden
    if isinstance(hidden, bool):
        return not hidden
    return not any(flags.any() for flags in _flags(tensor, hidden))


def _mark(tensor: NkiTensor, is_placed: bool, hidden: bool) -> None:
    storage = tensor.storage
    if storage.data is None or not is_placed:
        storage.hidden = True
    elif storage.hidden is not hidden:
        if isinstance(storage.hidden, bool):
            storage.hidden = np.full(storage.data.size, storage.hidden, np.uint8)
        for flags in _flags(tensor, storage.hidden):
            flags[...] = np.iinfo(flags.dtype).max if hidden else 0
