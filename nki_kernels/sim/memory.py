"""Allocations, and the regions of them that instructions touch.

A region on chip is a set of partitions times a set of bytes, each kept as the bits of an integer,
so overlap is exact for any strides. Equal regions are one object, which knows all that overlap it.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..chips import PSUM_BANK_BYTES
from .faults import Site
from .names import MemoryRegion

FRESH = 0xFF
"""Every byte of unwritten memory: NaN in each float format."""
_PAGE_BITS = 12


class Space:
    """A range of addresses: one automatic tile, or a memory that holds explicit addresses."""

    __slots__ = ("pages", "regions")

    def __init__(self) -> None:
        self.regions: dict[tuple, Region] = {}
        self.pages: dict[int, list[Region]] = {}

    def add(self, key: tuple, region: "Region") -> None:
        self.regions[key] = region
        low, high, rows = region.low, region.high, region.partition_bits
        first = low >> _PAGE_BITS
        for page in range(first, ((high - 1) >> _PAGE_BITS) + 1):
            residents = self.pages.setdefault(page, [])
            for other in residents:
                if other.low < high and low < other.high and other.partition_bits & rows:
                    is_new = page == first or other.low >> _PAGE_BITS == page
                    if is_new and region.shared_bits(other):
                        region.overlaps.append(other)
                        other.overlaps.append(region)
            residents.append(region)


@dataclass(eq=False, slots=True)
class Allocation:
    """One `nl.ndarray` or kernel argument, without its values."""

    name: str
    buffer: MemoryRegion
    site: Site
    partitions: int
    nbytes: int
    """Per partition on chip; in all in HBM."""
    address: tuple[int, int] | None = None
    space: Space = field(default_factory=Space)
    first: int = -1
    """The first and last instruction that use it."""
    last: int = -1
    first_write: int = -1

    @property
    def banks(self) -> int:
        return -(-self.nbytes // PSUM_BANK_BYTES)


@dataclass(eq=False, slots=True)
class Storage:
    """An allocation's bytes. Only tensors hold it, so the values of a dead tile are freed."""

    allocation: Allocation
    data: np.ndarray | None
    """Flat bytes, or None when only shapes are traced."""
    pitch: int = 0
    """Bytes from one partition to the next in `data`."""
    marks: np.ndarray | None = None
    """For HBM that the kernel writes: which core has written and read each byte."""
    hidden: np.ndarray | bool = False
    """In a trace that follows values: whether its bytes, or which of them, are unknown."""
    reads: list[Any] = field(default_factory=list)
    """For shared HBM: each read since the last barrier."""
    filled: bool = False
    """Whether the host has written all of it, whatever `marks` say."""
    in_place: bool = False
    """Whether the kernel may change the caller's array."""


@dataclass(eq=False, slots=True)
class Region:
    """What one operand touches. In HBM only its first and last byte are kept."""

    buffer: MemoryRegion
    dtype: str
    low: int
    high: int
    partitions: int
    elements: int
    """Per partition on chip; in all in HBM."""
    run_bytes: int
    """The length of its contiguous runs."""
    home: Allocation | None
    """None for a tile with an explicit address, whose bytes other tiles share."""
    first_partition: int = 0
    partition_bits: int = 0
    byte_bits: int = 0
    """Counted from `low`."""
    indirect: str = ""
    """The kind of its run-time offset, if it has one: "scalar" or "vector"."""
    overlaps: list["Region"] = field(default_factory=list)
    written_at: int = -1
    written_by: str = ""
    writer: Allocation | None = None
    valid_for: Allocation | None = None
    """The tile whose own writes are known to fill it."""

    def shared_bits(self, other: "Region") -> int:
        """The bytes that `other` touches too, counted from this region's start."""
        shift = other.low - self.low
        return self.byte_bits & (
            other.byte_bits << shift if shift >= 0 else other.byte_bits >> -shift
        )

    def covers(self, other: "Region") -> bool:
        return not other.partition_bits & ~self.partition_bits and (
            other.shared_bits(self) == other.byte_bits
        )

    def sources(self) -> Iterator[tuple["Region | None", list[tuple[int, int]]]]:
        """The writes that a read of this region sees, newest first; None for unwritten bytes.

        Each comes with the pieces that it gives, as bits of partitions and of bytes.
        """
        rest = [(self.partition_bits, self.byte_bits)]
        written = [other for other in (self, *self.overlaps) if other.written_at >= 0]
        for other in sorted(written, key=lambda region: -region.written_at):
            rows, columns = other.partition_bits, self.shared_bits(other)
            given = [(r & rows, c & columns) for r, c in rest if r & rows and c & columns]
            if not given:
                continue
            yield other, given
            pieces = [(r & ~rows, c) for r, c in rest] + [(r & rows, c & ~columns) for r, c in rest]
            rest = [(r, c) for r, c in pieces if r and c]
            if not rest:
                return
        yield None, rest


@functools.lru_cache(maxsize=4096)
def pattern_bits(sizes: tuple[int, ...], strides: tuple[int, ...], width: int) -> int:
    """A bit for each unit that a strided pattern of `width`-unit elements touches."""
    bits = (1 << width) - 1
    for size, stride in zip(sizes, strides, strict=True):
        step, done = abs(stride) * width, 1
        while done < size:
            more = min(done, size - done)
            bits |= bits << more * step
            done += more
    return bits


@functools.lru_cache(maxsize=4096)
def pattern_extent(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int, int]:
    """In elements: the lowest offset, the end, the count, and the length of a contiguous run."""
    low, high, count, run = 0, 1, 1, 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        low += min(0, (size - 1) * stride)
        high += max(0, (size - 1) * stride)
        if run == count and (stride == run or size == 1):
            run *= size
        count *= size
    return low, high, count, run
