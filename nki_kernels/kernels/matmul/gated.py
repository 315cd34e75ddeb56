"""The gated activation, as the end of two products that take turns at each block.

    gate, up = gated_sinks(sink, gating, rows, columns)
    for block in blocks:
        steps += Product(w_gate, tokens, gate).steps([block], chunks)
        steps += Product(w_up, tokens, up).steps([block], chunks)

The tokens may be either operand. All is float32 until `sink` rounds it.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..rows.activation_backward import activation_slope
from ..tiles import new_block, new_tile
from .epilogue import FUNCTIONS, Epilogue
from .gating import Gating
from .partition import Block, Tile
from .results import Sink, total_of

PLAIN = Epilogue()


def gated_sinks(
    sink: Sink,
    gating: Gating,
    rows: int,
    columns: int,
    gate_terms: Epilogue = PLAIN,
    up_terms: Epilogue = PLAIN,
) -> tuple[Sink, Sink]:
    """For blocks of up to `rows` x `columns`. The terms are each product's scale and bias."""
    activated = new_block(rows, columns, nl.float32)
    return _Gate(gating, gate_terms, activated), _Up(gating, up_terms, activated, sink)


def activate_gate(dst: nl.NkiTensor, gate: nl.NkiTensor, gating: Gating) -> None:
    """The first half of a gating, into a float32 tile of SBUF. `gate` may be in PSUM."""
    if gating.limit is not None:
        nisa.tensor_scalar(dst=dst, data=gate, op0=nl.minimum, operand0=gating.limit)
        gate = dst
    nisa.activation(dst=dst, op=FUNCTIONS[gating.activation], data=gate, scale=gating.alpha)


def multiply_up(
    dst: nl.NkiTensor, activated: nl.NkiTensor, up: nl.NkiTensor, gating: Gating
) -> None:
    """The second half. `up` may be in PSUM, and `dst` may be `activated`."""
    _scaled_product(dst, activated, 1 / gating.alpha, up_factor(up, gating))


def up_factor(up: nl.NkiTensor, gating: Gating) -> nl.NkiTensor:
    """`up` within its limit, plus its offset."""
    if gating.limit is not None:
        up, unlimited = new_tile(up.shape), up
        nisa.tensor_scalar(
            up, unlimited, nl.minimum, gating.limit, op1=nl.maximum, operand1=-gating.limit
        )
    if gating.up_offset:
        up, plain = new_tile(up.shape), up
        nisa.tensor_scalar(dst=up, data=plain, op0=nl.add, operand0=gating.up_offset)
    return up


def gating_gradients(
    d_gate: nl.NkiTensor,
    d_up: nl.NkiTensor,
    middle: nl.NkiTensor | None,
    d_middle: nl.NkiTensor,
    gate: nl.NkiTensor,
    up: nl.NkiTensor,
    gating: Gating,
) -> None:
    """Fill the first three from the others, which are tiles of one shape in SBUF.

    `middle` is the gated product once more. Take large tiles: an activation and its slope may
    need different tables, and the scalar engine takes over a microsecond to change them.
    """
    activated, factor = new_tile(gate.shape), up_factor(up, gating)
    activate_gate(activated, gate, gating)
    if middle is not None:
        _scaled_product(middle, activated, 1 / gating.alpha, factor)
    argument = gate
    if gating.alpha != 1:
        argument = new_tile(gate.shape)
        nisa.tensor_scalar(dst=argument, data=gate, op0=nl.multiply, operand0=gating.alpha)
    slope = activation_slope(argument, gating.activation)
    nisa.tensor_tensor(dst=slope, data1=slope, data2=factor, op=nl.multiply)
    if gating.limit is not None:
        _zero_unless(slope, gate, nl.less_equal, gating.limit)
        _zero_unless(activated, up, nl.less_equal, gating.limit)
        _zero_unless(activated, up, nl.greater_equal, -gating.limit)
    nisa.tensor_tensor(dst=d_gate, data1=slope, data2=d_middle, op=nl.multiply)
    _scaled_product(d_up, activated, 1 / gating.alpha, d_middle)


def _scaled_product(dst: nl.NkiTensor, x: nl.NkiTensor, scale: float, y: nl.NkiTensor) -> None:
    nisa.scalar_tensor_tensor(dst, x, nl.multiply, scale, nl.multiply, y)


def _zero_unless(tile: nl.NkiTensor, x: nl.NkiTensor, comparison: object, bound: float) -> None:
    nisa.scalar_tensor_tensor(tile, x, comparison, bound, nl.multiply, tile)


class _Gate:
    """Keeps a block's activated gate until the other product comes."""

    def __init__(self, gating: Gating, epilogue: Epilogue, activated: nl.NkiTensor) -> None:
        self.gating, self.epilogue, self.activated = gating, epilogue, activated

    def open(self, block: Block) -> None:
        self.terms = self.epilogue.load(block)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        gate = total_of(tile, partial, earlier, self.terms)
        activate_gate(tile.of(self.activated), gate, self.gating)

    def close(self) -> None:
        pass


class _Up:
    """Multiplies by the activated gate, and hands that on."""

    def __init__(
        self, gating: Gating, epilogue: Epilogue, activated: nl.NkiTensor, sink: Sink
    ) -> None:
        self.gating, self.epilogue, self.activated, self.sink = gating, epilogue, activated, sink

    def open(self, block: Block) -> None:
        self.terms = self.epilogue.load(block)
        self.sink.open(block)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        up, gated = total_of(tile, partial, earlier, self.terms), tile.of(self.activated)
        multiply_up(gated, gated, up, self.gating)
        self.sink.write(tile, gated, None)

    def close(self) -> None:
        self.sink.close()
