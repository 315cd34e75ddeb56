"""Split-K over an LNC pair: each core has summed the same block over its own parts of K.

The cores swap halves of their unrounded sums, and each finishes the half that it then has whole.
So every element has one owner, one order of addition and one pass through the epilogue.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, ceil_div, spans
from .epilogue import Epilogue
from .partition import Block
from .results import Writer, write_tile


def own_half(block: Block) -> Block:
    """The columns of a block that this core finishes. The second core's may be none."""
    half = ceil_div(block.width, 2)
    if nl.program_id(0) == 0:
        return Block(block.item, block.top, block.left, block.height, half)
    return Block(block.item, block.top, block.left + half, block.height, block.width - half)


def swap_halves(inbox: nl.NkiTensor, sums: nl.NkiTensor, block: Block) -> None:
    """Send the other core's half of `sums`. Both send as much, so an odd middle column goes too.

    `inbox` has the shape of `sums`, as the two ends of a swap must have one layout.
    """
    half = ceil_div(block.width, 2)
    other = 1 - nl.program_id(0)
    first = other * (block.width - half)
    for rows in spans(0, block.height, TILE):
        nisa.sendrecv(
            src=sums[0 : rows.size, rows.start // TILE, first : first + half],
            dst=inbox[0 : rows.size, rows.start // TILE, 0:half],
            send_to_rank=other,
            recv_from_rank=other,
            pipe_id=0,
        )


def write_own_half(
    writer: Writer,
    half_hbm: nl.NkiTensor,
    loaded: Epilogue,
    inbox: nl.NkiTensor,
    sums: nl.NkiTensor,
    block: Block,
) -> None:
    """Add what `swap_halves` received to this core's half of `sums`, and write the result."""
    own = own_half(block)
    mine = sums[:, :, own.left - block.left :]
    theirs = inbox[:, :, ceil_div(block.width, 2) - own.width :]
    for rows in spans(0, own.height, TILE):
        for columns in spans(0, own.width, BANK):
            tile = rows.start // TILE
            received = theirs[0 : rows.size, tile, columns.start : columns.stop]
            kept = mine[0 : rows.size, tile, columns.start : columns.stop]
            write_tile(writer, half_hbm, loaded, rows, columns, received, kept)
