"""Integers that are known only at run time, and the indices made of them."""

from dataclasses import dataclass
from typing import Any, NoReturn

from .faults import refuse


@dataclass(eq=False, repr=False)
class Register:
    value: int | None
    """None where a trace of shapes can't tell."""
    dtype: str = "int32"
    tiles: tuple[Any, ...] = ()
    """The tiles through which it was loaded. What uses it reads them, and so waits for it."""
    born_in: Any = None
    """For a scalar that a loop's body made: the iteration, with which it ends."""

    def __repr__(self) -> str:
        return f"a run-time {self.dtype}"

    def __index__(self) -> NoReturn:
        refuse(f"{self} has no value while the kernel is traced: use nl.fori_loop or nl.ds")


@dataclass(frozen=True)
class DynamicSlice:
    """`nl.ds` at a start that is a register, or a tile of one element."""

    start: Any
    size: int
