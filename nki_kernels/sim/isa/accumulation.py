"""How matmuls may add up in PSUM."""

from dataclasses import dataclass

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
    """The accumulation groups of one PSUM tile. Each field but the count has a bit per bank."""

    matmuls: int = 0
    started: int = 0
    started_twice: int = 0
    added_to: int = 0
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
        writers = {s.written_by if s and s.writer is tile else "" for s in region.sources()}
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
    _check_group(core.psum_groups[tile], dst, _banks(region), adds, restarts=summed and not adds)
    return adds


def _check_group(groups: Groups, dst: NkiTensor, banks: int, adds: bool, restarts: bool) -> None:
    groups.matmuls += 1
    if groups.matmuls == MAX_MATMULS_PER_TILE + 1:
        breach(
            "long-accumulation",
            f"more than {MAX_MATMULS_PER_TILE} matmuls into one tile, dst ({dst}), run slowly",
        )
    if adds:
        groups.added_to |= banks
        if groups.read & banks:
            breach("open-group-read", f"dst ({dst}) was read while its accumulation group was open")
    else:
        groups.started_twice |= groups.started & banks
        groups.started |= banks
        groups.read &= ~banks
    if restarts or groups.started_twice & groups.added_to & banks:
        breach(
            "accumulation-groups",
            f"dst ({dst}) shares its tile with another accumulation group: allocate a fresh one",
        )
