"""The scalar registers, which hold run-time loop bounds and offsets."""

from dataclasses import dataclass

from ..faults import refuse
from ..language import ndarray
from ..names import HBM, SBUF
from ..tensor import NkiTensor
from ..values import elements
from .dma import dma_copy
from .operands import require
from .vector_engine import memset, tensor_copy


@dataclass(eq=False)
class VirtualRegister:
    """It is kept in a tile of one element, so that what depends on it waits for it."""

    tile: NkiTensor
    constant: int | None = None
    """Its value, if that came from the kernel's text."""
    frozen: bool = False
    """The counter of a loop can't be written."""

    def value(self) -> int:
        if self.constant is not None:
            return self.constant
        if self.tile.storage.data is None:
            refuse("it depends on the data in a register, and a profile reads only shapes")
        return int(elements(self.tile).item())

    def __bool__(self) -> bool:
        return self.value() != 0


def register_alloc(x: int | None = None) -> VirtualRegister:
    register = VirtualRegister(ndarray((1, 1), "int32"))
    if x is not None:
        register_move(register, x)
    return register


def register_move(dst: VirtualRegister, src: VirtualRegister | int) -> None:
    _check_writable(dst)
    if isinstance(src, VirtualRegister):
        tensor_copy(dst.tile, src.tile)
        dst.constant = src.constant
    else:
        memset(dst.tile, src)
        dst.constant = src


def register_load(dst: VirtualRegister, src: NkiTensor) -> None:
    _check_writable(dst)
    require((SBUF, *HBM), src=src)
    (tensor_copy if src.buffer is SBUF else dma_copy)(dst.tile, src)
    dst.constant = None


def register_store(dst: NkiTensor, src: VirtualRegister) -> None:
    if not isinstance(src, VirtualRegister):
        refuse(f"src must be a register, not {src!r}")
    require((SBUF, *HBM), dst=dst)
    (tensor_copy if dst.buffer is SBUF else dma_copy)(dst, src.tile)


def _check_writable(dst: VirtualRegister) -> None:
    if not isinstance(dst, VirtualRegister) or dst.frozen:
        refuse("dst must be a register from register_alloc")
