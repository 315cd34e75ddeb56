"""Cutting an axis into pieces, of which the last may be short. All of it is compile-time."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

# The partitions of SBUF, and the rows and columns of the tensor engine.
TILE = 128
# The float32 columns of a PSUM bank: the widest result of one matmul instruction.
BANK = 512


@dataclass
class Span(nl.NKIObject):
    """The `size` indices from `start` up to `stop`."""

    start: int
    stop: int
    size: int


def span(start: int, stop: int) -> Span:
    return Span(start=start, stop=stop, size=stop - start)


def ceil_div(count: int, step: int) -> int:
    return (count + step - 1) // step


def spans(start: int, stop: int, step: int) -> list[Span]:
    """The range from `start` to `stop` in pieces of `step`."""
    pieces = []
    for first in range(start, stop, step):
        pieces.append(span(first, min(first + step, stop)))
    return pieces


def share(count: int, parts: int, index: int) -> Span:
    """Part `index` of `count` things cut into `parts`. Earlier parts get the odd ones."""
    size, odd = count // parts, count % parts
    return span(index * size + min(index, odd), (index + 1) * size + min(index + 1, odd))


def core_share(count: int) -> Span:
    """This core's part of `count` things. It is empty on the second core if there is only one."""
    return share(count, nl.num_programs(0), nl.program_id(0))
