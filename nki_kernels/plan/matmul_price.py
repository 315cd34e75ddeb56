"""The time of a matmul plan in closed form. It needs only to rank plans as a profile would."""

import numpy as np

from nki_kernels import chips
from nki_kernels.plan.matmul_layout import BANK, TILE, Grid, Layout, Stream
from nki_kernels.plan.matmul_problem import itemsize

VECTOR_SETUP_CYCLES = 146
MIN_MATMUL_CYCLES = 64
WARM_UP_NS = 3000.0
"""The tensor engine runs at half rate for this long, and again whenever it is half idle."""
TRAFFIC_WEIGHT = 0.01
"""Of the time of the transfers, however well hidden: among equals, less traffic wins."""
JITTER = 0.002
"""The share of its time that a pipeline of one step's prefetch loses to uneven steps."""


def price_ns(layout: Layout) -> Grid:
    """The slowest resource sets the pace of each block. Around that come the pipeline's ends."""
    a_ns, b_ns = _loads_ns(layout, layout.a), _loads_ns(layout, layout.b)
    out_ns = _results_ns(layout)
    tensor_ns = _tensor_ns(layout)
    adding_ns, finishing_ns = _vector_ns(layout)
    compute_ns = np.maximum(tensor_ns, adding_ns + finishing_ns)
    compute_ns = compute_ns + _finishing_stall_ns(layout, tensor_ns, finishing_ns, out_ns)
    steps = layout.blocks * layout.chunks

    # A resident panel is loaded, and transposed, only in the first of its blocks.
    panel, other = (layout.b, layout.a) if layout.resident == "b" else (layout.a, layout.b)
    panel_ns, other_ns = (b_ns, a_ns) if layout.resident == "b" else (a_ns, b_ns)
    first = panel.panels / layout.blocks
    later_ns = _with_transposes_ns(
        layout, compute_ns, tensor_ns, adding_ns, layout.engine_transposes(other)
    )
    transposes = layout.engine_transposes(other) + layout.engine_transposes(panel) / first
    first_ns = _with_transposes_ns(layout, compute_ns, tensor_ns, adding_ns, transposes)
    body_ns = first * _pace_ns(layout, first_ns, tensor_ns, panel_ns / first + other_ns, out_ns)
    body_ns = body_ns + (1 - first) * _pace_ns(layout, later_ns, tensor_ns, other_ns, out_ns)

    # The first loads overlap with nothing, nor does the last step. The slower side hides its own.
    transfers_ns = a_ns + b_ns + out_ns
    busy_ns = first * first_ns + (1 - first) * later_ns
    start_ns = _first_loads_ns(layout) + np.minimum(WARM_UP_NS / 2, tensor_ns)
    last_step_ns = np.maximum(busy_ns, np.minimum(2 * tensor_ns, transfers_ns)) / steps
    last_store_ns = out_ns / layout.strips
    ends_ns = np.maximum(
        start_ns - (body_ns - busy_ns) / np.maximum(1, layout.blocks / 2),
        last_step_ns - (body_ns - transfers_ns) - (out_ns / layout.blocks - last_store_ns),
    )
    tail_ns = (
        finishing_ns / layout.tiles + last_store_ns + _exchange_ns(layout, finishing_ns, out_ns)
    )
    fixed_ns = chips.LAUNCH_NS + 2 * chips.DMA_LATENCY_NS
    tie_break_ns = TRAFFIC_WEIGHT * transfers_ns + JITTER * body_ns / layout.prefetch**2
    return fixed_ns + body_ns + np.maximum(ends_ns, 0) + tail_ns + tie_break_ns


def _pace_ns(
    layout: Layout, compute_ns: Grid, tensor_ns: Grid, loads_ns: Grid, out_ns: Grid
) -> Grid:
    """All steps at the pace of the engines, of the DMA, or of a buffer's trip through both."""
    steps = layout.blocks * layout.chunks
    dma_ns = loads_ns + out_ns
    in_use_ns = np.where(dma_ns > compute_ns, np.maximum(compute_ns, 2 * tensor_ns), compute_ns)
    landing = layout.a.route == "engine" or layout.b.route == "engine"
    trip_ns = dma_ns + steps * chips.DMA_LATENCY_NS + in_use_ns * (1 + landing)
    in_flight = layout.prefetch + 1
    waiting_ns = np.where(steps > in_flight, trip_ns / in_flight, 0)
    return np.maximum(np.maximum(compute_ns, dma_ns), waiting_ns)


def _transfer_ns(
    layout: Layout, nbytes: Grid, run_bytes: Grid, count: Grid, rows: Grid, transposes: bool = False
) -> Grid:
    """`count` DMA instructions that move `nbytes` in contiguous runs, into `rows` partitions."""
    chip = layout.chip
    byte_ns = 1 / chip.dma_gbps + chips.DMA_RUN_NS / chips.DMA_ENGINES / run_bytes
    if transposes:
        byte_ns = np.maximum(byte_ns, 1 / chip.dma_gbps / chips.DMA_TRANSPOSE_FROM_HBM)
    else:
        byte_ns = byte_ns * TILE / np.clip(rows, TILE // chips.DMA_ENGINES, TILE)
    if layout.divide != "none":
        byte_ns = np.maximum(byte_ns, 2 / chip.pair_gbps)
    return np.maximum(nbytes * byte_ns, count * chips.DMA_ISSUE_NS)


def _chunks_ns(layout: Layout, stream: Stream, elements: Grid, width: Grid, count: Grid) -> Grid:
    size = max(itemsize(stream.stored_dtype), itemsize(stream.dtype))
    depth = layout.share.k / layout.chunks
    if stream.route in ("transpose", "convert"):
        run = np.where(layout.block_k >= layout.problem.k, np.inf, depth)
        return _transfer_ns(layout, elements * size, run * size, count, TILE, transposes=True)
    if stream.route == "engine":
        return _transfer_ns(layout, elements * max(size, 2), depth * size, count, width)
    return _transfer_ns(layout, elements * size, width / layout.block_items * size, count, depth)


def _loads_ns(layout: Layout, stream: Stream) -> Grid:
    elements, width = stream.columns * layout.share.k, stream.columns / stream.panels
    return _chunks_ns(layout, stream, elements, width, layout.loads(stream))


def _first_loads_ns(layout: Layout) -> Grid:
    """Until the first row of tiles can run without a break."""
    total_ns = 0
    for stream, piece in ((layout.a, TILE), (layout.b, BANK)):
        whole = layout.stacked or stream.route in ("engine", "convert")
        width = stream.width if whole else np.minimum(stream.width, piece)
        if stream is layout.b and not whole:
            width = (width + stream.width) / 2
        total_ns = total_ns + _chunks_ns(layout, stream, layout.block_k * width, width, 1)
    return total_ns


def _results_ns(layout: Layout) -> Grid:
    """Storing the result, and loading the epilogue's terms."""
    problem, share, rows = layout.problem, layout.share, layout.block_m
    width = share.n / layout.acrosses / (2 if layout.divide == "k" else 1)
    elements = share.items * share.m * layout.acrosses * width
    size = itemsize(problem.out_dtype)
    total_ns = _transfer_ns(layout, elements * size, width * size, layout.stores, rows)
    for term in problem.terms:
        in_a_row = layout.term_loads * np.minimum(rows, TILE) * width
        count = {"element": elements, "column": in_a_row, "row": 0}[term.per]
        size = itemsize(term.dtype)
        total_ns += _transfer_ns(layout, count * size, width * size, layout.term_loads, rows)
    return total_ns


def _tensor_ns(layout: Layout) -> Grid:
    least = np.minimum(MIN_MATMUL_CYCLES, layout.block_m)

    def cycles_across(width: Grid) -> Grid:
        """With the gap between matmuls, which is wider after a short one."""
        rest = width % BANK
        last = np.maximum(rest, least) + 2048 / np.maximum(rest, TILE)
        return width // BANK * (BANK + 4) + (rest > 0) * last

    whole, rest = divmod(layout.share.n, layout.block_n)
    columns = whole * cycles_across(layout.block_n) + cycles_across(rest)
    slowdown = 4 if layout.problem.rate_dtype(layout.chip) == "float32" else 1
    return layout.row_tiles * columns * layout.matmuls_per_tile * slowdown / layout.chip.tensor_ghz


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


def _with_transposes_ns(
    layout: Layout, compute_ns: Grid, tensor_ns: Grid, adding_ns: Grid, transposes: Grid
) -> Grid:
    chip = layout.chip
    if layout.transpose_engine == "vector":
        return compute_ns + transposes * 16 * (32 + VECTOR_SETUP_CYCLES) / chip.vector_ghz
    # Two engines copy them out of PSUM, but on trn1 only one at a time.
    copy_ns = (TILE + VECTOR_SETUP_CYCLES) / chip.vector_ghz / (2 if chip.generation > 2 else 1)
    slowdown = 4 if layout.problem.rate_dtype(chip) == "float32" else 1
    tensor_ns = tensor_ns + transposes * slowdown * (TILE + 16) / chip.tensor_ghz
    return np.maximum(compute_ns, np.maximum(tensor_ns, adding_ns + transposes * copy_ns))


def _finishing_stall_ns(layout: Layout, tensor_ns: Grid, finishing_ns: Grid, out_ns: Grid) -> Grid:
    """A block's result leaves during its last step. PSUM and the strips absorb part of a lag."""
    in_psum = np.minimum(1, (chips.PSUM_BANKS - 1) * (layout.blocks - 1) / layout.tiles)
    in_strips = np.minimum(1, layout.out_buffers * (layout.blocks - 1) / layout.strips)
    hidden_ns = tensor_ns / layout.chunks * (1 + in_psum)
    leaving_ns = np.maximum(finishing_ns, out_ns * (1 - in_strips))
    return (layout.chunks > 1) * np.maximum(0, leaving_ns - hidden_ns)


def _exchange_ns(layout: Layout, finishing_ns: Grid, out_ns: Grid) -> Grid:
    """Swapping a block's sums and finishing half of it, of which little overlaps with matmuls."""
    if layout.divide != "k":
        return 0
    exposed = (1 + 0.5 * (layout.blocks - 1)) / layout.blocks
    swaps_ns = layout.blocks * (chips.DMA_ISSUE_NS + chips.DMA_LATENCY_NS)
    return exposed * (swaps_ns + np.maximum(finishing_ns, out_ns))
