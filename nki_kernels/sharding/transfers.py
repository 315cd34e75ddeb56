"""What a layout moves between devices, and the modelled time of moving it.

The operands start on device 0 and the results end there. A slice that several devices need leaves
device 0 once and is passed along. All devices send and receive at once, each at its share of its
chip's links. No constant here has been checked against a measured transfer.
"""

from collections import Counter
from dataclasses import dataclass

from nki_kernels.chips import Chip
from nki_kernels.core.partition import volume
from nki_kernels.sharding.layout import PARTIAL_ITEMSIZE, Layout

HOME = 0
STEP_US = 10.0
"""What any collective costs before its bytes: users report 10 to 13 us for a 16 KB all-reduce."""


@dataclass(frozen=True)
class Transfer:
    """One step in which devices talk: "scatter", "exchange" or "gather"."""

    step: str
    nbytes: int
    """What all devices receive together."""
    busiest_bytes: int
    """The most that one device sends, or receives."""

    def microseconds(self, chip: Chip, lnc: int) -> float:
        return STEP_US + self.busiest_bytes / device_link_gbps(chip, lnc) / 1e3


def device_link_gbps(chip: Chip, lnc: int) -> float:
    """A logical core's share of its chip's links, which can't exceed its own HBM rate."""
    return min(chip.link_gbps * lnc / chip.cores_per_chip, chip.hbm_gbps(lnc))


def all_reduce_us(nbytes: int, devices: int, chip: Chip, lnc: int) -> float:
    """Summing an array over a ring of devices, each of which sends its share twice round it."""
    sent = 2 * nbytes * (devices - 1) // devices
    return Transfer("exchange", sent * devices, sent).microseconds(chip, lnc) if sent else 0.0


def transfers(layout: Layout) -> list[Transfer]:
    """The steps of a call that move any bytes, in order."""
    exchanges = [_exchange(layout, round_) for round_ in range(layout.rounds)]
    return [step for step in (_scatter(layout), *exchanges, _gather(layout)) if step.nbytes]


def _scatter(layout: Layout) -> Transfer:
    needs = {
        (t.device, *part)
        for t in layout.tasks
        if t.device != HOME
        for part in layout.inputs(t).items()
    }
    received: Counter[int] = Counter()
    for device, name, box in needs:
        received[device] += layout.nbytes(name, box)
    sent = sum(layout.nbytes(name, box) for name, box in {need[1:] for need in needs})
    return Transfer("scatter", received.total(), sent)


def _exchange(layout: Layout, round_: int) -> Transfer:
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    for merge in (merge for merge in layout.merges if merge.round == round_):
        nbytes = PARTIAL_ITEMSIZE * sum(map(volume, layout.outputs(merge).values()))
        for holder in (layout.shards[index].device for index in merge.shards):
            if holder != merge.device:
                sent[holder] += nbytes
                received[merge.device] += nbytes
    return Transfer("exchange", received.total(), max((sent | received).values(), default=0))


def _gather(layout: Layout) -> Transfer:
    finishers = [task for task in layout.tasks if task.device != HOME]
    nbytes = sum(layout.nbytes(*part) for t in finishers for part in layout.finished(t).items())
    return Transfer("gather", nbytes, nbytes)
