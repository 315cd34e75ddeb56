"""Planning a gated MLP: the tokens in a block, where the middle goes, and the weights' chunks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, product
from typing import Self

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced
from nki_kernels.kernels.matmul.schedule import ENGINES, Format, Route, Stream
from nki_kernels.kernels.mlp.schedule import Blocking
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, whole_tiles
from nki_kernels.ops.matmul.layout import stream_bytes
from nki_kernels.ops.matmul.weights import ScalingCost, format_of, scaling_cost, streamed
from nki_kernels.ops.mlp.arguments import WEIGHTS

HEIGHTS = (1024, 768, 512, 384, 256, 128, 64, 16, 8)
PREFETCHES = (6, 4, 3, 2)
SCRATCH_BYTES = 20 * 1024
"""For the temporaries of the norm, the gating and the epilogue."""
MATMUL_SHARE = 0.95
"""Of the peak: what a matmul of its own reaches, once the middle is in HBM."""


@dataclass(frozen=True)
class MlpProblem:
    """`m` tokens go from `k` columns through `inner` to `n`."""

    m: int
    k: int
    inner: int
    n: int
    dtype: str
    out_dtype: str
    norm: bool
    save: bool
    formats: tuple[Format | None, ...]
    """Of each weight that is in 8 bits."""

    @classmethod
    def of(cls, call: Call) -> Self:
        dtype = call.x.dtype.name
        return cls(
            **{axis: call.sizes[axis] for axis in ("m", "k", "inner", "n")},
            dtype=dtype,
            out_dtype=call.dtypes.get("out", dtype),
            norm=call.norm_weight is not None,
            save="gate" in call.dtypes,
            formats=tuple(format_of(call.arguments[name]) for name in WEIGHTS),
        )


@dataclass(frozen=True)
class MlpPlan:
    blocking: Blocking
    on_chip: bool
    """Whether the middle stays in SBUF. If not, the last product is a launch of its own."""
    swap_middle: bool
    """Whether the cores swap it, rather than the last product's sums."""
    panel: int
    """The rows of the middle that are summed at a time."""
    chunk: int
    """The elements of a weight that one transfer brings to each partition."""
    prefetch: int


def plans(problem: MlpProblem, chip: Chip, lnc: int, pins: None) -> list[Priced]:
    """The plans that fit, cheapest first."""
    priced = [
        Priced(plan, _time(problem, plan, chip, lnc), _instructions(problem, plan, chip, lnc))
        for plan in _fitting(problem, chip, lnc)
    ]
    return sorted(priced, key=lambda each: each.ns)


def blockings(tokens: int, inner: int, lnc: int) -> list[Blocking]:
    """The tallest blocks first."""
    found = []
    for height, divide_inner in product(HEIGHTS, {False, lnc > 1 and inner > TILE}):
        blocks = Blocking(height, 1, divide_inner).blocks_of(tokens, 0, lnc)
        block_m = blocks[0].size if len(blocks) == 1 or height >= TILE else height
        counts = (2, 1) if len(blocks) > 1 else (1,)
        found += [Blocking(block_m, buffers, divide_inner) for buffers in counts]
    return list(dict.fromkeys(found))


def streams(problem: MlpProblem, plan: MlpPlan, chip: Chip) -> tuple[Stream, Stream, Stream | None]:
    """Those of the three weights."""
    route: Route = "transpose" if chip.generation >= 3 else "tensor"
    dtype, prefetch, (gate, up, down) = problem.dtype, plan.prefetch, problem.formats

    def stream(format: Format | None, width: int, rows: int, columns: int) -> Stream:
        chunk = min(max(TILE, plan.chunk // width * TILE), columns), min(width, rows)
        plain = Stream(route, dtype, dtype, *chunk, prefetch + 1, prefetch)
        return streamed(plain, format, plan.blocking.block_m)

    first = plan.panel, problem.inner, problem.k
    last = stream(down, BANK, problem.n, problem.inner) if plan.on_chip else None
    return stream(gate, *first), stream(up, *first), last


def token_bytes(blocking: Blocking, columns: int, dtype: str, chip: Chip) -> int:
    """The SBUF for blocks of tokens. On trn1 they land in a buffer of their own first."""
    landing = 4096 * costs.itemsize(dtype) * (chip.generation < 3)
    return blocking.buffers * costs.block_bytes(columns, blocking.block_m, dtype) + landing


def token_instructions(tokens: int, columns: int, dtype: str, chip: Chip) -> int:
    """To load and norm a block."""
    tiles = ceil_div(columns, TILE)
    transposes = costs.transpose_cost(chip, dtype, tiles * ceil_div(tokens, TILE)).instructions
    return ceil_div(tokens, BANK) * (5 * tiles + 16) + 2 * transposes * (chip.generation < 3)


def _fitting(problem: MlpProblem, chip: Chip, lnc: int) -> Iterator[MlpPlan]:
    """Each choice has first what is best if the prices are level."""
    chunks = [nbytes // costs.itemsize(problem.dtype) for nbytes in (4096, 2048)]
    shapes = [(2 * TILE, chunk) for chunk in chunks]  # Half of PSUM is left for the next panel.
    if any(problem.formats):  # Codes are read in runs of a panel, and scales take transfers too.
        shapes += [(BANK, chunk) for chunk in (8192, 6144, 4096)]
    walks = blockings(problem.m, problem.inner, lnc)
    middles = (True, False), (True, True), (False, False)
    for (on_chip, swaps), blocking, (panel, chunk) in product(middles, walks, shapes):
        if swaps and not blocking.divide_inner:
            continue
        # A sum takes a bank of PSUM for each tile of its rows and each 512 of its columns.
        if blocking.block_m > BANK and (on_chip or panel == BANK):
            continue
        depths = (MlpPlan(blocking, on_chip, swaps, panel, chunk, ahead) for ahead in PREFETCHES)
        fit = (plan for plan in depths if _sbuf_bytes(problem, plan, chip, lnc) <= chip.sbuf_bytes)
        yield from islice(fit, 1)  # The deepest prefetch that there is room for.


def _sbuf_bytes(problem: MlpProblem, plan: MlpPlan, chip: Chip, lnc: int) -> int:
    blocking, (gate, up, down) = plan.blocking, streams(problem, plan, chip)
    total = SCRATCH_BYTES + token_bytes(blocking, problem.k, problem.dtype, chip)
    total += problem.norm * costs.block_bytes(problem.k, 1, "float32") * 2
    total += sum(stream_bytes(stream) for stream in (gate, up, down) if stream)
    panel = partial(costs.block_bytes, gate.width, blocking.block_m)
    written = 2 * problem.save + (not plan.on_chip)
    total += panel("float32") + 2 * written * panel(problem.dtype)
    if down:
        inner = blocking.inner_of(problem.inner, 0, lnc).size
        strip = partial(costs.block_bytes, blocking.block_m, down.width)
        middle = costs.block_bytes(inner, blocking.block_m, problem.dtype)
        swapped = middle if plan.swap_middle else 2 * blocking.swap_buffers * strip("float32")
        total += middle + swapped + 2 * strip(problem.out_dtype)
    return total


def _time(problem: MlpProblem, plan: MlpPlan, chip: Chip, lnc: int) -> float:
    blocking = plan.blocking
    ns = costs.launch_ns(lnc) + _swapping_ns(problem, plan, chip)
    heights = Counter(rows.size for rows in blocking.blocks_of(problem.m, 0, lnc))
    for tokens, count in heights.items():
        gate, up, *down = (each.ns(lnc) for each in _passes(problem, plan, chip, lnc, tokens))
        ready = _preparation_ns(problem, chip, lnc, tokens) + (blocking.buffers == 1) * (gate + up)
        ns += count * max(gate + up + sum(down), ready)
    if not plan.on_chip:
        flops, nbytes = 2 * problem.m, 1 if problem.formats[2] else costs.itemsize(problem.dtype)
        weights = problem.inner * problem.n
        alone_us = chip.roofline_us(flops * weights, nbytes * weights, problem.dtype, lnc)
        alone_ns = 1e3 * alone_us / MATMUL_SHARE
        if problem.formats[2] and problem.m < TILE:  # Widening and scaling may set the pace.
            last = _passes(problem, replace(plan, on_chip=True), chip, lnc, problem.m)[-1]
            alone_ns = max(alone_ns, costs.launch_ns(lnc) + last.ns(lnc))
        ns += alone_ns
    return float(ns)


@dataclass(frozen=True)
class _Pass:
    """A weight of `width` x `depth` streaming past a block of tokens."""

    chip: Chip
    stream: Stream
    tokens: int
    depth: int
    width: int
    is_stationary: bool

    def ns(self, lnc: int) -> float:
        chip, stream, scaling = self.chip, self.stream, self.scaling
        stationary, moving = self._columns
        each_ns = costs.matmul_ns(chip, stream.dtype, stationary, moving / ceil_div(moving, BANK))
        tensor_ns = self._matmuls * each_ns + self._transposes.tensor_ns + scaling.tensor_ns
        size = costs.itemsize(stream.stored_dtype)
        run_bytes = size * (stream.depth if stream.k_last else stream.width)
        moving_ns = costs.dma_transpose_ns if stream.route == "transpose" else costs.dma_ns
        # The DMA takes as long to widen what it copies as to move the wider elements.
        landed = costs.itemsize(stream.dtype) if stream.route == "copy" else size
        dma_ns = (
            moving_ns(chip, lnc, self.depth * self.width * landed, run_bytes) + scaling.loads_ns
        )
        issue_ns = costs.issue_ns(chip, self._chunks) + scaling.issue_ns
        # The fewer bytes are under way, the more of a transfer's latency shows.
        under_way = stream.prefetch * costs.block_bytes(
            stream.depth, stream.width, stream.stored_dtype
        )
        busiest_ns = max(tensor_ns, dma_ns, issue_ns, scaling.vector_ns, scaling.scalar_ns)
        return float(busiest_ns + dma_ns * 200 / under_way)

    @property
    def instructions(self) -> int:
        """At most, up to the sink."""
        others = self._transposes.instructions + self.scaling.instructions
        return int(self._matmuls + 2 * self._chunks + others)

    @cached_property
    def scaling(self) -> ScalingCost:
        chunks, panels = self._chunks, ceil_div(self.width, self.stream.width)
        counts = self.tokens, chunks, chunks, panels
        return scaling_cost(self.chip, self.stream, *counts, self.is_stationary)

    @property
    def _columns(self) -> tuple[int, int]:
        return (self.width, self.tokens) if self.is_stationary else (self.tokens, self.width)

    @property
    def _matmuls(self) -> int:
        stationary, moving = self._columns
        return ceil_div(self.depth, TILE) * ceil_div(stationary, TILE) * ceil_div(moving, BANK)

    @property
    def _chunks(self) -> int:
        return ceil_div(self.depth, self.stream.depth) * ceil_div(self.width, self.stream.width)

    @property
    def _transposes(self) -> costs.TransposeCost:
        squares = ceil_div(self.depth, TILE) * ceil_div(self.width, TILE)
        return costs.transpose_cost(
            self.chip, self.stream.dtype, squares * (self.stream.route in ENGINES)
        )


def _passes(problem: MlpProblem, plan: MlpPlan, chip: Chip, lnc: int, tokens: int) -> list[_Pass]:
    """Those of a block of tokens, on one core."""
    gate, up, down = streams(problem, plan, chip)
    inner = plan.blocking.inner_of(problem.inner, 0, lnc).size
    first = [_Pass(chip, stream, tokens, problem.k, inner, True) for stream in (gate, up)]
    last = (
        (2 * inner, whole_tiles(problem.n, 2, 0).size) if plan.swap_middle else (inner, problem.n)
    )
    return [*first, _Pass(chip, down, tokens, *last, False)] if down else first


def _swapping_ns(problem: MlpProblem, plan: MlpPlan, chip: Chip) -> float:
    """The middle's swap holds up the weights. Of the sums' swaps, only the last is waited for."""
    if plan.swap_middle:
        return costs.dma_ns(chip, 1, problem.m * problem.inner / 2 * costs.itemsize(problem.dtype))
    return plan.on_chip * plan.blocking.divide_inner * 2 * costs.DMA_LATENCY_NS


def _preparation_ns(problem: MlpProblem, chip: Chip, lnc: int, tokens: int) -> float:
    load_ns = costs.dma_ns(chip, lnc, tokens * problem.k * costs.itemsize(problem.dtype))
    return load_ns + problem.norm * costs.vector_ns(chip, 2 * tokens * problem.k / TILE)


def _instructions(problem: MlpProblem, plan: MlpPlan, chip: Chip, lnc: int) -> int:
    blocking, tokens = plan.blocking, plan.blocking.block_m
    inner = blocking.inner_of(problem.inner, 0, lnc).size
    each = token_instructions(tokens, problem.k, problem.dtype, chip)
    each += sum(one.instructions for one in _passes(problem, plan, chip, lnc, tokens))
    each += 10 * ceil_div(inner, TILE) * ceil_div(tokens, BANK) + 14 * ceil_div(inner, plan.panel)
    each += plan.on_chip * ceil_div(problem.n, BANK) * (5 * ceil_div(tokens, TILE) + 6)
    return len(blocking.blocks_of(problem.m, 0, lnc)) * each + 20
