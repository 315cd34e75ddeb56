"""The forward pass's planner: list the legal plans, price each, take the cheapest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS, PSUM_BANK_COLUMNS, Chip
from nki_kernels.core.op import Arrays, Call, Priced
from nki_kernels.core.split import MAX_ELEMENTS
from nki_kernels.core.views import View, dense_strides, view_of
from nki_kernels.kernels.attention.records import ForwardBlocking, ForwardLaunch
from nki_kernels.kernels.spans import Span, ceil_div, round_up, span
from nki_kernels.ops.attention import forward_cost
from nki_kernels.ops.attention.description import SMALL_OPERANDS
from nki_kernels.ops.attention.exact_cost import pipeline_lag
from nki_kernels.ops.attention.forward_cost import instructions, price_ns, sbuf_bytes
from nki_kernels.ops.attention.problem import AttentionProblem, mask_bytes, statistics
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current

MAX_TILES = 16
"""Tiles of queries in a block. More save few loads, and their own transfers stall the pipeline."""
MAX_GROUP = 64
"""Heads of one group in a block. They may exceed `MAX_TILES`, so that keys are loaded once."""
MAX_STEP = 8192
TILE_INSTRUCTIONS = 10
"""For a tile of scores on both paths, with room for options and for launches that aren't full."""


@dataclass(frozen=True)
class AttentionPlan:
    """How the forward kernel blocks its work. It changes the speed, and only the rounding.

    Pin any fields, and the planner chooses those left as None.
    """

    head_block: int | None = None
    """Query heads that are on chip together: whole groups, or part of one."""
    query_block: int | None = None
    """Queries of each head that stay on chip while the keys stream past. A multiple of 128."""
    key_block: int | None = None
    """Keys and values loaded at a time. A multiple of 128."""
    step: int | None = None
    """On the exact path, columns of scores that go through together. At least `key_block`."""
    piece: int | None = None
    """On the exact path, columns that leave PSUM at once: 512, 1024 or 1536. 512 if dim > 128."""
    exact: bool | None = None
    """True always finds the row maxima, with no run-time loop. False does without where it can."""

    def __post_init__(self) -> None:
        if self.exact is not None:
            object.__setattr__(self, "exact", checks.flag("plan's exact", self.exact))
        for name in _ALLOWED:
            value = getattr(self, name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise TypeError(f"plan has {name}={value!r}: pass an integer or None")
            allowed, remedy = _ALLOWED[name]
            if int(value) not in allowed:
                raise ValueError(f"plan has {name}={value}: pass {remedy}")
            object.__setattr__(self, name, int(value))
        if self.step and self.key_block and self.step < self.key_block:
            raise ValueError(
                f"plan has step={self.step}: raise it to at least key_block={self.key_block}"
            )


_WIDTH = (range(PARTITIONS, MAX_STEP + 1, PARTITIONS), f"a multiple of 128 up to {MAX_STEP}")
_ALLOWED = {
    "head_block": (range(1, 257), "a number from 1 to 256"),
    "query_block": _WIDTH,
    "key_block": _WIDTH,
    "step": _WIDTH,
    "piece": (range(512, 1537, 512), "512, 1024 or 1536"),
}


def record(
    problem: AttentionProblem, plan: AttentionPlan, out_dtype: str, statistics: str | None
) -> ForwardLaunch:
    blocking, chip, lnc = ForwardBlocking(**vars(plan)), current().chip, current().lnc
    return ForwardLaunch(
        **vars(blocking),
        lag=pipeline_lag(problem, chip, blocking),
        squares=forward_cost.squares(problem),
        **forward_cost.spare_engines(problem, chip, lnc, blocking)._asdict(),
        parts=forward_cost.parts(problem, chip, lnc, blocking),
        scoring=problem.scoring,
        band=problem.band,
        transpose_v=problem.transpose_v,
        out_dtype=out_dtype,
        statistics=statistics,
    )


def by_token(x: Array) -> tuple[Array, Span | None]:
    """A view of (batch, tokens, more heads, dim) as that array and its heads there, or else x."""
    (batch, heads, tokens, dim), view = x.shape, view_of(x)
    if view is None or tokens == 1 or view.strides[2] % dim or view.strides[2] <= dim:
        return x, None
    shape = (batch, tokens, view.strides[2] // dim, dim)
    strides = dense_strides(shape)
    pairs = zip(x.shape, view.strides, (strides[0], dim, strides[1], 1), strict=True)
    # The last token's other heads may lie past the end of the memory, and then it starts earlier.
    lead = ceil_div(max(view.offset + math.prod(shape) - view.memory.size, 0), dim)
    is_inside = lead * dim <= view.offset and lead + heads <= shape[2]
    is_small = math.prod(shape) * x.dtype.itemsize <= MAX_ELEMENTS
    if not (is_inside and is_small and all(size == 1 or a == b for size, a, b in pairs)):
        return x, None
    return View(view.memory, view.offset - lead * dim, strides).array(shape), span(
        lead, lead + heads
    )


def launch(call: Call, plan: AttentionPlan) -> Arrays:
    spelled = record(call.problem, plan, call.dtypes["out"], statistics(call))
    operands, heads = zip(*map(by_token, (call.q, call.k, call.v)), strict=True)
    spelled = replace(spelled, heads_by_token=heads, out_by_token=call.out_layout == "NHD")
    kernel = load("nki_kernels.kernels.attention.forward:attention_kernel")
    small = (call.arguments[name] for name in SMALL_OPERANDS)
    results = kernel(*operands, call.bias, mask_bytes(call.mask), *small, spelled)
    return {"out": results[0], "lse": results[1]} if spelled.statistics else {"out": results}


def is_too_large_to_guard(problem: AttentionProblem, pins: AttentionPlan) -> bool:
    """Whether a call might run out of launches, since both paths unroll in a guarded kernel."""
    settings = current()
    tiles = problem.batch * problem.heads * problem.visible_pairs / PARTITIONS**2
    room = settings.max_launches * settings.max_instructions * settings.lnc
    return pins.exact is None and TILE_INSTRUCTIONS * tiles > room


def plans(problem: AttentionProblem, chip: Chip, lnc: int, pins: AttentionPlan) -> Iterator[Priced]:
    """The legal plans that agree with `pins`, cheapest first."""
    if pins.piece and pins.piece > _widest_piece(chip):
        raise ValueError(
            f"plan has piece={pins.piece}, but {chip.name} needs PSUM for transposes too: "
            f"lower it to {_widest_piece(chip)}"
        )
    sizes = {
        blocks: sbuf_bytes(problem, chip, blocks) for blocks in _candidates(problem, chip, pins)
    }
    priced = [
        (price_ns(problem, chip, lnc, blocks), size, blocks)
        for blocks, size in sizes.items()
        if size <= chip.sbuf_bytes
    ]
    if not priced:
        raise ValueError(
            f"plan {pins} needs {min(sizes.values()):,} bytes of SBUF a partition, and "
            f"{chip.name} has {chip.sbuf_bytes:,}: pin smaller blocks, or leave them as None"
        )
    for ns, _, blocks in sorted(priced):
        yield Priced(AttentionPlan(**vars(blocks)), ns, instructions(problem, chip, lnc, blocks))


def _candidates(
    problem: AttentionProblem, chip: Chip, pins: AttentionPlan
) -> Iterator[ForwardBlocking]:
    """Pinned blocks are cut down to the problem, so that one plan serves all its launches."""
    group = problem.group
    paths = [False, True] if pins.exact is None else [pins.exact]
    paths = paths if forward_cost.can_guard(problem, chip) else [True]
    head_blocks = [pins.head_block] if pins.head_block else _head_blocks(problem)
    head_blocks = [min(h if h < group else h - h % group, problem.heads) for h in head_blocks]
    query_blocks = _widths(pins.query_block, (128, 256, 512, 1024, 2048), problem.queries)
    key_blocks = _widths(pins.key_block, (128, 512, 1024, 2048, 3072, 4096), problem.keys)
    # Wider steps have a shallower pipeline, which pays only if no row is rescaled.
    if not pins.key_block and problem.keys <= MAX_STEP:
        key_blocks |= _widths(None, (MAX_STEP,), problem.keys)
    for heads, queries, keys in itertools.product(head_blocks, query_blocks, key_blocks):
        tiles = heads * queries // PARTITIONS
        if tiles > MAX_TILES and (
            queries > min(query_blocks) or heads > max(group, min(head_blocks))
        ):
            continue
        # Several groups in a block only save DMA instructions, which long keys don't need.
        if heads > group and keys < problem.keys and not pins.head_block:
            continue
        steps = [pins.step] if pins.step else {max(keys, step) for step in (1024, 2048, 4096)}
        for step, exact in itertools.product(steps, paths):
            if step >= keys:
                piece = pins.piece or (_widest_piece(chip) if keys > 1024 else 1024)
                # A wide head's scores are sums of two matmuls, and a tile of PSUM takes one sum.
                piece = PSUM_BANK_COLUMNS if problem.dim > PARTITIONS else piece
                if problem.drops or problem.v_dim > PSUM_BANK_COLUMNS:  # They take banks too.
                    piece = min(piece, _widest_piece(chip) - PSUM_BANK_COLUMNS)
                yield ForwardBlocking(heads, queries, keys, step, piece, exact)


def _head_blocks(problem: AttentionProblem) -> list[int]:
    """Whole groups, so that keys are loaded once for a group, unless one is too large to hold."""
    if problem.group > MAX_TILES:
        return [MAX_TILES, min(problem.group, MAX_GROUP)]
    counts = (problem.group * groups for groups in (1, 2, 3, 4, 6, 8, 12, 16))
    return [count for count in counts if count <= min(problem.heads, MAX_TILES)]


def _widths(pin: int | None, choices: tuple[int, ...], length: int) -> set[int]:
    padded = round_up(length, PARTITIONS)
    return {min(width, padded) for width in ((pin,) if pin else choices)}


def _widest_piece(chip: Chip) -> int:
    """Two pieces and two sums of values fill PSUM. On trn1 transposes take two banks of it."""
    return 1536 if chip.generation >= 3 else 1024
