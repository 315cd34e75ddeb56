"""NKI's enums and base class."""

import enum
import inspect
from typing import Any


class MemoryRegion(enum.Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"

    __hash__ = object.__hash__


SBUF, PSUM, PRIVATE_HBM, SHARED_HBM = MemoryRegion
ON_CHIP = (SBUF, PSUM)
HBM = (PRIVATE_HBM, SHARED_HBM)


class engine(enum.Enum):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(enum.Enum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(enum.Enum):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(enum.Enum):
    error = 0
    skip = 1


class matmul_perf_mode(enum.Enum):
    none = "none"
    double_row = "double_row"

    __hash__ = object.__hash__


class nc_version(enum.IntEnum):
    gen2 = 2
    gen3 = 3
    gen4 = 4


class dma_engine(enum.Enum):
    dma = 1
    gpsimd_dma = 2


class NKIObject:
    """The base of every class that a kernel may use.

    As in NKI's parser, a class attribute without an annotation is a field too.
    """

    def __init_subclass__(cls) -> None:
        annotated = inspect.get_annotations(cls)
        bare = {
            name: Any
            for name, value in cls.__dict__.items()
            if name[0] != "_" and name not in annotated and not hasattr(value, "__get__")
        }
        if bare and not issubclass(cls, enum.Enum):
            cls.__annotations__ = annotated | bare

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)
