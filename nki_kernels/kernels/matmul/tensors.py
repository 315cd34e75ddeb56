"""The kernel's tensors in HBM, and the parts of them that a block of the result touches."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import span
from .epilogue import Epilogue, load_epilogue
from .partition import Block, matrix_for
from .schedule import Schedule


@dataclass
class Tensors(nl.NKIObject):
    """All have one rank. Those of the epilogue may be None."""

    a: nl.NkiTensor
    b: nl.NkiTensor
    scale: nl.NkiTensor | None
    bias: nl.NkiTensor | None
    residual: nl.NkiTensor | None
    out: nl.NkiTensor


def result_of(hbm: Tensors, block: Block) -> nl.NkiTensor:
    matrix = matrix_for(hbm.out, hbm.out, block.item)
    return matrix[block.top : block.top + block.height, block.left : block.left + block.width]


def load_terms(hbm: Tensors, block: Block, schedule: Schedule) -> Epilogue:
    """The epilogue of a block, with its terms in SBUF."""
    epilogue = Epilogue(schedule.scale, hbm.scale, hbm.bias, schedule.activation, hbm.residual)
    rows = span(block.top, block.top + block.height)
    columns = span(block.left, block.left + block.width)
    return load_epilogue(epilogue_for(epilogue, hbm.out, block.item), rows, columns)


def epilogue_for(batched: Epilogue, out: nl.NkiTensor, item: int) -> Epilogue:
    """The epilogue of matrix `item` of `out`, from one whose terms have the rank of `out`."""
    terms = []
    for term in (batched.scale, batched.bias, batched.residual):
        terms.append(None if term == None else matrix_for(term, out, item))
    return Epilogue(batched.factor, terms[0], terms[1], batched.activation, terms[2])
