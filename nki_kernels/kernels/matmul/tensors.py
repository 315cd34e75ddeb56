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
    terms = []
    for term in (hbm.scale, hbm.bias, hbm.residual):
        terms.append(None if term == None else matrix_for(term, hbm.out, block.item))
    epilogue = Epilogue(schedule.scale, terms[0], terms[1], schedule.activation, terms[2])
    rows = span(block.top, block.top + block.height)
    return load_epilogue(epilogue, rows, span(block.left, block.left + block.width))
