"""Planning a gated MLP: the tokens in a block, where the middle goes, and the weights' chunks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced
from nki_kernels.kernels.matmul.schedule import Route, Stream
from nki_kernels.kernels.mlp.schedule import Blocking
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.matmul.layout import stream_bytes

HEIGHTS = (1024, 768, 512, 384, 256, 128, 64, 16, 8)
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

    @classmethod
    def of(cls, call: Call) -> Self:
        sizes, dtype = (call.sizes[axis] for axis in ("m", "k", "inner", "n")), call.x.dtype.name
        has_norm, save = call.norm_weight is not None, "gate" in call.dtypes
        return cls(*sizes, dtype, call.dtypes.get("out", dtype), has_norm, save)  # type: ignore


@dataclass(frozen=True)
class MlpPlan:
    blocking: Blocking
    on_chip: bool
    """Whether the middle stays in SBUF. If not, the last product is a launch of its own."""
    chunk_bytes: int
    """What a chunk of a weight takes of each partition."""
    prefetch: int


def plans(problem: MlpProblem, chip: Chip, lnc: int, pins: None) -> list[Priced]:
    """The plans that fit, cheapest first."""
    fitting = [
        Priced(plan, _time(problem, plan, chip, lnc), _instructions(problem, plan, chip, lnc))
        for plan in dict.fromkeys(_candidates(problem, lnc))
        if _sbuf_bytes(problem, plan, chip, lnc) <= chip.sbuf_bytes
    ]
    return sorted(fitting, key=lambda each: each.ns)


def blockings(tokens: int, inner: int, lnc: int) -> Iterator[Blocking]:
    """The tallest blocks first."""
    for height, divide_inner in product(HEIGHTS, {False, lnc > 1 and inner > TILE}):
        blocks = Blocking(height, 1, divide_inner).blocks_of(tokens, 0, lnc)
        block_m = blocks[0].size if len(blocks) == 1 or height >= TILE else height
        for buffers in (2, 1) if len(blocks) > 1 else (1,):
            yield Blocking(block_m, buffers, divide_inner)


def streams(problem: MlpProblem, plan: MlpPlan, chip: Chip) -> tuple[Stream, Stream, Stream | None]:
    """Those of the three weights."""
    route: Route = "transpose" if chip.generation >= 3 else "tensor"
    dtype, prefetch = problem.dtype, plan.prefetch

    def stream(width: int, rows: int, columns: int) -> Stream:
        depth = max(TILE, plan.chunk_bytes // costs.itemsize(dtype) // width * TILE)
        chunk = min(depth, columns), min(width, rows)
        return Stream(route, dtype, dtype, *chunk, prefetch + 1, prefetch)

    # A panel of the middle takes at most half of PSUM, so the next one need not wait.
    first = stream(2 * TILE, problem.inner, problem.k)
    return first, first, stream(BANK, problem.n, problem.inner) if plan.on_chip else None


def token_bytes(blocking: Blocking, columns: int, dtype: str, chip: Chip) -> int:
    """The SBUF for blocks of tokens. On trn1 they land in a buffer of their own first."""
    landing = 4096 * costs.itemsize(dtype) * (chip.generation < 3)
    return blocking.buffers * costs.block_bytes(columns, blocking.block_m, dtype) + landing


def token_instructions(tokens: int, columns: int, dtype: str, chip: Chip) -> int:
    """To load and norm a block."""
    tiles = ceil_div(columns, TILE)
    transposes = costs.transpose_cost(chip, dtype, tiles * ceil_div(tokens, TILE)).instructions
    return ceil_div(tokens, BANK) * (5 * tiles + 16) + 2 * transposes * (chip.generation < 3)


def _candidates(problem: MlpProblem, lnc: int) -> Iterator[MlpPlan]:
    """Each choice has first what is best if the prices are level."""
    choices = product(
        (True, False), blockings(problem.m, problem.inner, lnc), (4096, 2048), (6, 4, 2)
    )
    for on_chip, blocking, chunk_bytes, prefetch in choices:
        # The last product's sums take a bank for each tile of tokens.
        if blocking.block_m <= BANK or not on_chip:
            yield MlpPlan(blocking, on_chip, chunk_bytes, prefetch)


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
        total += costs.block_bytes(inner, blocking.block_m, problem.dtype)
        total += 2 * strip(problem.out_dtype) + 2 * blocking.divide_inner * strip("float32")
    return total


def _time(problem: MlpProblem, plan: MlpPlan, chip: Chip, lnc: int) -> float:
    blocking = plan.blocking
    inner = blocking.inner_of(problem.inner, 0, lnc).size
    ns = costs.launch_ns(lnc) + plan.on_chip * blocking.divide_inner * costs.DMA_LATENCY_NS
    heights = Counter(rows.size for rows in blocking.blocks_of(problem.m, 0, lnc))
    for tokens, count in heights.items():
        first = 2 * _product_ns(problem, plan, chip, lnc, tokens, problem.k, inner, True)
        last = plan.on_chip * _product_ns(problem, plan, chip, lnc, tokens, inner, problem.n, False)
        ready = _preparation_ns(problem, chip, lnc, tokens)
        ns += count * max(first + last, ready if blocking.buffers > 1 else first + ready)
    if not plan.on_chip:
        flops, nbytes = 2 * problem.m, costs.itemsize(problem.dtype)
        weights = problem.inner * problem.n
        alone_us = chip.roofline_us(flops * weights, nbytes * weights, problem.dtype, lnc)
        ns += 1e3 * alone_us / MATMUL_SHARE
    return float(ns)


def _product_ns(
    problem: MlpProblem,
    plan: MlpPlan,
    chip: Chip,
    lnc: int,
    tokens: int,
    depth: int,
    width: int,
    is_stationary: bool,
) -> float:
    """A weight of `width` x `depth` streaming past a block of tokens."""
    dtype, matmul_ns = problem.dtype, partial(costs.matmul_ns, chip, problem.dtype)
    stationary, moving = (width, tokens) if is_stationary else (tokens, width)
    runs = ceil_div(moving, BANK)
    matmuls = ceil_div(depth, TILE) * ceil_div(stationary, TILE) * runs
    tensor_ns = matmuls * matmul_ns(stationary, moving / runs)
    if chip.generation < 3:
        tensor_ns += costs.transpose_cost(chip, dtype, depth * width / TILE**2).tensor_ns
    run_bytes = plan.chunk_bytes / (2 if is_stationary else 4)
    dma_ns = costs.dma_transpose_ns(chip, lnc, depth * width * costs.itemsize(dtype), run_bytes)
    # The fewer bytes are under way, the more of a transfer's latency shows.
    return max(tensor_ns, dma_ns) + dma_ns * 200 / (plan.prefetch * plan.chunk_bytes)


def _preparation_ns(problem: MlpProblem, chip: Chip, lnc: int, tokens: int) -> float:
    load_ns = costs.dma_ns(chip, lnc, tokens * problem.k * costs.itemsize(problem.dtype))
    return load_ns + problem.norm * costs.vector_ns(chip, 2 * tokens * problem.k / TILE)


def _instructions(problem: MlpProblem, plan: MlpPlan, chip: Chip, lnc: int) -> int:
    blocking, (gate, _, down) = plan.blocking, streams(problem, plan, chip)
    inner, tokens = blocking.inner_of(problem.inner, 0, lnc).size, blocking.block_m
    k_tiles, inner_tiles, n_tiles = (ceil_div(x, TILE) for x in (problem.k, inner, problem.n))
    each = token_instructions(tokens, problem.k, problem.dtype, chip)
    each += inner_tiles * ceil_div(tokens, BANK) * (2 * k_tiles + 10)
    each += ceil_div(inner, gate.width) * (4 * ceil_div(problem.k, gate.depth) + 14)
    if down:
        panel = ceil_div(tokens, TILE) * (inner_tiles + 5) + 2 * ceil_div(inner, down.depth) + 6
        each += ceil_div(problem.n, down.width) * panel
    if chip.generation < 3:
        squares = inner_tiles * (2 * k_tiles + plan.on_chip * n_tiles)
        each += costs.transpose_cost(chip, problem.dtype, squares).instructions
    return len(blocking.blocks_of(problem.m, 0, lnc)) * each + 20
