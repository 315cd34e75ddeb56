"""The registers in which the vector and scalar engines reduce rows across instructions."""

from typing import Any

import numpy as np

from ...chips import PARTITIONS
from ..core import Core
from ..faults import breach, refuse
from ..names import reduce_cmd
from ..numerics import BINARY, F32, REDUCTIONS
from ..tensor import NkiTensor
from ..values import read, write

WITHOUT_LOAD = ("idle", "reset", "reduce", "reset_reduce")
WITHOUT_IDLE = ("reduce", "reset_reduce", "load_reduce")
_FOLDS = REDUCTIONS | {
    "abs_max": (np.frompyfunc(BINARY["abs_max"], 2, 1), 0.0),
    "abs_min": (np.frompyfunc(BINARY["abs_min"], 2, 1), np.inf),
}


def check_initial(command: reduce_cmd, role: str, given: bool) -> None:
    if (command is reduce_cmd.load_reduce) != given:
        refuse(f"{role} and reduce_cmd.load_reduce go together")


def accumulator(
    core: Core, unit: str, rows: int, op: str, command: reduce_cmd, initial: Any = None
) -> np.ndarray:
    """The engine's registers, (rows, 1), as `command` has them before anything is folded in."""
    now = len(core.program.instructions)
    continues = command in (reduce_cmd.reduce, reduce_cmd.idle)
    if unit not in core.accumulators:
        core.accumulators[unit] = np.full((PARTITIONS, 1), np.nan, F32)
        if continues:
            problem = f"the {unit} engine's accumulator holds leftovers: start with reset_reduce"
            breach("stale-accumulator", problem)
    elif continues and core.accumulated_at[unit] != now - 1 and not core.in_order:
        problem = f"the {unit} engine's accumulator is carried across other instructions"
        breach("carried-accumulator", f"{problem}, which may be reordered: keep it in a tile")
    core.accumulated_at[unit] = now
    registers = core.accumulators[unit][:rows]
    if command in (reduce_cmd.reset, reduce_cmd.reset_reduce):
        registers[...] = _FOLDS[op][1]
    elif command is reduce_cmd.load_reduce:
        registers[...] = read(initial)
    return registers


def reduce_into(
    core: Core,
    unit: str,
    values: np.ndarray,
    op: str,
    command: reduce_cmd,
    result: NkiTensor | None,
    initial: Any = None,
    negate: bool = False,
) -> None:
    """Fold each row of `values` into the engine's accumulator, and read that into `result`."""
    if command is reduce_cmd.idle:
        if unit == "vector":
            # Unlike the scalar engine, it may change its registers even when told to idle.
            core.accumulators.pop(unit, None)
        if result is None:
            return
    registers = accumulator(core, unit, len(values), op, command, initial)
    if command not in (reduce_cmd.idle, reduce_cmd.reset):
        function = _FOLDS[op][0]
        registers[...] = function(registers, function.reduce(values, axis=1, keepdims=True))
    if result is not None:
        write(result, -registers if negate else registers)
