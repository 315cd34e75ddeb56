"""The uses of instructions that our kernels make and AWS's own don't, each in a kernel of its own.

A probe takes a square of 32 in HBM, and gives a tile. cli/probes.py says what it should hold.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .attention.forward_options import turned_mask, widened
from .branches import rarely
from .tiles import (
    BANK,
    can_dma_transpose,
    copy_tile,
    load_tile,
    new_accumulator,
    new_tile,
    spans,
    transpose,
)
from .tiles.multiply import low_half
from .tiles.norm import dot


@nki.jit
def probe_kernel(x: nl.NkiTensor, probe: str, options: tuple) -> nl.NkiTensor:
    """Run the function of this module that `probe` names. Both cores do, and the first stores."""
    result = _copied(globals()[probe](x, *options))
    out = nl.ndarray(result.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    if nl.program_id(0) == 0:
        nisa.dma_copy(dst=out, src=result)
    return out


def converting_load(x: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    return load_tile(x, dtype)


def converting_copy(x: nl.NkiTensor, engine: str) -> nl.NkiTensor:
    return _copied(load_tile(x), nl.bfloat16, engine)


def copied_words(x: nl.NkiTensor) -> nl.NkiTensor:
    return _copied(load_tile(x).view(nl.uint16), nl.uint16, "scalar").view(x.dtype)


def tfloat32_matmul(x: nl.NkiTensor) -> nl.NkiTensor:
    tile, product_psum = load_tile(x, nl.tfloat32), new_accumulator(*x.shape)
    nisa.nc_matmul(dst=product_psum, stationary=tile, moving=tile)
    return product_psum


def tfloat32_copies(x: nl.NkiTensor) -> nl.NkiTensor:
    result = new_tile(x.shape, nl.tfloat32)
    transpose(result, _copied(load_tile(x), nl.tfloat32, "scalar"), "vector")
    return result


def exact_transpose(x: nl.NkiTensor) -> nl.NkiTensor:
    result = new_tile(x.shape, x.dtype)
    transpose(result, load_tile(x))
    return result


def function(x: nl.NkiTensor, name: str) -> nl.NkiTensor:
    result = new_tile(x.shape)
    nisa.activation(dst=result, op=getattr(nl, name), data=load_tile(x))
    return result


def masked_fill(x: nl.NkiTensor) -> nl.NkiTensor:
    tile = load_tile(x)
    nisa.tensor_copy_predicated(dst=tile, src=-8.0, predicate=_is_negative(tile), reverse_pred=True)
    return tile


def masked_maximum(x: nl.NkiTensor) -> nl.NkiTensor:
    tile, row_max, command = load_tile(x), new_tile((x.shape[0], 1)), nisa.reduce_cmd.reset_reduce
    nisa.select_reduce(tile, _is_negative(tile), tile, -8.0, reduce_res=row_max, reduce_cmd=command)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.add, operand0=row_max)
    return tile


def reversed_subtract(x: nl.NkiTensor) -> nl.NkiTensor:
    tile, result = load_tile(x), new_tile(x.shape)
    nisa.scalar_tensor_tensor(result, tile, nl.subtract, 1.0, nl.multiply, tile, reverse0=True)
    nisa.scalar_tensor_tensor(result, tile, nl.multiply, 2.0, nl.subtract, result, reverse1=True)
    return result


def float_bits(x: nl.NkiTensor, kept: int, flipped: int) -> nl.NkiTensor:
    tile, result = load_tile(x), new_tile(x.shape)
    nisa.tensor_scalar(
        dst=result.view(nl.int32),
        data=tile.view(nl.int32),
        op0=nl.bitwise_and,
        operand0=kept,
        op1=nl.bitwise_xor,
        operand1=flipped,
        engine=nisa.engine.vector,
    )
    return result


def float_fields(x: nl.NkiTensor) -> nl.NkiTensor:
    """The exponent's field of x's magnitude, plus its mantissa as a number from 1 to 2."""
    tile, exponents = load_tile(x), new_tile(x.shape, nl.int32)
    bits = tile.view(nl.int32)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.abs, operand0=0.0)
    nisa.tensor_scalar(dst=exponents, data=bits, op0=nl.right_shift, operand0=23)
    nisa.tensor_scalar(bits, bits, nl.bitwise_and, 2**23 - 1, op1=nl.bitwise_or, operand1=127 << 23)
    nisa.tensor_tensor(dst=tile, data1=tile, data2=_copied(exponents), op=nl.add)
    return tile


def gpsimd_multiply(x: nl.NkiTensor) -> nl.NkiTensor:
    tile, result = load_tile(x), new_tile(x.shape)
    nisa.tensor_tensor(
        dst=result, data1=tile, data2=tile, op=nl.multiply, engine=nisa.engine.gpsimd
    )
    return result


def gpsimd_subtract(x: nl.NkiTensor) -> nl.NkiTensor:
    """32 times x, after an offset that float32 couldn't add exactly is added and taken away."""
    whole, offset = new_tile(x.shape, nl.int32), new_tile(x.shape, nl.int32)
    nisa.tensor_scalar(dst=whole, data=load_tile(x), op0=nl.multiply, operand0=32.0)
    nisa.memset(dst=offset, value=2**30)
    for op in (nl.add, nl.subtract):
        nisa.tensor_tensor(dst=whole, data1=whole, data2=offset, op=op, engine=nisa.engine.gpsimd)
    return whole


def multiplied_bits(x: nl.NkiTensor) -> nl.NkiTensor:
    """Twice x. Its bytes are loaded as 16-bit integers, which GpSimd multiplies."""
    tile, twos = load_tile(x, nl.uint16), new_tile(x.shape, nl.uint16)
    nisa.memset(dst=twos, value=2)
    nisa.tensor_tensor(dst=tile, data1=tile, data2=twos, op=nl.multiply, engine=nisa.engine.gpsimd)
    return tile


def paired_bytes(x: nl.NkiTensor) -> nl.NkiTensor:
    """x.T, as attention makes it of a mask. It has no need to on trn1."""
    if not can_dma_transpose(nl.uint16):
        return load_tile(x.permute((1, 0)))
    return widened(turned_mask(x))[0 : x.shape[1], 0]


def summed_product(x: nl.NkiTensor) -> nl.NkiTensor:
    tile, sums = load_tile(x), new_tile((x.shape[0], 1))
    dot(sums, tile, tile)
    return sums


def counted(x: nl.NkiTensor) -> nl.NkiTensor:
    """How many of each row are less than its first."""
    tile, counts = load_tile(x), new_tile((x.shape[0], 1))
    nisa.tensor_scalar_reduce(new_tile(x.shape), tile, nl.less, tile[:, 0:1], nl.add, counts)
    return counts


def not_equal(x: nl.NkiTensor) -> nl.NkiTensor:
    """Where x differs from its magnitude."""
    tile, result = load_tile(x), new_tile(x.shape)
    nisa.tensor_scalar(dst=result, data=tile, op0=nl.abs, operand0=0.0)
    nisa.tensor_tensor(dst=result, data1=tile, data2=result, op=nl.not_equal)
    return result


def scaled_in_psum(x: nl.NkiTensor) -> nl.NkiTensor:
    """x.T @ x, each row of it times the first number in that row of x."""
    tile, product_psum = load_tile(x), new_accumulator(*x.shape)
    nisa.nc_matmul(dst=product_psum, stationary=tile, moving=tile)
    nisa.tensor_scalar(dst=product_psum, data=product_psum, op0=nl.multiply, operand0=tile[:, 0:1])
    return product_psum


def regrouped_rows(x: nl.NkiTensor) -> nl.NkiTensor:
    """Two axes of HBM run down the partitions."""
    tile = new_tile(x.shape)
    nisa.dma_copy(dst=tile, src=x.reshape_dim(0, (4, x.shape[0] // 4)).permute((1, 0, 2)))
    return tile


def partition_maximum(x: nl.NkiTensor) -> nl.NkiTensor:
    result = new_tile((1, x.shape[1]))
    nisa.tensor_partition_reduce(dst=result, op=nl.maximum, data=load_tile(x))
    return result


def two_banks(x: nl.NkiTensor, engine: str) -> nl.NkiTensor:
    """x.T @ x, in every place of two banks that one instruction then reads."""
    tile, banks_psum = load_tile(x), nl.ndarray((x.shape[1], 2 * BANK), nl.float32, nl.psum)
    repeated = tile.expand_dim(1).broadcast(1, BANK // x.shape[1])
    moving = _copied(repeated).flatten_dims(1, 2)
    for bank in spans(0, 2 * BANK, BANK):
        nisa.nc_matmul(dst=banks_psum[:, bank.slice], stationary=tile, moving=moving)
    return _copied(banks_psum, engine=engine)


def shared_bank(x: nl.NkiTensor) -> nl.NkiTensor:
    """x.T @ x, from a matmul for each half of its columns."""
    tile, bank_psum = load_tile(x), new_accumulator(*x.shape)
    for half in spans(0, x.shape[1], x.shape[1] // 2):
        nisa.nc_matmul(dst=bank_psum[:, half.slice], stationary=tile, moving=tile[:, half.slice])
    return bank_psum


def nested_loops(x: nl.NkiTensor) -> nl.NkiTensor:
    """Twice x: of two run-time loops within a third, one has an iteration."""
    tile, flags = load_tile(x), (_flag(0), _flag(1))

    def inner_loops() -> None:
        for flag in flags:
            rarely(flag, lambda: _double(tile), "the probe doubles")

    rarely(flags[1], inner_loops, "the probe doubles")
    return tile


def empty_loop(x: nl.NkiTensor) -> nl.NkiTensor:
    """Twice x, in a run-time loop that has no instructions on the second core."""
    tile = load_tile(x)
    rarely(_flag(1), lambda: None if nl.program_id(0) else _double(tile), "the probe doubles")
    return tile


def nested_barrier(x: nl.NkiTensor) -> nl.NkiTensor:
    """Twice x, which the last core stores and both load, within two run-time loops."""
    tile, shared = load_tile(x), nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    flag, last = _flag(1), nl.num_programs(0) - 1

    def hand_over() -> None:
        if nl.program_id(0) == last:
            _double(tile)
            nisa.dma_copy(dst=shared, src=tile)
        if last:
            nisa.core_barrier(data=shared, cores=(0, 1))
        nisa.dma_copy(dst=tile, src=shared)

    rarely(flag, lambda: rarely(flag, hand_over, "the probe doubles"), "the probe doubles")
    return tile


def low_halves(x: nl.NkiTensor, filler: float) -> nl.NkiTensor:
    """x, where the low half of the bits of a sum of whole numbers is large."""
    tile, sums_psum = load_tile(x), new_accumulator(*x.shape)
    terms = new_tile((2 * x.shape[0], x.shape[1]), x.dtype)
    nisa.memset(dst=terms, value=filler)
    nisa.tensor_scalar(terms[0 : x.shape[0], :], tile, nl.multiply, 64.0)
    nisa.nc_matmul(dst=sums_psum, stationary=terms, moving=terms)
    nisa.scalar_tensor_tensor(
        tile, low_half(sums_psum), nl.greater_equal, 2.0**15, nl.multiply, tile
    )
    return tile


def running_sums(x: nl.NkiTensor) -> nl.NkiTensor:
    """A scan that starts from a number."""
    tile, sums = load_tile(x), new_tile(x.shape)
    nisa.tensor_tensor_scan(sums, tile, tile, 0.0, nl.add, nl.add)
    return sums


def scalar_offset(x: nl.NkiTensor) -> nl.NkiTensor:
    """The lower half, at an offset that is worked out from a scalar."""
    return load_tile(x[nl.ds(_scalar(2) * (x.shape[0] // 4), x.shape[0] // 2)])


def offset_transposes(x: nl.NkiTensor) -> nl.NkiTensor:
    """x.T, by halves: one is gathered, and one lies at a scalar offset. trn1 uses neither."""
    if not can_dma_transpose(x.dtype):
        return exact_transpose(x)
    half, tile = x.shape[0] // 2, new_tile(x.shape, x.dtype)
    ids = new_tile((half, 1), nl.uint32)
    nisa.iota(dst=ids, pattern=[[0, 1]], offset=0, channel_multiplier=1)
    skip = nisa.oob_mode.skip
    nisa.dma_transpose(dst=tile[:, 0:half], src=x.vector_select(0, ids), oob_mode=skip)
    for start in (half, x.shape[0]):  # The second is out of bounds.
        nisa.dma_transpose(dst=tile[:, half:], src=x[nl.ds(_scalar(start), half)], oob_mode=skip)
    return tile


def batched_gather(x: nl.NkiTensor) -> nl.NkiTensor:
    """x as 256 rows, by an index that counts down its two columns. trn1 doesn't use it."""
    rows, tile = x.reshape((256, 4)), new_tile((128, 2, 4))
    if nisa.get_nc_version() < nisa.nc_version.gen3:
        return load_tile(rows.reshape((128, 8)))
    ids = new_tile((128, 2), nl.int32)
    nisa.iota(dst=ids, pattern=[[128, 2]], offset=0, channel_multiplier=1)
    nisa.dma_copy(dst=tile, src=rows.ap([[4, 256], [1, 4]], vector_offset=ids))
    return tile.flatten_dims(1, 2)


def skipped_sums(x: nl.NkiTensor) -> nl.NkiTensor:
    """The DMA adds rows to a copy of x, and those to a tile. It leaves the first row out."""
    tile, ids = load_tile(x), new_tile((x.shape[0], 1), nl.int32)
    sums = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.private_hbm)
    nisa.dma_copy(dst=sums, src=tile)
    nisa.iota(dst=ids, pattern=[[0, 1]], offset=-1, channel_multiplier=1)
    rows = sums.ap([[x.shape[1], x.shape[0]], [1, x.shape[1]]], vector_offset=ids)
    nisa.dma_compute(rows, [rows, tile], nl.add, oob_mode=nisa.oob_mode.skip)
    nisa.dma_compute(tile, [tile, rows], nl.add, oob_mode=nisa.oob_mode.skip)
    return tile


def _flag(value: int) -> nl.NkiTensor:
    tile = new_tile((1, 1), nl.int32)
    nisa.memset(dst=tile, value=value)
    return tile


def _scalar(value: int) -> Any:
    return nisa.scalar_load(_flag(value))


def _double(tile: nl.NkiTensor) -> None:
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=2.0)


def _is_negative(tile: nl.NkiTensor) -> nl.NkiTensor:
    flags = new_tile(tile.shape, nl.uint8)
    nisa.tensor_scalar(dst=flags, data=tile, op0=nl.less, operand0=0.0)
    return flags


def _copied(src: nl.NkiTensor, dtype: str = nl.float32, engine: str = "vector") -> nl.NkiTensor:
    tile = new_tile(src.shape, dtype)
    copy_tile(tile, src, engine)
    return tile
