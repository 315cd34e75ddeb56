"""`tensor[...] = value`, which is an instruction and so no part of a view."""

from typing import Any

from .isa.dma import dma_copy
from .isa.vector_engine import memset, tensor_copy
from .names import HBM
from .tensor import NkiTensor


class AssignableTensor(NkiTensor):
    """The tensors that a kernel holds, and so all views of them."""

    __slots__ = ()

    def __setitem__(self, key: Any, value: Any) -> None:
        assign(self[key], value)


def assign(dst: NkiTensor, value: Any) -> None:
    if not isinstance(value, NkiTensor):
        memset(dst, value)
    elif dst.buffer in HBM or value.buffer in HBM:
        dma_copy(dst, value)
    else:
        tensor_copy(dst, value)
