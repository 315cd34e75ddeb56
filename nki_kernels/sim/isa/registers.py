"""The registers and scalars, which hold run-time loop bounds and offsets."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ..core import running
from ..faults import breach, caller, refuse
from ..indices import Register
from ..language import ndarray
from ..looping import iterations
from ..names import HBM, SBUF
from ..tensor import NkiTensor
from ..values import elements, rows, write
from .dma import dma_copy
from .operands import of_dtype, require

_SCALAR_DTYPES = ("int32", "int64")
_COMPARISON = "comparison, which can't be used"


@dataclass(eq=False, repr=False)
class VirtualRegister(Register):
    frozen: bool = False
    """The index of a loop can't be written."""
    _loop: Iterator[int | None] | None = None

    def __bool__(self) -> bool:
        """The old parser's `while register:`."""
        if self._loop is None:
            breach("old-loop", "NKI 0.7 can't branch on a register: use nl.while_loop")
            self._loop = iterations(caller(), lambda _: self.is_set(), traced=False)
        if next(self._loop, None) is None:
            self._loop = None
        return self._loop is not None

    def is_set(self) -> bool | None:
        return None if self.value is None else self.value != 0

    def __add__(self, other: Any) -> NoReturn:
        refuse("a register has no arithmetic: use a scalar from nisa.scalar_load")

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = __add__


def _arithmetic(function: Callable[[int, int], int], reverse: bool = False) -> Any:
    def arithmetic(self: "NkiScalar", other: Any) -> "NkiScalar":
        loops = running().loops
        loops.check_scalar(self)
        loops.record(caller()[1], function, reverse, other)
        other = _scalar(other, self.dtype)
        left, right = (other, self) if reverse else (self, other)
        if function in (operator.floordiv, operator.mod):
            _check_narrow(self)
            if right.value == 0 and not loops.rehearsing:
                refuse("it divides by zero")
        value = None
        if left.value is not None and right.value is not None and not loops.rehearsing:
            low = int(np.iinfo(self.dtype).min)
            value = (function(left.value, right.value) - low) % (-2 * low) + low
        return NkiScalar(value, self.dtype, tuple(dict.fromkeys(self.tiles + other.tiles)))

    return arithmetic


class NkiScalar(Register):
    """An integer with arithmetic, which wraps at its width."""

    def __init__(self, value: int | None, dtype: str = "int32", tiles: tuple = ()) -> None:
        super().__init__(value, dtype, tiles, running().loops.innermost)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)

    def __neg__(self) -> "NkiScalar":
        return 0 - self

    def __lt__(self, other: Any) -> Any:
        _check_narrow(_scalar(other, self.dtype))
        return NkiScalar(None, _COMPARISON)

    __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __lt__
    __hash__ = Register.__hash__

    def __bool__(self) -> NoReturn:
        refuse("Python can't branch on a scalar, which has no value while the kernel is traced")


def _scalar(value: Any, dtype: str) -> NkiScalar:
    """A scalar, or a Python integer as one, of this width."""
    if dtype not in _SCALAR_DTYPES:
        refuse(f"a scalar is int32 or int64, not a {dtype}")
    if isinstance(value, int) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return NkiScalar(value, dtype)
    if not isinstance(value, NkiScalar) or value.dtype != dtype:
        refuse(f"it needs an {dtype} scalar, or an integer that fits one, not {value!r}")
    running().loops.check_scalar(value)
    return value


def _check_narrow(scalar: NkiScalar) -> None:
    if scalar.dtype == "int64":
        refuse("an int64 scalar can only add, subtract and multiply")


def scalar_load(src: NkiTensor) -> NkiScalar:
    require((SBUF, *HBM), src=src)
    of_dtype(_SCALAR_DTYPES, src=src)
    return _loaded(src, "int64" if src.dtype == "int64" else "int32")


def scalar_store(dst: NkiTensor, value: NkiScalar) -> None:
    require((SBUF, *HBM), dst=dst)
    if not isinstance(value, NkiScalar):
        refuse(f"value must be a scalar, not {value!r}: store a constant with memset")
    _store(dst, _scalar(value, dst.dtype))


def register_alloc(x: NkiTensor | int | None = None) -> VirtualRegister:
    register = VirtualRegister(0)
    if isinstance(x, NkiTensor):
        register_load(register, x)
    elif x is not None:
        register_move(register, x)
    return register


def register_move(dst: VirtualRegister, src: Register | int) -> None:
    if not isinstance(dst, VirtualRegister) or dst.frozen:
        refuse("dst must be a register from register_alloc")
    src = src if isinstance(src, VirtualRegister) else _scalar(src, "int32")
    if not running().loops.rehearsing:
        dst.value, dst.tiles = src.value, src.tiles


def register_load(dst: VirtualRegister, src: NkiTensor) -> None:
    require((SBUF, *HBM), src=src)
    register_move(dst, _loaded(src, "int32"))


def register_store(dst: NkiTensor, src: Register) -> None:
    if not isinstance(src, Register):
        refuse(f"src must be a register, not {src!r}")
    require((SBUF, *HBM), dst=dst)
    _store(dst, src)


def _carrier(tensor: NkiTensor, dtype: str) -> NkiTensor:
    """A tile through which the trace sees a register's value pass. It outlives a loop's body."""
    if tensor.size != 1:
        refuse(f"a register holds one element, unlike {tensor}")
    tile = ndarray((1, 1), dtype)
    running().loops.born_in.pop(tile.storage.allocation, None)
    return tile


def _loaded(src: NkiTensor, dtype: str) -> NkiScalar:
    core, tile = running(), _carrier(src, dtype)
    if src.buffer is SBUF:
        core.issue("register_load", "vector", {"dst": tile}, {"src": src})
        if core.values:
            write(tile, rows(src))
    else:
        dma_copy(tile, src)
    return NkiScalar(int(elements(tile).item()) if core.values else None, dtype, (tile,))


def _store(dst: NkiTensor, register: Register) -> None:
    core, carrier = running(), _carrier(dst, dst.dtype)
    tile = dst if dst.buffer is SBUF else carrier
    sources = {f"source {n}": each for n, each in enumerate(register.tiles)}
    core.issue("register_store", "vector", {"dst": tile}, sources)
    if core.values:
        write(tile, register.value)
    if tile is not dst:
        dma_copy(dst, tile)
