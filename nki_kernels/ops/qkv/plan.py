"""The rule of thumb that plans `qkv_projection`."""

from dataclasses import replace
from typing import NamedTuple

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced, Work
from nki_kernels.kernels.matmul.schedule import ENGINES, Route, Stream
from nki_kernels.kernels.qkv.records import QkvPlan
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.attention.cache import CACHES, slabs_of
from nki_kernels.ops.matmul.layout import stream_bytes
from nki_kernels.ops.matmul.weights import format_of, scaling_cost, streamed
from nki_kernels.ops.qkv.arguments import WEIGHTS
from nki_kernels.runtime.settings import current

BLOCK_BANKS = 4
"""Of PSUM, for a block's sums: the next block begins while this one is being finished."""
FINISHING_BYTES = 56
"""Of a partition, for each column of a block: its tables, its terms, and the steps of a head."""


class Shape(NamedTuple):
    """How the weights stream."""

    columns: int
    """Of a panel, unless one head has more."""
    chunk_bytes: int
    """Of a partition, in a chunk of the wider operand."""
    buffers: int
    prefetch: int


MANY_TOKENS = Shape(BANK, 8192, buffers=4, prefetch=3)
FEW_TOKENS = Shape(TILE, 4096, buffers=6, prefetch=1)
"""The weights' transfers set the time, so narrow panels shorten what follows the last one. Loads
run as far ahead as their buffers allow, and a short prefetch puts the small ones among them."""
FEW_TOKENS_IN_8_BITS = Shape(BANK, 16384, buffers=3, prefetch=2)
"""Codes lie transposed, so their transfers are only as long as a panel is wide. Each chunk's
scales may take one too, so chunks are deep."""


def work(call: Call) -> Work:
    """Of a cache only the new slots count."""
    tensors = call.operands | call.results
    nbytes = sum(tensor.nbytes for name, tensor in tensors.items() if name not in CACHES)
    if "k_cache" in tensors:
        nbytes += 2 * _tokens(call) * call.wk.shape[0] * call.k_cache.dtype.itemsize
    flops = 2 * _tokens(call) * sum(call.arguments[name].size for name in WEIGHTS)
    return Work(flops, call.x.dtype.name, nbytes)


def plan(call: Call) -> Priced:
    """The longest chunks that fit SBUF, if possible beside a block of tokens that stays there."""
    chip, lnc = current().chip, current().lnc
    best = _shape_for(call)
    shapes = [best._replace(chunk_bytes=best.chunk_bytes >> halvings) for halvings in range(4)]
    choices = [_plan(call, each, stays) for stays in (True, False) for each in shapes]
    chosen = next((each for each in choices if _bytes(call, each) <= chip.sbuf_bytes), choices[-1])
    flops, dtype, nbytes = work(call)
    ns = 1e3 * chip.roofline_us(flops, nbytes or 0, dtype, lnc)
    return Priced(chosen, ns, max(_instructions(call, chosen, chip, core) for core in range(lnc)))


def _tokens(call: Call) -> int:
    return call.x.shape[0] * call.x.shape[1]


def _shape_for(call: Call) -> Shape:
    if any(format_of(call.arguments[name]) for name in WEIGHTS):
        return FEW_TOKENS_IN_8_BITS if _tokens(call) < TILE else MANY_TOKENS
    is_narrow = _tokens(call) <= TILE // 2 and current().chip.generation >= 3
    return FEW_TOKENS if is_narrow else MANY_TOKENS


def _plan(call: Call, shape: Shape, stays: bool) -> QkvPlan:
    chip, lnc, dtype = current().chip, current().lnc, call.x.dtype.name
    tokens, hidden, dim = _tokens(call), call.x.shape[2], call.head_dim
    columns = max(1, shape.columns // dim) * dim
    rows = min(tokens, BLOCK_BANKS // ceil_div(columns, BANK) * TILE)
    tiles = max(1, shape.chunk_bytes // (max(rows, columns) * costs.itemsize(dtype)))
    depth = min(tiles * TILE, round_up(hidden, TILE))
    route: Route = "transpose" if chip.generation >= 3 else "tensor"
    plain = Stream(route, dtype, dtype, depth, columns, shape.buffers, shape.prefetch)
    x = replace(plain, width=rows, buffers=max(ceil_div(hidden, depth) * stays, plain.buffers))
    weights = tuple(streamed(plain, format_of(call.arguments[name]), rows) for name in WEIGHTS)
    options = call.eps, call.norm_offset, call.interleaved, call.out_layout, call.save
    return QkvPlan(x, weights, dim, tokens >= lnc * rows > BANK, *options)


def _bytes(call: Call, plan: QkvPlan) -> int:
    """Of a partition. With one block of tokens, wq's buffers are free by the time of wv's."""
    weights = sorted(map(stream_bytes, plan.weights))
    if _tokens(call) <= plan.x.width and plan.x.depth * plan.x.prefetch <= call.x.shape[2]:
        weights = weights[1:]
    norm = costs.block_bytes(call.x.shape[2], 1, "float32") * 2 + 8 * 4 * BANK
    finishing = FINISHING_BYTES * max(plan.weights[0].width, BANK)
    return stream_bytes(plan.x) + sum(weights) + norm + finishing


def _instructions(call: Call, plan: QkvPlan, chip: Chip, core: int) -> int:
    """At most."""
    hidden, lnc, dim = call.x.shape[2], current().lnc, call.head_dim
    heads = [call.arguments[name].shape[0] // dim for name in WEIGHTS]
    panels, chunks = plan.panels(heads, lnc, core), ceil_div(hidden, plan.x.depth)
    deep, total = ceil_div(hidden, TILE), 40
    slabs = slabs_of(call) if "k_cache" in call.operands else 0

    def loading(stream: Stream, width: int) -> int:
        squares = deep * ceil_div(width, TILE) * (stream.route in ENGINES)
        return 2 * chunks + costs.transpose_cost(chip, stream.dtype, squares).instructions

    for rows in plan.token_blocks(_tokens(call), lnc, core):
        tiles, loads = ceil_div(rows.size, TILE), 1 if plan.x.buffers >= chunks else len(panels)
        runs = ceil_div(deep, max(1, BANK // rows.size)) + chunks
        norm = (3 * runs + (deep if rows.size >= 64 else 0)) * (call.norm_weight is not None)
        total += loads * (loading(plan.x, rows.size) + norm) + tiles * (12 + 36 * slabs)
        for which, some in panels:
            stream, width = plan.weights[which], some.size * dim
            total += tiles * (ceil_div(width, BANK) * (deep + 2) + 18 + 3 * slabs + some.size)
            total += loading(stream, width)
            total += int(scaling_cost(chip, stream, rows.size, chunks, chunks, 1).instructions)
    return total
