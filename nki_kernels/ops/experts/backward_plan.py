"""The plan of `moe_backward`: two products of gathered rows, and the outer ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.experts.records import (
    BackwardSchedule,
)
from nki_kernels.kernels.grouped.schedule import Pass
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.experts.plan import (
    MoeProblem,
    Product,
    block_choices,
    block_ns_of,
    bounded,
    of_both,
    product_of,
    room,
    sorted_price,
    term_strips,
    to_hidden,
)
from nki_kernels.ops.grouped import plan as grouped
from nki_kernels.ops.matmul.layout import stream_bytes

GATING_BLOCKS = 12
"""The float32 blocks that the gradient of a gating has in SBUF at once."""


class _Gathered(NamedTuple):
    """A product of the backward pass, with its loops."""

    product: Product
    loops: list[Pass]
    fits: bool


def _gathered(
    problem: MoeProblem,
    chip: Chip,
    lnc: int,
    product_for: Callable[[int], Product],
    format: Format | None,
    blocks: int,
) -> _Gathered:
    """Its sink holds so many float32 `blocks` of a panel."""
    for tallest, chunk_bytes in block_choices(problem):
        product = product_for(chunk_bytes).in_format(format, tallest)
        needed = product.nbytes(tallest) + stream_bytes(product.rows(chip, tallest))
        needed += costs.block_bytes(blocks * tallest + 4 * TILE, product.stream.width, "float32")
        if fits := needed <= room(problem, chip, lnc):
            break
    matrices = product.k * product.n // (problem.experts.hidden * problem.experts.inner)
    block_ns = partial(block_ns_of, problem, chip, lnc, matrices)
    return _Gathered(
        product, grouped.passes_in_turns(problem.grouped(1, 1), lnc, tallest, block_ns), fits
    )


@lru_cache(maxsize=1024)
def backward_plan(
    problem: MoeProblem, dtypes: tuple[tuple[str, str], ...], chip: Chip, lnc: int, limit: int
) -> Priced:
    """`dtypes` has those of the gradients to make. Each of the kernel's loops gets a like share."""
    experts, wanted = problem.experts, dict(dtypes)
    hidden, inner, k_last = experts.hidden, experts.inner, experts.transposed
    way = -1 if experts.transposed else 1
    matrices = {"dw_gate_up": (2 * inner, hidden)[::way], "dw_down": (hidden, inner)[::way]}
    matrices |= {"dgate_up_bias": (1, 2 * inner), "ddown_bias": (1, hidden)}
    shapes = {name: (problem.count, *shape) for name, shape in matrices.items()}
    shapes |= {"dx": (problem.tokens, hidden), "dexpert_weights": (problem.pairs, 1)}
    share = limit // len(wanted)

    to_inner = partial(
        product_of, k=hidden, n=inner, width=grouped.even(inner, BANK), k_last=k_last
    )
    middle = _gathered(
        problem, chip, lnc, partial(to_inner, problem, chip), problem.down_format, GATING_BLOCKS
    )
    last = partial(to_hidden, problem, chip, k=2 * inner, k_last=k_last)
    tokens = _gathered(problem, chip, lnc, last, problem.gate_up_format, 0)
    first = _gathered_passes(problem, chip, lnc, middle, 30 + 2 * ceil_div(hidden, TILE), share)
    second = _gathered_passes(problem, chip, lnc, tokens, 2, share)
    outers = {
        name: grouped.outer_plan(problem.grouped(k, n, wanted[name]), chip, lnc, share)
        for name, (k, n) in matrices.items()
        if name in wanted
    }
    schedule = BackwardSchedule(
        experts,
        results=tuple((name, shapes[name], dtype) for name, dtype in dtypes),
        middle_passes=first.plan,
        down=middle.product.stream,
        down_bias=grouped.weight_stream(chip, problem.dtype, True, middle.product.stream.depth, 1),
        token_passes=second.plan,
        gate_up=tokens.product.stream,
        terms=term_strips(tokens.product.stream.width, wanted.get("dx", problem.dtype)),
        outers=tuple((name, priced.plan) for name, priced in outers.items()),
    )
    parts = [first, *outers.values(), *[second] * ("dx" in wanted)]
    total = Priced(schedule, sum(x.ns for x in parts), sum(x.instructions for x in parts))
    return bounded(total, problem, middle.fits and tokens.fits, limit)


def _gathered_passes(
    problem: MoeProblem, chip: Chip, lnc: int, found: _Gathered, finishing: int, limit: int
) -> Priced:
    product, block_ns = found.product, partial(block_ns_of, problem, chip, lnc, 1)

    def priced(loops: Sequence[Pass]) -> Priced:
        planned = [of_both(p, lnc, product.rows(chip, p.height)) for p in loops]
        ns, count = sorted_price(problem, chip, lnc, loops, block_ns)
        for loop, each in zip(loops, planned, strict=True):
            count += loop.unroll * product.instructions(chip, each.height, finishing)
            count += grouped.load_instructions(chip, each.rows, loop.unroll * product.chunks, True)
        return Priced(tuple(planned), ns, count)

    return grouped.within(limit, found.loops, priced)
