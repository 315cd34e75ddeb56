"""The time of a matmul plan in closed form. It needs only to rank plans as a profile would."""

import numpy as np

from nki_kernels import chips
from nki_kernels.plan.matmul_layout import BANK, TILE, Grid, Layout, Stream, ceil_div
from nki_kernels.plan.matmul_problem import itemsize

VECTOR_OVERHEAD_CYCLES = 140
SCALAR_OVERHEAD_CYCLES = 200
GPSIMD_OVERHEAD_CYCLES = 150
MIN_MATMUL_CYCLES = 64
FIRST_PIECE = 256
"""The rows of `a` that the kernel waits for before it starts."""
TRAFFIC_WEIGHT = 0.01
"""Of the time of the transfers, however well hidden: among equals, less traffic wins."""


def price_ns(layout: Layout) -> Grid:
    """The slowest engine sets the pace of each block. Before and after come the pipeline's ends."""
    a_ns, b_ns = _load_ns(layout, layout.a), _load_ns(layout, layout.b)
    out_ns = _result_ns(layout)
    tensor_ns = _tensor_ns(layout)
    adding_ns, finishing_ns = _vector_ns(layout)
    compute_ns = np.maximum(tensor_ns, adding_ns + finishing_ns)
    compute_ns = compute_ns + _finishing_stall_ns(layout, tensor_ns, finishing_ns, out_ns)

    # Only the first block of a resident panel loads it, and must wait for it.
    panel, panel_ns, others_ns = layout.a, a_ns, b_ns + out_ns
    if layout.resident == "b":
        panel, panel_ns, others_ns = layout.b, b_ns, a_ns + out_ns
    loading = layout.loads(panel) / layout.chunks / layout.blocks
    body_ns = np.maximum(loading * compute_ns, loading * others_ns + panel_ns)
    body_ns = body_ns + (1 - loading) * np.maximum(compute_ns, others_ns)

    steps = layout.blocks * layout.chunks
    transfers_ns = a_ns + b_ns + out_ns
    first_load_ns = _first_load_ns(layout)
    ends_ns = np.maximum(
        first_load_ns - (body_ns - compute_ns), compute_ns / steps - (body_ns - transfers_ns)
    )
    # Too short a prefetch leaves each load's latency exposed.
    lead_ns = layout.prefetch * body_ns / steps
    exposed_ns = np.maximum(
        0,
        (a_ns + b_ns) / steps
        + chips.DMA_LATENCY_NS
        + 600
        - lead_ns
        - np.maximum(0, body_ns - compute_ns) / steps,
    )
    exposed_ns = exposed_ns * np.maximum(0, steps - layout.prefetch - 1) / (layout.prefetch + 1)
    last_store_ns = finishing_ns / layout.tiles + out_ns / layout.strips
    fixed_ns = chips.LAUNCH_NS + 2 * chips.DMA_LATENCY_NS + 1500
    return (
        fixed_ns
        + body_ns
        + np.maximum(ends_ns, 0)
        + exposed_ns
        + last_store_ns
        + _exchange_ns(layout, finishing_ns, out_ns)
        + TRAFFIC_WEIGHT * transfers_ns
    )


def _transfer_ns(
    layout: Layout, nbytes: Grid, run_bytes: Grid, count: Grid, rate_share: Grid = 1.0
) -> Grid:
    """`count` DMA instructions that move `nbytes` in contiguous runs of `run_bytes`."""
    chip = layout.chip
    per_byte_ns = 1 / chip.dma_gbps + chips.DMA_RUN_NS / chips.DMA_ENGINES / run_bytes
    per_byte_ns = np.maximum(per_byte_ns, 1 / chip.dma_gbps / rate_share)
    if layout.divide != "none":
        per_byte_ns = np.maximum(per_byte_ns, 2 / chip.pair_gbps)
    return np.maximum(nbytes * per_byte_ns, count * chips.DMA_ISSUE_NS)


def _chunks_ns(layout: Layout, stream: Stream, depth: Grid, width: Grid, count: Grid) -> Grid:
    size = max(itemsize(stream.stored_dtype), itemsize(stream.dtype))
    rows, run = (width, depth) if stream.k_last else (depth, width)
    if stream.route in ("transpose", "convert"):
        share = chips.DMA_TRANSPOSE_FROM_HBM
    else:
        share = np.minimum(1, rows / TILE)
    return _transfer_ns(layout, count * rows * run * size, run * size, count, share)


def _load_ns(layout: Layout, stream: Stream) -> Grid:
    depth, width = layout.share.k / layout.chunks, stream.size / ceil_div(stream.size, stream.block)
    return _chunks_ns(layout, stream, depth, width, layout.loads(stream))


def _first_load_ns(layout: Layout) -> Grid:
    a_ns = _chunks_ns(layout, layout.a, layout.block_k, np.minimum(layout.block_m, FIRST_PIECE), 1)
    return a_ns + _chunks_ns(layout, layout.b, layout.block_k, layout.block_n, 1)


def _result_ns(layout: Layout) -> Grid:
    """Storing the result, and loading the epilogue's terms."""
    problem, share = layout.problem, layout.share
    width = share.n / layout.acrosses / (2 if layout.divide == "k" else 1)
    elements = share.items * share.m * layout.acrosses * width
    size, engines = itemsize(problem.out_dtype), np.clip(layout.block_m, 8, TILE) / TILE
    total_ns = _transfer_ns(layout, elements * size, width * size, layout.strips, engines)
    for term in problem.terms:
        count = {"element": elements, "column": layout.blocks * TILE * width, "row": 0}[term.per]
        size = itemsize(term.dtype)
        total_ns = total_ns + _transfer_ns(layout, count * size, width * size, layout.blocks)
    return total_ns


def _tensor_ns(layout: Layout) -> Grid:
    share, chip = layout.share, layout.chip
    least = np.minimum(MIN_MATMUL_CYCLES, layout.block_m)

    def across(width: Grid) -> Grid:
        rest = width % BANK
        last = np.maximum(rest, least) + np.minimum(16, 2048 / np.maximum(rest, 1))
        return width // BANK * (BANK + 4) + (rest > 0) * last

    columns = share.n // layout.block_n * across(layout.block_n) + across(share.n % layout.block_n)
    slowdown = 4 if layout.problem.rate_dtype(chip) == "float32" else 1
    cycles = layout.row_tiles * columns * layout.matmuls_per_tile * slowdown
    # The matmuls of a step wait for its transposes, which go at the pace of their copies.
    transposes = layout.engine_transposes(layout.a) + layout.engine_transposes(layout.b)
    per_transpose = TILE + VECTOR_OVERHEAD_CYCLES
    if layout.transpose_engine == "vector":
        per_transpose = 16 * (32 + VECTOR_OVERHEAD_CYCLES)
    return cycles / chip.tensor_ghz + transposes * per_transpose / chip.vector_ghz


def _vector_ns(layout: Layout) -> tuple[Grid, Grid]:
    """Emptying PSUM before the last chunk, and finishing the tiles after it."""
    problem, chip = layout.problem, layout.chip
    width = layout.row_tiles * layout.share.n / layout.tiles
    pass_ns = layout.tiles * (width + VECTOR_OVERHEAD_CYCLES) / chip.vector_ghz
    # The first chunk is copied by the scalar engine, beside the vector engine's work.
    adding_ns = pass_ns * np.maximum(layout.chunks - 1.5, 0)
    passes = sum(
        1.8 if itemsize(term.dtype) == 4 else 1 for term in problem.terms if term.per != "row"
    )
    has_epilogue = bool(problem.terms or problem.scale or problem.activation)
    alone = max(passes, 1) if has_epilogue else 0.5
    after_sums = 1 + (max(passes, 0 if problem.activation else 1) if has_epilogue else 0)
    return adding_ns, pass_ns * np.where(layout.chunks > 1, after_sums, alone)


def _finishing_stall_ns(layout: Layout, tensor_ns: Grid, finishing_ns: Grid, out_ns: Grid) -> Grid:
    """A block's result leaves during its last step. PSUM and the strips absorb part of a lag."""
    last_steps_ns = tensor_ns / layout.chunks
    room = np.minimum(1, chips.PSUM_BANKS * (layout.blocks - 1) / layout.tiles)
    vector_lag_ns = finishing_ns - last_steps_ns * (1 + room)
    waiting = np.minimum(1, layout.out_buffers * (layout.blocks - 1) / layout.strips)
    store_lag_ns = out_ns * (1 - waiting) - last_steps_ns * (1 + room)
    return (layout.chunks > 1) * np.maximum(0, np.maximum(vector_lag_ns, store_lag_ns))


def _exchange_ns(layout: Layout, finishing_ns: Grid, out_ns: Grid) -> Grid:
    """Swapping a block's sums and finishing half of it, of which little overlaps with matmuls."""
    if layout.divide != "k":
        return 0
    exposed = (1 + 0.5 * (layout.blocks - 1)) / layout.blocks
    swap_ns = chips.DMA_ISSUE_NS + chips.DMA_LATENCY_NS
    return exposed * (layout.blocks * swap_ns + np.maximum(finishing_ns, out_ns))
