"""Kernels of a few lines, for tests of the simulator."""

import textwrap

PREAMBLE = '''
import nki
import nki.isa as nisa
import nki.language as nl
from nki.isa import dge_mode, engine, oob_mode, reduce_cmd
from nki.language import bfloat16, float8_e4m3, float32, int8, int32, uint8, uint32

DOUBLE_ROW = nisa.matmul_perf_mode.double_row


def sb(*shape, dtype=float32, at=None):
    """A tile of ones in SBUF."""
    tile = nl.ndarray(shape, dtype, nl.sbuf, address=at)
    nisa.memset(tile, 1)
    return tile


def ps(*shape, dtype=float32):
    """An unwritten tile in PSUM."""
    return nl.ndarray(shape, dtype, nl.psum)


def product(rows=8, columns=8):
    """The result of a matmul, in PSUM."""
    tile = ps(rows, columns)
    nisa.nc_matmul(tile, sb(8, rows), sb(8, columns))
    return tile


def hbm(*shape, dtype=float32):
    """A matrix of ones in this core's HBM."""
    tensor = nl.ndarray(shape, dtype, nl.private_hbm)
    nisa.dma_copy(tensor, sb(*shape, dtype=dtype))
    return tensor


def shared(*shape, dtype=float32):
    return nl.ndarray(shape, dtype, nl.shared_hbm)


def out(tile):
    result = shared(*tile.shape, dtype=tile.dtype)
    nisa.dma_copy(result, tile if tile.buffer == nl.sbuf else nl.copy(tile))
    return result


@nki.jit
def kernel(a=None, b=None, c=None):
    core = nl.program_id()
'''
FIRST_LINE = PREAMBLE.count("\n") + 1
TARGETS = ("trn1", "trn2", "trn3")


def source(body):
    return PREAMBLE + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
