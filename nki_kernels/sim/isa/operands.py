"""The rules that the operands of all compute instructions keep."""

from collections.abc import Collection
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from ..core import Core, running
from ..faults import breach, refuse
from ..names import ON_CHIP, PSUM, SBUF, MemoryRegion, engine
from ..numerics import INTEGERS, ITEMSIZE, Operator
from ..tensor import MAX_DIMS, NkiTensor
from ..trace import Instruction

REACH = {"tensor": ON_CHIP, "vector": ON_CHIP, "scalar": ON_CHIP, "gpsimd": (SBUF,)}
"""The memories that each engine can read and write."""

ROWS_FROM = {0: 128, 32: 32, 64: 64, 96: 32}
"""Where a compute operand may start, and how many partitions it may then have."""

MAX_RANK = {
    **dict.fromkeys(("activate2", "scalar_tensor_tensor", "tensor_tensor_scan"), 3),
    **dict.fromkeys(("activation", "exponential", "nc_matmul", "tensor_copy_predicated"), 4),
    **dict.fromkeys(("tensor_scalar", "tensor_scalar_cumulative", "tensor_scalar_reduce"), 4),
    "tensor_tensor": 4,
}
"""The instructions whose operands have fewer dimensions than a view can."""

FLOAT32 = ("float32",)
GENERATIONS = {2: "trn1", 3: "trn2", 4: "trn3"}

_Enum = TypeVar("_Enum", bound=Enum)


def since(generation: int, what: str = "it") -> Core:
    """The running core, which must be of this generation or later."""
    core = running()
    if core.chip.generation < generation:
        breach(
            "chip-generation",
            f"{what} needs {GENERATIONS[generation]} or later, not {core.chip.name}",
        )
    return core


def member(kind: type[_Enum], value: Any, *allowed: str) -> _Enum:
    """An argument as a member of its enum, which must be one of those `allowed`, if any are."""
    if type(value) is kind and (not allowed or value._name_ in allowed):
        return value
    owner = f"{'nl' if kind is MemoryRegion else 'nisa'}.{kind.__name__}"
    if type(value) in (str, int):
        for each in kind:
            if value in (each.name, each.value):
                breach("enum-literal", f"write {owner}.{each.name}, not {value!r}")
                value = each
    if not isinstance(value, kind) or (allowed and value.name not in allowed):
        choices = ", ".join(allowed or kind.__members__)
        refuse(f"{kind.__name__} must be one of {owner}'s {choices}, not {value}")
    return value


def require(buffers: Collection[MemoryRegion], **operands: Any) -> None:
    """Each operand is a tensor in one of these memories."""
    for role, operand in operands.items():
        if not isinstance(operand, NkiTensor) or operand.buffer not in buffers:
            places = " or ".join(buffer.name for buffer in buffers)
            refuse(f"{role} must be a tensor in {places}, not {operand!r}")


def of_dtype(dtypes: Collection[str], **tiles: NkiTensor) -> None:
    for role, tile in tiles.items():
        if tile.dtype not in dtypes:
            breach("operand-dtype", f"{role} ({tile}) must be {' or '.join(sorted(dtypes))}")


def of_rank(most: int, **tiles: NkiTensor) -> None:
    for role, tile in tiles.items():
        if len(tile.shape) > most:
            problem = f"{role} ({tile}) has more than {most} dimensions"
            breach("operand-rank", f"{problem}: reshape it, or take one slice at a time")


def of_kind(dst: NkiTensor, role: str, number: Any) -> None:
    """A number that is written as it is: an integer for a tile of integers."""
    if not isinstance(number, int | float | np.number):
        refuse(f"{role} must be a compile-time number, not {number!r}")
    if dst.dtype in INTEGERS and not isinstance(number, int | np.integer):
        rule = "number-kind" if float(number).is_integer() else "operand-dtype"
        breach(rule, f"{role} must be an integer for dst ({dst}), not {number!r}")


def same_size(dst: NkiTensor, **inputs: Any) -> None:
    """Each input has the partitions of `dst`, and as many elements in each."""
    require(ON_CHIP, dst=dst, **inputs)
    for role, tile in inputs.items():
        if tile.shape != dst.shape and (tile.shape[0] != dst.shape[0] or tile.size != dst.size):
            refuse(f"{role} ({tile}) doesn't match dst ({dst}), and nothing broadcasts")


def row_length(tile: NkiTensor) -> int:
    return tile.size // tile.shape[0]


def with_rows(like: NkiTensor, length: int, **tiles: Any) -> None:
    """Each tile has the partitions of `like`, and `length` elements in each."""
    require(ON_CHIP, **tiles)
    for role, tile in tiles.items():
        if tile.shape[0] != like.shape[0] or row_length(tile) != length:
            refuse(f"{role} ({tile}) must have shape ({like.shape[0]}, {length})")


def per_row(data: NkiTensor, dtypes: Collection[str] | None, **operands: Any) -> dict[str, Any]:
    """Of operands that are a number or one value for each partition, those that are tiles."""
    tiles = {}
    for role, operand in operands.items():
        if isinstance(operand, NkiTensor):
            if not operand.size == operand.shape[0] == data.shape[0]:
                refuse(f"{role} ({operand}) must have shape ({data.shape[0]}, 1)")
            if dtypes and operand.dtype not in dtypes:
                of_dtype(dtypes, **{role: operand})
            tiles[role] = operand
        elif operand is not None and not hasattr(operand, "__float__"):
            refuse(f"{role} must be a number or a tile, not {operand!r}")
    return tiles


def not_both_in_psum(**inputs: NkiTensor) -> None:
    if all(tile.buffer is PSUM for tile in inputs.values()):
        breach("both-in-psum", f"{' and '.join(inputs)} can't both be in PSUM")


def operator_name(role: str, op: Any, *tables: Collection[str]) -> str:
    """The name of an operator, which one of the tables must have."""
    if isinstance(op, Operator):
        for table in tables:
            if op.name in table:
                return op.name
        if op.name in ("divide", "mod", "fmod"):
            refuse(f"{role}: the chip has no {op.name}; multiply by a reciprocal")
    refuse(f"{role} can't be {op!r}")


def engine_name(requested: engine, *allowed: str) -> str:
    """The engine that was asked for, or the first that can run the instruction."""
    requested = member(engine, requested)
    if requested is engine.unknown:
        return allowed[0]
    if requested.name not in allowed:
        refuse(f"engine must be {' or '.join(allowed)} here, not {requested}")
    return requested.name


def skips_partitions(tile: NkiTensor) -> bool:
    row = tile.storage.allocation.nbytes
    return tile.shape[0] > 1 and tile.strides[0] * ITEMSIZE[tile.dtype] != row


def compute(
    core: Core,
    name: str,
    unit: str,
    writes: dict[str, NkiTensor],
    reads: dict[str, NkiTensor],
    detail: str = "",
    tile: tuple[int, ...] | None = None,
) -> Instruction:
    """Issue an instruction on a compute engine, whose operands it must be able to reach."""
    instruction, reach = core.issue(name, unit, writes, reads, detail, tile), REACH[unit]
    of_rank(MAX_RANK.get(name, MAX_DIMS), **writes, **reads)
    for region in instruction.writes + instruction.reads:
        from_zero = region.partition_bits == (1 << region.partitions) - 1
        if region.buffer not in reach or not from_zero or region.dtype == "int64":
            _check_places(instruction, writes, reads)
            break
    return instruction


def _check_places(
    instruction: Instruction, written: dict[str, NkiTensor], read: dict[str, NkiTensor]
) -> None:
    for role, tile in (written | read).items():
        if tile.buffer not in REACH[instruction.engine]:
            breach("engine-reach", f"the {instruction.engine} engine can't reach {role} ({tile})")
        if tile.dtype == "int64":
            breach("operand-dtype", f"only DMA and scalars take {role} ({tile})")
        if skips_partitions(tile):
            breach("partition-start", f"{role} ({tile}) must use consecutive partitions")
    inputs = list(zip(read, instruction.reads, strict=False))
    for role, region in [*zip(written, instruction.writes, strict=True), *inputs]:
        if region.partitions > ROWS_FROM.get(region.first_partition, 0):
            breach(
                "partition-start",
                f"{role} starts at partition {region.first_partition} with {region.partitions} "
                "rows: start at 0, at 64 with up to 64 rows, or at 32 or 96 with up to 32",
            )
    starts = {role: region.first_partition for role, region in inputs if region.buffer is SBUF}
    if len(set(starts.values())) > 1:
        breach("input-partitions", f"its SBUF inputs start at different partitions: {starts}")
