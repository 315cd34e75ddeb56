"""The time of a matmul plan in closed form. It needs only to rank plans as a profile would."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nki_kernels.chips import PSUM_BANKS, WARM_UP_NS
from nki_kernels.core import costs
from nki_kernels.core.costs import DMA_LATENCY_NS, Grid, itemsize
from nki_kernels.kernels.matmul.schedule import ENGINES
from nki_kernels.kernels.spans import BANK, TILE
from nki_kernels.ops.matmul.layout import Layout, Traffic

TRAFFIC_WEIGHT = 0.002
"""Loads count this much even when they are hidden: among equals, less traffic wins."""
SHORT_RUNS_WEIGHT = 0.3
"""The same for what short runs cost a core, when the rate of the pair hides that."""
JITTER = 0.002
"""The share of its time that a pipeline of one step's prefetch loses to uneven steps."""


@dataclass(frozen=True)
class _Work:
    """What each resource is busy for, in nanoseconds, over some of the blocks."""

    tensor: Grid = 0
    vector: Grid = 0
    scalar: Grid = 0
    loads: Grid = 0
    stores: Grid = 0
    descriptors: Grid = 0

    def plus(self, other: "_Work", times: Grid = 1) -> "_Work":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Work(*(mine + times * theirs for mine, theirs in pairs))

    @property
    def compute(self) -> Grid:
        return np.maximum(self.tensor, np.maximum(self.vector, self.scalar))

    @property
    def dma(self) -> Grid:
        return np.maximum(self.loads + self.stores, self.descriptors)

    @property
    def starved_compute(self) -> Grid:
        """The same where loads set the pace, and so let the tensor engine cool."""
        return np.maximum(self.compute, np.minimum(2 * self.tensor, self.loads))


def price_ns(layout: Layout) -> Grid:
    """The slowest resource sets the pace of each block. Around that come the pipeline's ends."""
    adding_ns, finishing_ns = _vector_ns(layout)
    shared = _results_work(layout).plus(_Work(_tensor_ns(layout), adding_ns + finishing_ns))
    scaling = layout.scaling
    shared = shared.plus(_Work(*scaling[:3], scaling.loads_ns, descriptors=scaling.issue_ns))
    # A resident panel is loaded only in the first of the blocks that read it.
    panel, other = (layout.b, layout.a) if layout.resident == "b" else (layout.a, layout.b)
    later = _Work().plus(shared.plus(_stream_work(layout, other)), 1 / layout.blocks)
    first = later.plus(_stream_work(layout, panel), 1 / panel.panels)
    firsts, laters = panel.panels, layout.blocks - panel.panels
    first_ns = _block_ns(layout, first)
    body_ns = firsts * first_ns + laters * _block_ns(layout, later)
    body_ns = body_ns + _finishing_stall_ns(layout, shared, finishing_ns)

    # The first block waits for its first loads, or else for its last ones and the step after.
    step = np.minimum(layout.block_k / layout.share.k, 1)
    start_ns = _first_loads_ns(layout) + np.minimum(WARM_UP_NS / 2, shared.tensor)
    lead_ns = np.maximum(start_ns + first.compute, first.loads + step * first.starved_compute)
    loads_ns = firsts * first.loads + laters * later.loads
    drained_ns = loads_ns + shared.stores - later.stores + step * later.starved_compute
    return (
        costs.launch_ns(layout.lnc)
        + 2 * DMA_LATENCY_NS
        + np.maximum(body_ns + np.maximum(lead_ns - first_ns, 0), drained_ns)
        + finishing_ns / layout.tiles
        + shared.stores / layout.strips
        + _exchange_ns(layout, finishing_ns, shared.stores)
        + TRAFFIC_WEIGHT * loads_ns
        + JITTER * body_ns / layout.prefetch**2
    )


def _block_ns(layout: Layout, block: _Work) -> Grid:
    """At the pace of the engines, of the DMA, or of a buffer's round trip through both."""
    held_ns = block.starved_compute * (2 if layout.a.landing or layout.b.landing else 1)
    trips_ns = block.dma + layout.chunks * DMA_LATENCY_NS + held_ns
    in_flight = layout.prefetch + 1
    waiting_ns = np.where(layout.blocks * layout.chunks > in_flight, trips_ns / in_flight, 0)
    return np.maximum(np.maximum(block.compute, block.dma), waiting_ns)


def _stream_work(layout: Layout, stream: Traffic) -> _Work:
    """Loading an operand, and finishing the chunks that only land."""
    chip, elements = layout.chip, stream.columns * layout.share.k
    loading = _Work(
        loads=_chunks_ns(layout, stream, elements, stream.columns / stream.panels),
        descriptors=costs.issue_ns(chip, layout.loads(stream)),
    )
    copies = stream.panels * layout.chunks
    if stream.route == "convert":
        return replace(loading, scalar=costs.scalar_ns(chip, elements / TILE, copies))
    if stream.route == "unpair":
        return replace(loading, vector=costs.vector_ns(chip, elements / TILE / 2, copies))
    # Two engines copy transposed tiles out of PSUM, but on trn1 only one at a time.
    copiers = 2 if chip.generation > 2 and stream.route == "tensor" else 1
    cost = layout.transposes(stream)
    return replace(loading, tensor=cost.tensor_ns, vector=cost.copy_ns / copiers)


def _results_work(layout: Layout) -> _Work:
    """Storing the result, and loading the epilogue's terms."""
    problem, share, rows = layout.problem, layout.share, layout.block_m
    width = share.n / layout.acrosses / (2 if layout.divide == "k" else 1)
    elements = share.items * share.m * layout.acrosses * width
    in_rows = layout.term_loads * np.minimum(rows, TILE) * width
    counts = {"element": elements, "column": in_rows, "row": 0}

    def moving_ns(count: Grid, dtype: str) -> Grid:
        size = itemsize(dtype)
        return costs.dma_ns(layout.chip, layout.lnc, count * size, width * size, rows)

    return _Work(
        loads=sum(moving_ns(counts[term.per], term.dtype) for term in problem.terms),
        stores=moving_ns(elements, problem.out_dtype),
        descriptors=costs.issue_ns(
            layout.chip, layout.stores + len(problem.terms) * layout.term_loads
        ),
    )


def _first_loads_ns(layout: Layout) -> Grid:
    """Until the first row of tiles can run without a break."""
    a_width, b_width, depth = layout.a.width, layout.b.width, layout.block_k
    if not (layout.stacked or layout.a.landing or layout.b.landing):
        is_large = np.minimum(a_width, b_width) >= BANK
        depth = np.where(is_large, np.clip(depth - 2 * TILE, 2 * TILE, depth), depth)
        a_width = np.minimum(a_width, TILE * (1 + is_large))
        b_width = (b_width + np.minimum(b_width, BANK)) / 2
    a_ns = _chunks_ns(layout, layout.a, depth * a_width, a_width)
    b_ns = _chunks_ns(layout, layout.b, depth * b_width, b_width)
    return a_ns + np.maximum(b_ns, costs.issue_ns(layout.chip, 1))


def _chunks_ns(layout: Layout, stream: Traffic, elements: Grid, width: Grid) -> Grid:
    """Moving so many elements of an operand, in chunks of `width` columns."""
    chip, lnc, depth = layout.chip, layout.lnc, layout.share.k / layout.chunks
    size = max(itemsize(stream.stored_dtype), itemsize(stream.dtype) * (stream.route != "widen"))
    if not stream.k_last:
        run = np.maximum(width / layout.block_items, 1)
        return costs.dma_ns(chip, lnc, elements * size, run * size, depth)
    if stream.route in ENGINES:
        return costs.dma_ns(chip, lnc, elements * max(size, 2), depth * max(size, 2), width)
    size, run = (
        itemsize(stream.stored_dtype),
        np.where(layout.block_k >= layout.problem.k, np.inf, depth),
    )
    moving_ns = partial(costs.dma_transpose_ns, chip, nbytes=elements * size)
    runs_ns = moving_ns(1, run_bytes=run * size) - moving_ns(1)
    return moving_ns(lnc, run_bytes=run * size) + (lnc - 1) * SHORT_RUNS_WEIGHT * runs_ns


def _tensor_ns(layout: Layout) -> Grid:
    each_ns = partial(costs.matmul_ns, layout.chip, layout.problem.rate_dtype(layout.chip))

    def across_ns(width: Grid) -> Grid:
        whole, rest = divmod(width, BANK)
        return whole * each_ns(TILE, BANK) + (rest > 0) * each_ns(layout.block_m, rest)

    whole, rest = divmod(layout.share.n, layout.block_n)
    row_ns = whole * across_ns(layout.block_n) + across_ns(rest)
    return layout.row_tiles * layout.matmuls_per_tile * row_ns


def _vector_ns(layout: Layout) -> tuple[Grid, Grid]:
    """Emptying PSUM before the last chunk, and finishing the tiles after it."""
    problem = layout.problem
    pass_ns = costs.vector_ns(layout.chip, layout.row_tiles * layout.share.n, layout.tiles)
    # The first chunk is copied by the scalar engine, partly beside the vector engine's work.
    adding_ns = pass_ns * np.maximum(layout.chunks - 1.3, 0)
    wide_terms = sum(term.per != "row" for term in problem.terms)
    if not (problem.terms or problem.scale or problem.activation):
        return adding_ns, pass_ns * np.where(layout.chunks > 1, 1, 0.5)
    passes = max(wide_terms, 0 if problem.activation else 1) + (layout.chunks > 1)
    return adding_ns, pass_ns * np.maximum(passes, 1)


def _finishing_stall_ns(layout: Layout, work: _Work, finishing_ns: Grid) -> Grid:
    """A block's result leaves during its last step. PSUM and the strips absorb part of a lag."""
    in_psum = np.minimum(1, (PSUM_BANKS - 1) * (layout.blocks - 1) / layout.tiles)
    in_strips = np.minimum(1, layout.out.buffers * (layout.blocks - 1) / layout.strips)
    last_step = ((max(layout.share.depths) - 1) % layout.block_k + 1) / layout.share.k
    hidden_ns = work.tensor * (last_step + in_psum / layout.chunks)
    leaving_ns = np.maximum(finishing_ns, work.stores * (1 - in_strips))
    return (layout.chunks > 1) * np.maximum(0, leaving_ns - hidden_ns)


def _exchange_ns(layout: Layout, finishing_ns: Grid, out_ns: Grid) -> Grid:
    """Swapping a block's sums and finishing half of it. The next block's matmuls hide most."""
    if layout.divide != "k":
        return 0
    exposed = (1 + 0.1 * (layout.blocks - 1)) / layout.blocks
    swaps_ns = layout.blocks * (costs.issue_ns(layout.chip, 1) + DMA_LATENCY_NS)
    return exposed * (swaps_ns + np.maximum(finishing_ns / 2, out_ns))
