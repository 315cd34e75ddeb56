"""Flash attention, forward: out = softmax(mask(scores of q @ k.T + bias)) @ v.

Softmax subtracts each row's maximum only to keep exp in range, and finding it is slower than both
matmuls. bfloat16 has float32's range, so this kernel does without, and checks afterwards:

    for each block of queries:                  # of all the heads that share a key head
        for each block of keys that it sees:
            for each step:                      # up to 768 keys by 256 queries
                scores = k @ q.T                tensor
                p = exp(scores)                 scalar, straight from PSUM
                p = 0 where it is hidden        GpSimd for the band, vector for data
                totals += p.T @ [v, 1]          tensor; the ones make the row sums
        out = totals / row sums                 vector
    for each part whose totals left the range:  # usually none; see forward_guard.py
        compute it again with the true maximum  # see exact.py

Keys lie on the partitions, so p is the second matmul's operand as it stands. The loops are
flattened into one list of steps, and each stage works on another step, so no engine waits.

This file has the arithmetic. forward_schedule.py lists the steps, forward_memory.py keeps their
blocks on chip, forward_tensors.py moves those, and forward_options.py has bias, masks and dropout.
"""

from __future__ import annotations

from functools import partial
from itertools import product

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import TILE, Span, ceil_div, round_up, share, span
from ..tiles import copy_tile, new_accumulator, new_tile
from ..tiles.softmax import row_statistics
from .exact import attend_exactly
from .forward_guard import Guard, as_max_and_sum
from .forward_memory import Memory
from .forward_schedule import Step, query_blocks, schedule
from .forward_tensors import Block, Tensors
from .records import Diagonals, ForwardLaunch
from .scores import Mask


@nki.jit
def attention_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    bias: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    q_ids: nl.NkiTensor | None,
    k_ids: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
    signs: nl.NkiTensor | None,
    q_codes: nl.NkiTensor | None,
    k_codes: nl.NkiTensor | None,
    launch: ForwardLaunch,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """The output, and the rows' statistics if the launch asks for them."""
    hbm = Tensors(launch, q, k, v, bias, mask, q_ids, k_ids, sinks, (signs, q_codes, k_codes))
    blocks = query_blocks(hbm)
    if launch.exact:
        attend_exactly(hbm, blocks)
    else:
        parts = [blocks[share(len(blocks), launch.parts, n).slice] for n in range(launch.parts)]
        guard = Guard(len(parts), hbm.keys)
        attend(hbm, blocks, guard, {block: n for n, part in enumerate(parts) for block in part})
        guard.recompute([partial(attend_exactly, hbm, part) for part in parts])
    return (hbm.result, hbm.lse) if launch.statistics else hbm.result


def attend(hbm: Tensors, blocks: list[Block], guard: Guard, part_of: dict[Block, int]) -> None:
    """Each stage has its lag: how many steps it runs behind the first matmul."""
    steps = schedule(hbm, blocks)
    memory = Memory(hbm, steps)

    def finish(step: Step) -> None:
        if step.closes_keys:
            add_to_totals(memory, step)
        if step.finished_heads:
            divide(memory, step, step.finished_heads, guard)
        if step.closes_queries:
            store(memory, step.queries, guard, part_of[step.queries])
        for values in memory.new_values(step):
            guard.watch(values)

    run_pipeline(
        steps,
        (-2, memory.load_ahead),
        (0, memory.load_next_blocks),
        (0, partial(multiply, memory)),
        (1, partial(weigh, memory)),
        (2, partial(hide, memory)),
        (3, partial(gather, memory)),
        (3, finish),
    )


def multiply(memory: Memory, step: Step) -> None:
    """k @ q.T in PSUM, as (keys of a tile, tiles, queries)."""
    q_t, k_t, tiles = memory.q_t(step), memory.k_t(step), ceil_div(step.seen.size, TILE)
    # Every step takes the same banks, so two alternate. No matmul may straddle two.
    banks = new_accumulator(TILE, memory.launch.squares * TILE)
    banks = banks.reshape_dim(1, (-1, round_up(step.rows.size, TILE)))
    step.products = banks[:, 0:tiles, 0 : step.rows.size]
    for tile in range(tiles):
        nisa.nc_matmul(step.products[:, tile], k_t[:, nl.ds(tile * TILE, TILE)], moving=q_t)


def weigh(memory: Memory, step: Step) -> None:
    """p = exp(scores), times a constant that centres it in float32's range."""
    scores, factor = memory.options.scores(step)  # With no cap or bias, the products and the scale.
    step.p = new_tile(scores.shape, nl.bfloat16)
    nisa.activation(dst=step.p, op=nl.exp, data=scores, scale=factor, bias=memory.headroom)


def hide(memory: Memory, step: Step) -> None:
    """Zero the weights that masks hide. Those that are dropped still count in the row sums."""
    band = memory.launch.band
    memory.options.mask(step)
    if band.cuts(step.rows, step.seen):
        turned = Diagonals(-band.high, -band.low)
        for keys, rows in step.squares(band):
            Mask(turned, keys, rows).apply(step.square(step.p, keys, rows), 0.0)
    step.kept = memory.options.dropped(step)


def gather(memory: Memory, step: Step) -> None:
    """Add p.T @ [v, 1] to a sum in PSUM for each tile of queries."""
    v, v_dim = memory.v(step), memory.hbm.v_dim
    terms = [(step.p, span(0, v_dim + 1))]
    if step.kept is not step.p:  # The row sums then take a matmul of their own.
        terms = [(step.kept, span(0, v_dim)), (step.p, span(v_dim, v_dim + 1))]
    for keys, rows in step.squares(memory.launch.band):
        values = v[0 : keys.size, step.keys.tiles_of(keys).start]
        if rows not in step.sums:
            step.sums[rows] = [(at, new_accumulator(rows.size, at.size)) for _, at in terms]
        for (p, _), (columns, sum_psum) in zip(terms, step.sums[rows], strict=True):
            nisa.nc_matmul(sum_psum, step.square(p, keys, rows), values[:, columns.slice])


def add_to_totals(memory: Memory, step: Step) -> None:
    """Take the sums over a block of keys out of PSUM. With no maximum, nothing is rescaled."""
    totals = memory.queries(step.queries).totals
    for rows, sums in step.sums.items():
        seen = memory.launch.band.to_visit(rows, memory.hbm.keys)
        tile = step.queries.tiles_of(rows).start
        for columns, sum_psum in sums:
            total = totals[0 : rows.size, step.head, tile, columns.slice]
            if seen.start >= step.keys.tokens.start:
                copy_tile(total, sum_psum, memory.launch.copier)
            else:
                nisa.tensor_tensor(dst=total, data1=total, data2=sum_psum, op=nl.add)


def divide(memory: Memory, step: Step, heads: Span, guard: Guard) -> None:
    """The outputs of rows that have seen all their keys, as (rows, heads, tiles, v_dim)."""
    held, tiles = memory.queries(step.queries), step.queries.tiles_of(step.rows)
    totals, out, least = (
        x[:, heads.slice, tiles.slice] for x in (held.totals, held.out, held.least)
    )
    v_dim, inverse = memory.hbm.v_dim, new_tile(least.shape)
    row_sum = totals[:, :, :, v_dim]
    if held.sinks is not None:
        sinks = held.sinks[:, heads.slice].expand_dim(2).broadcast(2, tiles.size)
        nisa.tensor_tensor(dst=row_sum, data1=row_sum, data2=sinks, op=nl.add)
    memory.options.excuse_empty(step, heads, row_sum)
    nisa.reciprocal(dst=inverse, data=row_sum)
    if memory.options.gain != 1:
        nisa.tensor_scalar(inverse, inverse, nl.multiply, memory.options.gain)
    for place in product(range(heads.size), range(tiles.size)):
        total, factor = totals[:, *place, 0:v_dim], inverse.expand_dim(3)[:, *place]
        if memory.launch.divider == "scalar":
            nisa.activation(dst=out[:, *place], op=nl.copy, data=total, scale=factor)
        else:
            nisa.tensor_scalar(dst=out[:, *place], data=total, op0=nl.multiply, operand0=factor)
    guard.measure(totals, least)


def store(memory: Memory, block: Block, guard: Guard, part: int) -> None:
    hbm, held = memory.hbm, memory.queries(block)
    row_sum = held.totals[:, :, :, hbm.v_dim]
    hbm.store_out(block, held.out)
    guard.count(part, row_sum, held.least)
    if form := memory.launch.statistics:
        state = as_max_and_sum(row_sum, memory.options.empty(block))
        hbm.store_statistics(block, row_statistics(*state, form))
