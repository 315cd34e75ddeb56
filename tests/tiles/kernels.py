"""Small kernels made of the tile layer alone, as a user would write them."""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from nki_kernels.kernels import tiles


@nki.jit
def copy(x):
    rows, columns = x.shape
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine = tiles.core_share(rows)
    pieces = tiles.spans(mine.start, mine.stop, 200)
    ring = tiles.new_ring(2, 200, columns, x.dtype)
    for turn in range(len(pieces)):
        piece = pieces[turn]
        tiles.load_block(tiles.slot(ring, turn), x[piece.start : piece.stop, :])
        tiles.store_block(out[piece.start : piece.stop, :], tiles.slot(ring, turn))
    return out


@nki.jit
def transpose(x, dtype, engine):
    rows, columns = x.shape
    out = nl.ndarray((columns, rows), dtype=dtype, buffer=nl.shared_hbm)
    block = tiles.new_block(columns, rows, dtype)
    tiles.load_block_transposed(block, x, engine)
    tiles.store_block(out, block)
    return out


@nki.jit
def swap_ends(x, engine, carrier):
    shape = (x.shape[-1], *x.shape[1:-1], x.shape[0])
    out = nl.ndarray(shape, dtype=x.dtype, buffer=nl.shared_hbm)
    src, dst = tiles.new_tile(x.shape, x.dtype), tiles.new_tile(shape, x.dtype)
    nisa.dma_copy(dst=src, src=x)
    tiles.transpose(dst, src, engine, tiles.alternating, carrier=carrier)
    nisa.dma_copy(dst=out, src=dst)
    return out


@nki.jit
def transpose_even_columns(x):
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    src, dst = tiles.new_tile(x.shape, x.dtype), tiles.new_tile(x.shape, x.dtype)
    nisa.dma_copy(dst=src, src=x)
    tiles.copy_tile(dst, src)
    tiles.transpose_tile(dst[:, 0::2], src[:, 0::2])
    nisa.dma_copy(dst=out, src=dst)
    return out


@nki.jit
def transpose_each(x, dtype):
    count, rows, columns = x.shape
    out = nl.ndarray((count, columns, rows), dtype=dtype, buffer=nl.shared_hbm)
    stack = tiles.new_stack(count, columns, rows, dtype)
    tiles.load_stack_transposed(stack, x)
    tiles.store_stack(out, stack)
    return out


@nki.jit
def side_by_side(x):
    count, rows, columns = x.shape
    joined = nl.ndarray((rows, count * columns), dtype=x.dtype, buffer=nl.shared_hbm)
    apart = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    block = tiles.new_block(rows, count * columns, x.dtype)
    tiles.load_stack(block, x)
    tiles.store_block(joined, block)
    tiles.store_stack(apart, block)
    return joined, apart


@nki.jit
def twice_the_gram_matrix(x):
    depth, columns = x.shape
    out = nl.ndarray((columns, columns), dtype=nl.float32, buffer=nl.shared_hbm)
    block = tiles.new_block(depth, columns, x.dtype)
    tiles.load_block(block, x)
    sum_psum = tiles.new_accumulator(columns, columns)
    tiles.block_matmul(sum_psum, block, block, depth)
    tiles.block_matmul(sum_psum, block, block, depth, accumulate=True)
    result = tiles.new_block(columns, columns, nl.float32)
    tiles.copy_tile(tiles.tile_of(result, 0, columns), sum_psum, "scalar")
    tiles.store_block(out, result)
    return out
