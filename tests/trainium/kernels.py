"""Kernels as a user might write them, small enough to be compiled in every test."""

import nki
import nki.isa as nisa
import nki.language as nl


@nki.jit
def scaled(x, factor):
    return _scale(x, factor)


def _scale(x, factor):
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    if nl.program_id(0) == 0:
        tile = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
        nisa.dma_copy(dst=tile, src=x)
        nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=factor)
        nisa.dma_copy(dst=out, src=tile)
    return out


@nki.jit
def scaled_as_planned(x, plan):
    return _scale(x, plan.factor())


@nki.jit
def beyond_our_simulator(x):
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    if nl.program_id(0) == 0:
        nisa.instruction_of_the_double(dst=out, src=x)
    return out
