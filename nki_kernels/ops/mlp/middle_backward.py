"""The step of a gated MLP's backward pass that is no plain matmul, and its rule of thumb."""

from nki_kernels.arrays import Array
from nki_kernels.core import costs
from nki_kernels.core.op import Arrays, Call, Op, Priced
from nki_kernels.core.run import run
from nki_kernels.kernels.matmul.gating import Gating
from nki_kernels.kernels.matmul.schedule import Stream
from nki_kernels.kernels.mlp.schedule import BackwardSchedule, Blocking
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.matmul.layout import stream_bytes
from nki_kernels.ops.matmul.weights import format_of, scaling_cost, stored, streamed
from nki_kernels.ops.mlp.plan import blockings, token_bytes, token_instructions
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current

PANEL = 2 * TILE
PANELS_ALIVE = 18
"""Of float32: the sink's operands and results, and the temporaries of the longest slope."""


def middle_backward(
    d_out: Array, w_down: Array, gate: Array, up: Array, gating: Gating, save: bool
) -> Arrays:
    """Makes "dgate", "dup" and with `save` the "middle". Like `gate`, all are (inner, tokens)."""
    arguments = {"d_out": d_out, "w_down": w_down, "gate": gate, "up": up}
    arguments |= {"gating": gating, "save": save}
    dtypes = dict.fromkeys(MIDDLE_BACKWARD.wanted(arguments), gate.dtype.name)
    return run(Call(MIDDLE_BACKWARD, arguments, dtypes))


def _simplified(call: Call) -> Call:
    """A kernel takes no empty tensor. A sum of no products is a sum of one product of zeros."""
    if call.sizes["n"]:
        return call
    (inner, tokens), dtype = call.gate.shape, call.gate.dtype
    return call.given(d_out=call.zeros((tokens, 1), dtype), w_down=call.zeros((1, inner), dtype))


def _plan(call: Call) -> Priced:
    """The tallest blocks that fit, for the cores to share as evenly as they can."""
    chip, lnc, dtype = current().chip, current().lnc, call.d_out.dtype.name
    (tokens, hidden), inner = call.d_out.shape, call.gate.shape[0]
    depth = min(hidden, 2048 // costs.itemsize(dtype))
    down = Stream("copy", dtype, dtype, depth, min(inner, PANEL), buffers=5, prefetch=4)
    down = streamed(down, format_of(call.w_down), BANK)

    def fits(blocking: Blocking) -> bool:
        panels = PANELS_ALIVE * costs.block_bytes(down.width, blocking.block_m, "float32")
        needed = panels + stream_bytes(down) + token_bytes(blocking, hidden, dtype, chip)
        return blocking.block_m <= BANK and needed <= chip.sbuf_bytes

    def priced(blocking: Blocking) -> Priced:
        own, blocks = blocking.inner_of(inner, 0, lnc).size, blocking.blocks_of(tokens, 0, lnc)
        tiles, rows = ceil_div(own, TILE) * ceil_div(hidden, TILE), blocks[-1].stop / len(blocks)
        weight_ns, load_ns = (
            costs.dma_ns(chip, lnc, size * hidden * costs.itemsize(dtype)) for size in (own, rows)
        )
        ns = max(tiles * costs.matmul_ns(chip, dtype, TILE, rows), weight_ns)
        ns += load_ns * (blocking.buffers == 1)
        instructions = tiles + ceil_div(own, PANEL) * (2 * ceil_div(hidden, depth) + 60)
        if down.format:
            loads = ceil_div(own, PANEL) * ceil_div(hidden, depth)
            instructions += scaling_cost(chip, down, rows, loads, loads, 0).instructions
            instructions += costs.transpose_cost(chip, down.dtype, tiles).instructions
        instructions += token_instructions(blocking.block_m, hidden, dtype, chip)
        schedule = BackwardSchedule(blocking, down, call.gating, call.save)
        return Priced(schedule, costs.launch_ns(lnc) + len(blocks) * ns, len(blocks) * instructions)

    return min(map(priced, filter(fits, blockings(tokens, inner, lnc))), key=lambda each: each.ns)


def _launch(call: Call, schedule: BackwardSchedule) -> Arrays:
    kernel = load("nki_kernels.kernels.mlp.middle_backward:middle_backward_kernel")
    made = kernel(call.d_out, *stored(call.w_down), call.gate, call.up, schedule)
    return dict(zip(call.dtypes, made, strict=True))


_MIDDLE = ("inner", "m")
_OPERANDS = {"d_out": ("m", "n"), "w_down": ("n", "inner"), "gate": _MIDDLE, "up": _MIDDLE}

MIDDLE_BACKWARD = Op(
    function=middle_backward,
    operands=lambda arguments: _OPERANDS,
    results=lambda arguments: dict.fromkeys(("dgate", "dup", "middle"), _MIDDLE),
    saved=("middle",),
    weights=("w_down",),
    cuts=[{"m": 8 * TILE}, {"inner": TILE}, {"m": 1}],
    simplified=_simplified,
    plans=_plan,
    launch=_launch,
)
