"""Plans for `nk.matmul`: list the legal ones, price each in closed form, take the cheapest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nki_kernels import checks
from nki_kernels.chips import Chip
from nki_kernels.core.costs import itemsize
from nki_kernels.core.op import Priced
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.matmul.layout import Layout, Share
from nki_kernels.ops.matmul.price import price_ns
from nki_kernels.ops.matmul.problem import PAIRED_DEPTH, MatmulProblem

MAX_BLOCK = 8192
"""On-chip strides are 16-bit."""
MAX_PREFETCH = 64
MAX_EXACT_DEPTH = 1024
"""The products of int8 that float32 can sum without rounding."""

_SIZES = ("block_items", "block_m", "block_n", "block_k", "prefetch")
_CHOICES = {
    "resident": ("none", "a", "b"),
    "divide": ("none", "batch", "m", "n", "k"),
    "transpose_engine": ("tensor", "vector"),
}


@dataclass(frozen=True, kw_only=True)
class MatmulPlan:
    """How a matmul runs. Set the fields that you want to pin, and the planner chooses the rest.

    A block or a `split_k` that is larger than the problem is cut down to it.
    """

    block_items: int | None = None
    """Matrices of a batch that move together. Above 1, each is a whole block and a whole step."""
    block_m: int | None = None
    """Rows of the block of the result that stays on chip while K streams past."""
    block_n: int | None = None
    """Its columns."""
    block_k: int | None = None
    """The depth of K that is loaded, and summed in PSUM, in one step."""
    resident: str | None = None
    """"a" or "b" keeps all K of that operand's panel on chip until its last use; or "none"."""
    prefetch: int | None = None
    """The steps that loads run ahead. A streamed operand has one buffer more."""
    split_k: int | None = None
    """The parts of K that are summed apart. Two cores share the parts."""
    divide: str | None = None
    """The axis that two cores divide: "batch", "m", "n" or "k". It is "none" at LNC 1."""
    transpose_engine: str | None = None
    """What transposes where the DMA can't: "tensor" or "vector"."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and name in _CHOICES:
                checks.choice(name, value, _CHOICES[name])
            elif value is not None:
                object.__setattr__(self, name, checks.integer(name, value))
        if (self.prefetch or 0) > MAX_PREFETCH:
            raise ValueError(f"prefetch={self.prefetch} is too large: pass at most {MAX_PREFETCH}")

    def __repr__(self) -> str:
        pinned = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"MatmulPlan({', '.join(pinned)})"


def plans(problem: MatmulProblem, chip: Chip, lnc: int, pins: MatmulPlan) -> Iterator[Priced]:
    """The plans that fit SBUF, with every field set, cheapest first."""
    grids = list(_grids(problem, chip, lnc, pins))
    if not grids:
        raise ValueError(
            f"plan={pins} stacks matrices, which takes a simple batch of small ones that are "
            "neither cut nor split: leave block_items unpinned"
        )
    sbuf_bytes = np.concatenate([layout.sbuf_bytes for _, layout in grids])
    fits = sbuf_bytes <= chip.sbuf_bytes
    if not fits.any():
        raise ValueError(
            f"plan={pins} needs {sbuf_bytes.min():,} bytes of SBUF in each partition, and "
            f"{chip.name} has {chip.sbuf_bytes:,} available: pin smaller blocks or fewer fields"
        )
    if max(min(pins.block_m or 0, problem.m), min(pins.block_n or 0, problem.n)) > MAX_BLOCK:
        raise ValueError(f"plan={pins} is past the chip's strides: pin blocks of up to {MAX_BLOCK}")
    prices = np.concatenate([price_ns(layout) for _, layout in grids])
    starts = np.cumsum([0] + [len(layout.block_m) for _, layout in grids])
    for index in np.flatnonzero(fits)[np.argsort(prices[fits], kind="stable")]:
        grid = int(np.searchsorted(starts, index, side="right")) - 1
        (plan, layout), row = grids[grid], index - starts[grid]
        sizes = {name: getattr(layout, name)[row] for name in _SIZES}
        yield Priced(replace(plan, **sizes), float(prices[index]), int(layout.instructions[row]))


def _grids(
    problem: MatmulProblem, chip: Chip, lnc: int, pins: MatmulPlan
) -> Iterator[tuple[MatmulPlan, Layout]]:
    """For each way to divide the work and keep a panel, the layout of all sizes worth trying."""
    engine = pins.transpose_engine or "tensor"
    prefetches = [pins.prefetch] if pins.prefetch else [1, 2, 4]

    def grid(resident: str, stacked: bool, sizes: list[np.ndarray]) -> tuple[MatmulPlan, Layout]:
        plan = MatmulPlan(
            resident=resident, split_k=split_k, divide=divide, transpose_engine=engine
        )
        return plan, Layout(problem, chip, share, divide, resident, engine, stacked, *sizes)

    for divide, split_k in _divisions(problem, lnc, pins):
        share = Share.of(problem, divide, split_k)
        stacks = _stack_sizes(problem, share, divide, pins)
        if stacks:
            yield grid(
                "none", True, _combinations(stacks, [share.m], [share.n], [share.k], prefetches)
            )
        if _pins_stacks(problem, pins):
            continue
        sizes = _combinations(
            [1],
            _block_sizes("block_m", pins.block_m, share.m, TILE, (1, 2, 4, 6, 8, 12, 16)),
            _block_sizes("block_n", pins.block_n, share.n, TILE, (1, 2, 4, 8, 12, 16, 32)),
            _depths(problem, chip, pins.block_k, share),
            prefetches,
        )
        plan, streamed = grid(pins.resident or "none", False, sizes)
        yield plan, streamed
        for name in () if pins.resident else ("a", "b"):
            # A panel that only one block reads need not stay.
            saves = getattr(grid(name, False, sizes)[1], name).panels < streamed.blocks
            yield grid(name, False, [axis[saves] for axis in sizes])


def _combinations(*options: list[int]) -> list[np.ndarray]:
    """Every combination of the options, as an array for each."""
    return [axis.ravel() for axis in np.meshgrid(*options, indexing="ij")]


def _pins_stacks(problem: MatmulProblem, pins: MatmulPlan) -> bool:
    return min(pins.block_items or 1, problem.items) > 1


def _stack_sizes(problem: MatmulProblem, share: Share, divide: str, pins: MatmulPlan) -> list[int]:
    """The values of `block_items` above 1 that are worth trying, if the pins allow stacks."""
    blocks = ((pins.block_m, share.m), (pins.block_n, share.n), (pins.block_k, share.k))
    allowed = (
        len(problem.batch) == 1
        and not problem.b_format
        and divide in ("none", "batch")
        and share.depths == {share.k}
        and pins.resident in (None, "none")
        and all(pinned is None or pinned >= size for pinned, size in blocks)
        and not (problem.is_integer and share.k > MAX_EXACT_DEPTH)
    )
    counts = [pins.block_items] if pins.block_items else [2, 4, 8, 16, 32, 64, 128]
    counts = sorted({min(count, problem.items) for count in counts} - {1})
    return [count for count in counts if allowed and count * max(share.m, share.n) <= MAX_BLOCK]


def _divisions(problem: MatmulProblem, lnc: int, pins: MatmulPlan) -> list[tuple[str, int]]:
    """The ways to divide the work between the cores, each with its `split_k`."""
    if pins.divide and (pins.divide == "none") != (lnc == 1):
        raise ValueError(f"plan={pins} can't run at LNC {lnc}: leave divide unpinned")
    if lnc == 2 and pins.divide and pins.split_k and (pins.divide == "k") != (pins.split_k > 1):
        raise ValueError(
            f"plan={pins} contradicts itself, as two cores divide K exactly when split_k is "
            "above 1: leave divide unpinned"
        )
    most_parts = ceil_div(problem.k, TILE)
    split_k = min(pins.split_k or 1, most_parts)
    if lnc == 1:
        return [("none", split_k)]
    if most_parts > 1 and (split_k > 1 or pins.divide == "k"):
        return [("k", max(split_k, 2))]
    if pins.divide and pins.divide != "k":
        return [(pins.divide, 1)]
    sizes = {"batch": problem.items, "m": problem.m, "n": problem.n}
    unsplit = [(axis, 1) for axis, size in sizes.items() if size > 1] or [("m", 1)]
    # More than a part for each core gains nothing, as a core loads ahead across chunks anyway.
    return unsplit + ([("k", 2)] if most_parts > 1 and not pins.split_k else [])


def _block_sizes(
    name: str, pinned: int | None, size: int, unit: int, multiples: tuple[int, ...]
) -> list[int]:
    """Multiples of `unit`, each evened out so that the last block is not much smaller."""
    if pinned:
        return [min(pinned, size)]
    evened = set()
    for multiple in multiples:
        blocks = ceil_div(size, multiple * unit)
        step = BANK if name == "block_n" and multiple * unit >= BANK else unit
        evened.add(min(size, ceil_div(size, blocks * step) * step))
    return sorted(evened)


def _depths(problem: MatmulProblem, chip: Chip, pinned: int | None, share: Share) -> list[int]:
    in_pairs = problem.suits_pairs(chip) or itemsize(problem.rate_dtype(chip)) == 1
    unit, multiples = (
        (PAIRED_DEPTH, (1, 2, 4, 6, 8, 16)) if in_pairs else (TILE, (1, 2, 4, 8, 16, 32))
    )
    depths = _block_sizes("block_k", pinned, max(share.depths), unit, multiples)
    if not problem.is_integer:
        return depths
    if pinned and depths[0] > MAX_EXACT_DEPTH:
        raise ValueError(
            f"block_k={pinned} would round sums of int8 products: pin at most {MAX_EXACT_DEPTH}"
        )
    return [depth for depth in depths if depth <= MAX_EXACT_DEPTH]
