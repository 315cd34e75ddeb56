"""The time of a matmul plan in closed form. It needs only to rank plans as a profile would."""

from dataclasses import dataclass, replace

import numpy as np

from nki_kernels import chips
from nki_kernels.ops.matmul.layout import BANK, TILE, Grid, Layout, Stream
from nki_kernels.ops.matmul.problem import itemsize

VECTOR_SETUP_CYCLES = 146
TRAFFIC_WEIGHT = 0.002
"""Loads count this much even when they are hidden: among equals, less traffic wins."""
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
    start_ns = _first_loads_ns(layout) + np.minimum(chips.WARM_UP_NS / 2, shared.tensor)
    lead_ns = np.maximum(start_ns + first.compute, first.loads + step * first.starved_compute)
    loads_ns = firsts * first.loads + laters * later.loads
    drained_ns = loads_ns + shared.stores - later.stores + step * later.starved_compute
    return (
        chips.LAUNCH_NS
        + 2 * chips.DMA_LATENCY_NS
        + np.maximum(body_ns + np.maximum(lead_ns - first_ns, 0), drained_ns)
        + finishing_ns / layout.tiles
        + shared.stores / layout.strips
        + _exchange_ns(layout, finishing_ns, shared.stores)
        + TRAFFIC_WEIGHT * loads_ns
        + JITTER * body_ns / layout.prefetch**2
    )


def _block_ns(layout: Layout, block: _Work) -> Grid:
    """At the pace of the engines, of the DMA, or of a buffer's round trip through both."""
    held_ns = block.starved_compute * (2 if layout.a.lands or layout.b.lands else 1)
    trips_ns = block.dma + layout.chunks * chips.DMA_LATENCY_NS + held_ns
    in_flight = layout.prefetch + 1
    waiting_ns = np.where(layout.blocks * layout.chunks > in_flight, trips_ns / in_flight, 0)
    return np.maximum(np.maximum(block.compute, block.dma), waiting_ns)


def _stream_work(layout: Layout, stream: Stream) -> _Work:
    """Loading an operand, and finishing the chunks that only land."""
    chip, elements = layout.chip, stream.columns * layout.share.k
    loading = _Work(
        loads=_chunks_ns(layout, stream, elements, stream.columns / stream.panels),
        descriptors=layout.loads(stream) * chips.DMA_ISSUE_NS,
    )
    if stream.route == "convert":
        return replace(loading, scalar=elements / TILE / chip.scalar_ghz)
    if stream.route == "unpair":
        cycles = elements / TILE / 2 + stream.panels * layout.chunks * VECTOR_SETUP_CYCLES
        return replace(loading, vector=cycles / chip.vector_ghz)
    tiles = layout.engine_transposes(stream)
    if layout.transpose_engine == "vector":
        return replace(loading, vector=tiles * 16 * (32 + VECTOR_SETUP_CYCLES) / chip.vector_ghz)
    # Two engines copy transposed tiles out of PSUM, but on trn1 only one at a time.
    cycles = tiles * (TILE + VECTOR_SETUP_CYCLES) / (2 if chip.generation > 2 else 1)
    tensor_ns = tiles * _matmul_cycles(TILE, TILE) * _cycle_ns(layout)
    return replace(loading, tensor=tensor_ns, vector=cycles / chip.vector_ghz)


def _results_work(layout: Layout) -> _Work:
    """Storing the result, and loading the epilogue's terms."""
    problem, share, rows = layout.problem, layout.share, layout.block_m
    width = share.n / layout.acrosses / (2 if layout.divide == "k" else 1)
    elements = share.items * share.m * layout.acrosses * width
    in_rows = layout.term_loads * np.minimum(rows, TILE) * width
    loads_ns = 0
    for term in problem.terms:
        count = {"element": elements, "column": in_rows, "row": 0}[term.per]
        loads_ns += _moving_ns(layout, count, itemsize(term.dtype), width, rows)
    transfers = layout.stores + len(problem.terms) * layout.term_loads
    stores_ns = _moving_ns(layout, elements, itemsize(problem.out_dtype), width, rows)
    return _Work(loads=loads_ns, stores=stores_ns, descriptors=transfers * chips.DMA_ISSUE_NS)


def _first_loads_ns(layout: Layout) -> Grid:
    """Until the first row of tiles can run without a break."""
    a_width, b_width = layout.a.width, layout.b.width
    if not (layout.stacked or layout.a.lands):
        a_width = np.minimum(a_width, TILE)
    if not (layout.stacked or layout.b.lands):
        b_width = (b_width + np.minimum(b_width, BANK)) / 2
    a_ns = _chunks_ns(layout, layout.a, layout.block_k * a_width, a_width)
    b_ns = _chunks_ns(layout, layout.b, layout.block_k * b_width, b_width)
    return a_ns + np.maximum(b_ns, chips.DMA_ISSUE_NS)


def _chunks_ns(layout: Layout, stream: Stream, elements: Grid, width: Grid) -> Grid:
    """Moving so many elements of an operand, in chunks of `width` columns."""
    stored, converted = itemsize(stream.stored_dtype), itemsize(stream.dtype)
    depth = layout.share.k / layout.chunks
    if stream.route == "copy":
        run = np.maximum(width / layout.block_items, 1)
        return _moving_ns(layout, elements, max(stored, converted), run, depth)
    if stream.route == "engine":
        return _moving_ns(layout, elements, max(stored, converted, 2), depth, width)
    run = np.where(layout.block_k >= layout.problem.k, np.inf, depth)
    at_best_ns = elements * stored / layout.chip.dma_gbps / chips.DMA_TRANSPOSE_FROM_HBM
    return np.maximum(at_best_ns, _moving_ns(layout, elements, stored, run, TILE))


def _moving_ns(layout: Layout, elements: Grid, size: int, run: Grid, rows: Grid) -> Grid:
    """Elements of `size` bytes, in contiguous runs, over the DMA engines of `rows` partitions."""
    chip = layout.chip
    each_ns = size / chip.dma_gbps + chips.DMA_RUN_NS / chips.DMA_ENGINES / run
    each_ns = each_ns * TILE / np.clip(rows, TILE // chips.DMA_ENGINES, TILE)
    if layout.divide != "none":
        each_ns = np.maximum(each_ns, 2 * size / chip.pair_gbps)
    return elements * each_ns


def _tensor_ns(layout: Layout) -> Grid:
    def cycles_across(width: Grid) -> Grid:
        whole, rest = divmod(width, BANK)
        return whole * _matmul_cycles(TILE, BANK) + (rest > 0) * _matmul_cycles(
            layout.block_m, rest
        )

    whole, rest = divmod(layout.share.n, layout.block_n)
    cycles = whole * cycles_across(layout.block_n) + cycles_across(rest)
    return layout.row_tiles * layout.matmuls_per_tile * cycles * _cycle_ns(layout)


def _matmul_cycles(rows: Grid, columns: Grid) -> Grid:
    """With the gap before the next, which is 16 cycles up to 128 columns and 4 at 512."""
    return np.maximum(columns, np.minimum(rows, chips.STATIONARY_LOAD_CYCLES)) + 2048 / np.maximum(
        columns, TILE
    )


def _cycle_ns(layout: Layout) -> float:
    slowdown = 4 if layout.problem.rate_dtype(layout.chip) == "float32" else 1
    return slowdown / layout.chip.tensor_ghz


def _vector_ns(layout: Layout) -> tuple[Grid, Grid]:
    """Emptying PSUM before the last chunk, and finishing the tiles after it."""
    problem = layout.problem
    columns = layout.row_tiles * layout.share.n
    pass_ns = (columns + layout.tiles * VECTOR_SETUP_CYCLES) / layout.chip.vector_ghz
    # The first chunk is copied by the scalar engine, partly beside the vector engine's work.
    adding_ns = pass_ns * np.maximum(layout.chunks - 1.3, 0)
    wide_terms = sum(term.per != "row" for term in problem.terms)
    if not (problem.terms or problem.scale or problem.activation):
        return adding_ns, pass_ns * np.where(layout.chunks > 1, 1, 0.5)
    # A pass over two tiles of SBUF takes nearly twice as long as one over PSUM.
    from_psum = max(1, 1.7 * wide_terms - 0.7)
    from_sums = 1 + max(1.7 * wide_terms, 0 if problem.activation else 1)
    return adding_ns, pass_ns * np.where(layout.chunks > 1, from_sums, from_psum)


def _finishing_stall_ns(layout: Layout, work: _Work, finishing_ns: Grid) -> Grid:
    """A block's result leaves during its last step. PSUM and the strips absorb part of a lag."""
    in_psum = np.minimum(1, (chips.PSUM_BANKS - 1) * (layout.blocks - 1) / layout.tiles)
    in_strips = np.minimum(1, layout.out_buffers * (layout.blocks - 1) / layout.strips)
    last_step = ((max(layout.share.depths) - 1) % layout.block_k + 1) / layout.share.k
    hidden_ns = work.tensor * (last_step + in_psum / layout.chunks)
    leaving_ns = np.maximum(finishing_ns, work.stores * (1 - in_strips))
    return (layout.chunks > 1) * np.maximum(0, leaving_ns - hidden_ns)


def _exchange_ns(layout: Layout, finishing_ns: Grid, out_ns: Grid) -> Grid:
    """Swapping a block's sums and finishing half of it. The next block's matmuls hide most."""
    if layout.divide != "k":
        return 0
    exposed = (1 + 0.1 * (layout.blocks - 1)) / layout.blocks
    swaps_ns = layout.blocks * (chips.DMA_ISSUE_NS + chips.DMA_LATENCY_NS)
    return exposed * (swaps_ns + np.maximum(finishing_ns / 2, out_ns))
