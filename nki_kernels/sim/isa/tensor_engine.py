"""The tensor engine: matmuls, and transposes through it."""

import numpy as np

from ...chips import MAX_STATIONARY, PSUM_BANK_BYTES
from .. import names
from ..core import Core, running
from ..faults import breach, refuse
from ..footprint import region_of
from ..inexact import double_row_product
from ..memory import Region
from ..names import HBM, ON_CHIP, PSUM, SBUF, matmul_perf_mode
from ..numerics import F32, FLOAT8, INTEGERS, rounded
from ..tensor import NkiTensor
from ..trace import Instruction
from ..values import elements, read, rows, write
from .accumulation import accumulates
from .operands import compute, engine_name, member, of_rank, require, row_length, since

_WIDE = ("float32", "tfloat32")
MAX_VECTOR_TRANSPOSE = 32


def nc_matmul(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: tuple[int, ...] = (),
    tile_size: tuple[int, ...] = (),
    perf_mode: matmul_perf_mode = matmul_perf_mode.none,
    name: str | None = None,
) -> None:
    """dst (+)= stationary.T @ moving, summed over the partitions in float32."""
    core = running()
    require((PSUM,), dst=dst)
    require((SBUF,), stationary=stationary, moving=moving)
    perf_mode = member(matmul_perf_mode, perf_mode)
    pairs = 2 if perf_mode is matmul_perf_mode.double_row else 1
    kind = (dst.shape, stationary.shape, moving.shape, dst.dtype, stationary.dtype, moving.dtype)
    if (kind, perf_mode, is_transpose) not in core.legal_matmuls:
        _check_dtypes(core, dst, stationary, moving, pairs, is_transpose)
        _check_shapes(dst, stationary, moving, pairs)
        core.legal_matmuls.add((kind, perf_mode, is_transpose))
    if stationary.indirection or moving.indirection:
        problem = "a run-time offset is reported to fail on a matmul's input"
        breach("offset-operand", f"{problem}: go through tensor_copy")
    if tile_size or tile_position:
        _check_tiling(stationary, pairs, tile_position, tile_size)
    region = region_of(dst)
    _check_banks(core, dst, region)
    adds = not core.loops.rehearsing and accumulates(core, dst, region, accumulate)
    detail = "transpose" if is_transpose else ""
    inputs = {"moving": moving, "stationary": stationary}
    tiling = (*tile_position, *tile_size) or None
    compute(core, "nc_matmul", "tensor", {"dst": dst}, inputs, detail, tiling)
    if not core.values:
        return
    if is_transpose and core.chip.generation >= 3:
        product = read(stationary).T
    elif pairs == 2 and core.machine.inexact and core.chip.generation >= 4:
        product = double_row_product(_contracted(stationary, 2), _contracted(moving, 2))
    else:
        product = _product(core, _contracted(stationary, pairs), _contracted(moving, pairs))
    if adds and dst.dtype == "float32":
        elements(dst)[...] += product.reshape(dst.shape)
    else:
        write(dst, read(dst) + product if adds else product)


def _product(core: Core, stationary: np.ndarray, moving: np.ndarray) -> np.ndarray:
    overflows: list[str] = []
    with np.errstate(over="call", call=lambda kind, _: overflows.append(kind)):
        product = stationary.T @ moving
    # Data may overflow anywhere. What is suspect is a kernel's own constant made to do so.
    instructions = core.program.instructions
    if overflows and instructions[-1].site not in core.overflowed and np.isinf(product).any():
        core.overflowed.add(instructions[-1].site)
        if not all(_comes_from_hbm(region, instructions) for region in instructions[-1].reads):
            breach(
                "matmul-overflow",
                "it overflows on a constant, and a chip may give NaN or a finite sum",
            )
    return product


def _comes_from_hbm(region: Region, instructions: list[Instruction]) -> bool:
    tiles = {region.home}
    for instruction in reversed(instructions):
        if any(written.home in tiles for written in instruction.writes):
            if any(each.buffer in HBM for each in instruction.reads):
                return True
            tiles.update(each.home for each in instruction.reads)
    return False


def _contracted(tile: NkiTensor, pairs: int) -> np.ndarray:
    values = rounded(read(tile), "tfloat32") if tile.dtype == "tfloat32" else read(tile)
    return values.reshape(tile.shape[0] * pairs, -1)


def _check_dtypes(
    core: Core, dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, pairs: int, moves: bool
) -> None:
    both = {stationary.dtype, moving.dtype}
    if not both.isdisjoint(INTEGERS) and not moves:
        breach(
            "operand-dtype",
            f"there is no integer matmul: stationary is {stationary}, moving {moving}",
        )
    if (stationary.dtype in _WIDE) != (moving.dtype in _WIDE) or both == {
        "float8_e4m3",
        "float8_e4m3fn",
    }:
        breach(
            "operand-dtype",
            f"stationary ({stationary}) and moving ({moving}) have dtypes that don't multiply",
        )
    if pairs == 2:
        since(3, "double_row")
        if moves:
            refuse("double_row can't be combined with is_transpose")
        if not both <= FLOAT8:
            breach(
                "operand-dtype",
                f"double_row takes fp8, not stationary ({stationary}) and moving ({moving})",
            )
    if moves:
        _check_transposed_dtype(core, dst, stationary)
    elif dst.dtype != "float32" and (dst.dtype != "bfloat16" or core.chip.generation < 4):
        breach("operand-dtype", f"dst ({dst}) must be float32 on {core.chip.name}")


def _check_shapes(dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, pairs: int) -> None:
    if moving.shape[0] != stationary.shape[0]:
        refuse(f"stationary ({stationary}) and moving ({moving}) differ in their partitions")
    if pairs == 2 and not stationary.shape[1] == moving.shape[1] == 2:
        refuse(f"double_row needs (partitions, 2, columns), not {stationary} and {moving}")
    height, width = row_length(stationary) // pairs, row_length(moving) // pairs
    if height > MAX_STATIONARY:
        refuse(f"stationary ({stationary}) has more than {MAX_STATIONARY} columns")
    if dst.shape[0] != height or dst.size != height * width:
        refuse(f"dst ({dst}) must hold the product's {height} x {width} elements")


def _check_tiling(
    stationary: NkiTensor, pairs: int, position: tuple[int, ...], size: tuple[int, ...]
) -> None:
    if len(position) != 2 or len(size) != 2:
        refuse("tile_position and tile_size must both be (rows, columns)")
    if size[0] == 32:
        since(3, "a tile_size of 32 rows")
    if pairs == 2 and size[1] != MAX_STATIONARY:
        refuse(f"double_row can't be combined with the column tiling of tile_size {size}")
    extents = (stationary.shape[0], row_length(stationary) // pairs)
    for start, length, extent in zip(position, size, extents, strict=True):
        if length not in (32, 64, 128) or start % length or start >= 128 or extent > length:
            refuse(f"stationary ({stationary}) doesn't fit a tile of {size} at {position}")


def _check_banks(core: Core, dst: NkiTensor, region: Region) -> None:
    if core.chip.generation < 4:
        if region.low // PSUM_BANK_BYTES != (region.high - 1) // PSUM_BANK_BYTES:
            breach(
                "psum-bank", f"dst ({dst}) must lie within one PSUM bank of {PSUM_BANK_BYTES} bytes"
            )
        if region.elements > 512:
            breach("psum-bank", f"dst ({dst}) has more than 512 columns")


def _check_transposed_dtype(core: Core, dst: NkiTensor, data: NkiTensor) -> None:
    expected = data.dtype if core.chip.generation >= 3 else "float32"
    if dst.dtype != expected:
        breach(
            "operand-dtype",
            f"dst ({dst}) must be {expected} for {data.dtype} data on {core.chip.name}",
        )
    if dst.dtype in FLOAT8 and dst.shape[-1] > 1 and dst.strides[-1] != 2:
        breach("operand-dtype", f"fp8 lands in 16-bit elements: dst ({dst}) must have a step of 2")


def nc_transpose(
    dst: NkiTensor,
    data: NkiTensor,
    engine: names.engine = names.engine.unknown,
    name: str | None = None,
) -> None:
    """Swap the partitions of `data` with its flattened free dimensions."""
    core = running()
    require(ON_CHIP, dst=dst, data=data)
    height, width = data.shape[0], row_length(data)
    if dst.shape[0] != width or dst.size != data.size:
        refuse(f"dst ({dst}) must hold data ({data}) as {width} x {height}")
    through_psum = dst.buffer is PSUM and data.buffer is SBUF
    unit = engine_name(engine, *(("tensor", "vector") if through_psum else ("vector",)))
    of_rank(2, dst=dst)
    if unit == "tensor":
        of_rank(4, data=data)
        _check_transposed_dtype(core, dst, data)
        _check_banks(core, dst, region_of(dst))
    elif max(height, width) > MAX_VECTOR_TRANSPOSE or dst.dtype != data.dtype:
        refuse(
            f"the vector engine transposes up to 32 x 32 within one dtype, not {data} to {dst}; "
            "the tensor engine goes from SBUF to PSUM"
        )
    compute(core, "nc_transpose", unit, {"dst": dst}, {"data": data}, "transpose")
    if not core.values:
        return
    if unit == "tensor" and core.chip.generation < 3:
        # A real matmul with the identity, so that NaN and infinity spread.
        write(dst, read(data).T @ np.eye(height, dtype=F32))
    else:
        write(dst, rows(data).T)
