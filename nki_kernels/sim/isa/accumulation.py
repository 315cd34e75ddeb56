"""How matmuls may add up in PSUM."""

from dataclasses import dataclass

import numpy as np

from ...chips import PSUM_BANK_BYTES
from ..core import Core
from ..faults import breach
from ..memory import Region
from ..tensor import NkiTensor

MAX_MATMULS_PER_TILE = 8000
_MATMULS = ("nc_matmul", "nc_transpose")


def _banks(region: Region) -> int:
    return (2 << (region.high - 1) // PSUM_BANK_BYTES) - (1 << region.low // PSUM_BANK_BYTES)


@dataclass(slots=True)
class Groups:
    """The accumulation groups of one PSUM tile. `started` and `read` have a bit for each bank."""

    matmuls: int = 0
    count: int = 0
    added_to: bool = False
    started: int = 0
    read: int = 0

    def note_read(self, region: Region) -> None:
        self.read |= _banks(region)


def accumulates(core: Core, dst: NkiTensor, region: Region, accumulate: bool | None) -> bool:
    """Whether a matmul adds to `dst` or overwrites it, and whether it may."""
    tile = dst.storage.allocation
    writers = {region.written_by}
    if tile.first_write < 0:
        writers = {""}
    elif region.valid_for is not tile or region.overlaps or not region.written_by:
        writers = {s.written_by if s and s.writer is tile else "" for s, _ in region.sources()}
    summed = not writers.isdisjoint(_MATMULS)
    adds = summed if accumulate is None else bool(accumulate)
    if accumulate and "" in writers:
        breach(
            "accumulate-unstarted", f"it accumulates onto dst ({dst}), which no matmul has started"
        )
    preloaded = writers.difference(_MATMULS, [""])
    if preloaded and (accumulate is None or (accumulate and core.chip.generation < 4)):
        problem = f"dst ({dst}) holds values from {min(preloaded)}, which a matmul can't add to"
        copied = accumulate and preloaded != {"memset"}
        breach("accumulate-onto-copy" if copied else "accumulate-onto-memset", problem)
    if tile not in core.psum_groups:
        core.psum_groups[tile] = Groups()
    groups, banks, restarts = core.psum_groups[tile], _banks(region), summed and not adds
    if accumulate is not None and not adds and not restarts and groups.started & banks:
        problem = f"accumulate=False may clear the rest of the bank that dst ({dst}) shares"
        breach("shared-bank", f"{problem} with another matmul: leave accumulate out")
    _check_group(groups, dst, banks, adds, restarts)
    if adds and "" in writers and dst.storage.data is not None:
        _clear_unwritten(dst, region)
    return adds


def _clear_unwritten(dst: NkiTensor, region: Region) -> None:
    """Where nothing was written through its tile, a matmul that adds elsewhere overwrites."""
    storage = dst.storage
    first_row, first_byte = storage.allocation.address or (0, 0)
    assert storage.data is not None
    for source, pieces in region.sources():
        if source is None or source.writer is not storage.allocation:
            for rows, columns in pieces:
                starts = (_set_bits(rows) - first_row) * storage.pitch + region.low - first_byte
                storage.data[np.add.outer(starts, _set_bits(columns))] = 0


def _set_bits(bits: int) -> np.ndarray:
    packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


def _check_group(groups: Groups, dst: NkiTensor, banks: int, adds: bool, restarts: bool) -> None:
    groups.matmuls += 1
    if groups.matmuls == MAX_MATMULS_PER_TILE + 1:
        breach(
            "long-accumulation",
            f"more than {MAX_MATMULS_PER_TILE} matmuls into one tile, dst ({dst}), run slowly",
        )
    if adds:
        groups.added_to = True
        if groups.read & banks:
            breach("open-group-read", f"dst ({dst}) was read while its accumulation group was open")
    else:
        groups.count += 1
        groups.started |= banks
        groups.read &= ~banks
    if restarts or (groups.count > 1 and groups.added_to):
        problem = f"dst ({dst}) shares its tile with another accumulation group"
        breach("accumulation-groups", f"{problem}: allocate a tile for each")
