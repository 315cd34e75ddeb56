"""What an op needs in order to take an `nk.Quantized` where it takes a weight.

- Its function calls `check_weight`, and its description names the operand in `weights`.
- Its plan passes the stream of a 16-bit weight through `streamed`, and adds `scaling_cost`.
- Its launch gives the kernel the two arrays of `stored`.
- Its kernel makes an `Operand(w, stream, w_scales)`, and the main loop does the rest.
"""

from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.costs import Grid, block_bytes
from nki_kernels.core.quantized import Quantized
from nki_kernels.kernels.matmul.schedule import (
    HALF,
    RUN_ELEMENTS,
    SCALED_TILES,
    Format,
    Scaled,
    Stream,
    scaled_elsewhere,
    widened_by_vector,
)
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.runtime.settings import current

ACTIVATION_DTYPES = ("bfloat16", "float16")
FEW_TOKENS = 2 * TILE
"""From so many on, multiplying a tile takes longer than a DMA takes to load and widen it."""

AnyStream = TypeVar("AnyStream", bound=Stream)


def check_weight(name: str, value: Any, x: Array, x_name: str = "x") -> Array:
    """A weight that can multiply the checked array `x`: one of its dtype, or a `Quantized`."""
    if not isinstance(value, Quantized):
        if hasattr(value, "as_arrays"):
            raise TypeError(f"{name} is an nkt.Quantized, which holds tensors: use nk.quantize")
        weight = checks.array(name, value)
        checks.same_dtype(**{x_name: x, name: weight})
        return weight
    if x.dtype.name not in ACTIVATION_DTYPES:
        raise TypeError(
            f"{name} is quantized, but {x_name} has dtype {x.dtype.name}: "
            f"convert {x_name} to {checks.one_of(ACTIVATION_DTYPES)}"
        )
    chip = current().chip
    if value.format.dtype == "float8_e4m3fn" and chip.generation < 4:
        raise TypeError(
            f"{name} has codes in float8_e4m3fn, which {chip.name} lacks: "
            f"quantize it with {chip.name} as the target, or with dtype='fp8'"
        )
    return value


def format_of(weight: Array) -> Format | None:
    """All that a plan depends on, of a quantized weight."""
    return weight.format if isinstance(weight, Quantized) else None


def stored(weight: Array) -> tuple[Array, Array | None]:
    """A kernel's two arguments for a weight. Codes lie transposed, as (..., in, out)."""
    if not isinstance(weight, Quantized):
        return weight, None
    *batch, rows, columns = range(weight.ndim)
    return weight.codes.transpose(*batch, columns, rows), weight.scales


def streamed(stream: AnyStream, format: Format | None, tokens: int) -> AnyStream:
    """The stream of a weight in `format`, from that of the same weight in 16 bits.

    `tokens` is the most columns of the other operand that a chunk is multiplied by. A weight that
    is summed over its rows, as for the gradient of its input, is transposed on chip.
    """
    if format is None:
        return stream
    stream = replace(stream, stored_dtype=format.dtype, dtype="bfloat16", format=format)
    if not stream.k_last:
        return replace(stream, route="tensor", scaled="weights")
    scaled = _scaled(format, tokens)
    stream = replace(stream, route="copy", scaled=scaled, tokens=tokens * (scaled == "tokens"))
    if format.dtype != "int8" and scaled != "weights":
        return replace(stream, dtype=format.dtype)  # The tensor engine takes fp8 as it is.
    return replace(stream, route="widen") if tokens < FEW_TOKENS else stream


def _scaled(format: Format, tokens: int) -> Scaled:
    """Whatever takes least. Scaling the weights also widens int8."""
    if not format.in_blocks:
        return "sums"
    most = HALF // 2 if format.dtype == "int8" else HALF
    return "tokens" if tokens <= most and format.block[0] == TILE else "weights"


def scales_bytes(stream: Stream) -> Grid:
    """What the scales of a weight, and what they are applied to, take of each partition."""
    if stream.format is None:
        return 0
    in_flight = stream.prefetch + 2
    if stream.scaled == "sums":
        return (in_flight + 2) * block_bytes(1, stream.width, "float32") + 2 * 4 * BANK
    loaded = in_flight * block_bytes(stream.depth, _columns_of_blocks(stream) + 1, "float32")
    if stream.scaled == "weights":
        return loaded
    copy, tile = (block_bytes(stream.depth, width, "bfloat16") for width in (stream.tokens, TILE))
    # A stationary tile that spans two blocks is scaled itself. A moving weight's sums gather.
    return loaded + 3 * copy + np.maximum(tile, copy + block_bytes(1, stream.width, "float32"))


class ScalingCost(NamedTuple):
    """Beyond loading a weight's codes and multiplying by them."""

    tensor_ns: Grid = 0
    vector_ns: Grid = 0
    scalar_ns: Grid = 0
    issue_ns: Grid = 0
    instructions: Grid = 0
    """At most."""
    loads_ns: Grid = 0


def scaling_cost(
    chip: Chip,
    stream: Stream,
    tokens: Grid,
    steps: Grid,
    loads: Grid,
    blocks: Grid,
    is_stationary: bool = False,
) -> ScalingCost:
    """For so many `steps` of `tokens` each, `loads` of a chunk, and `blocks` of the result."""
    if stream.format is None:
        return ScalingCost()
    height = stream.format.block[not stream.k_last]
    transfers = {"sums": blocks, "weights": loads, "tokens": steps}[stream.scaled or "sums"]
    each = TILE // height if height > 1 else 1
    parts = [
        ScalingCost(issue_ns=costs.issue_ns(chip, transfers), instructions=each * transfers),
        _chunks_cost(chip, stream, loads),
        ScalingCost() if is_stationary else _pieces_cost(chip, stream, tokens, steps),
    ]
    if stream.scaled == "sums":
        across = ceil_div(stream.width, TILE if is_stationary else BANK)
        tiles = blocks * ceil_div(tokens, TILE) * across
        elements = tiles * (tokens if is_stationary else np.minimum(stream.width, BANK))
        parts.append(ScalingCost(0, costs.vector_ns(chip, elements, tiles), instructions=2 * tiles))
    elif stream.scaled == "tokens":
        copies, deep = steps * _columns_of_blocks(stream), ceil_div(stream.depth, TILE)
        vector_ns = costs.vector_ns(chip, copies * deep * tokens, copies)
        vector_ns *= 1 - stream.copies_on_gpsimd(chip.generation < 3) / 2
        # Each partition gets a short run of scales for each column of blocks.
        loads_ns = costs.dma_ns(chip, 1, copies * TILE * 4 * deep, 4 * deep)
        parts.append(ScalingCost(0, vector_ns, instructions=4 * copies, loads_ns=loads_ns))
    return ScalingCost(*map(sum, zip(*parts, strict=True)))


def _chunks_cost(chip: Chip, stream: Stream, loads: Grid) -> ScalingCost:
    """Scaling or widening the codes, which the vector and scalar engines share."""
    deep = ceil_div(stream.depth, TILE)
    if stream.scaled == "weights":
        scalar, gpsimd = scaled_elsewhere(stream.depth // TILE, chip.generation < 3)
        runs, across = ceil_div(deep, SCALED_TILES), _columns_of_blocks(stream)
        vector_ns = costs.vector_ns(chip, (deep - scalar - gpsimd) * stream.width, runs / 2)
        scalar_ns = costs.scalar_ns(chip, scalar * stream.width, scalar * across)
        instructions = 3 * (runs + 2) + scalar * (across + 1)
    elif stream.route == "widen":
        share, rate = widened_by_vector(chip.generation < 3), 1 + (chip.generation >= 3)
        runs = ceil_div(deep * stream.width, RUN_ELEMENTS)
        vector_ns = costs.vector_ns(chip, deep * stream.width * share / rate, runs)
        scalar_ns = costs.scalar_ns(chip, deep * stream.width * (1 - share), runs)
        instructions = 2 * (runs + 1)
    else:
        return ScalingCost()
    return ScalingCost(0, loads * vector_ns, loads * scalar_ns, 0, loads * instructions)


def _pieces_cost(chip: Chip, stream: Stream, tokens: Grid, steps: Grid) -> ScalingCost:
    """What multiplying a moving weight in narrower pieces adds. In halves it saves time."""
    by_blocks, deep = stream.scaled == "tokens", ceil_div(stream.depth, TILE)
    width = TILE if by_blocks else BANK // 2
    halves = stream.in_halves(tokens) & (stream.width > width)
    count = _columns_of_blocks(stream) if by_blocks else halves * ceil_div(stream.width, width)
    pieces = steps * count
    narrow_ns, wide_ns = (costs.matmul_ns(chip, "bfloat16", tokens, n) for n in (width, BANK))
    tensor_ns = pieces * deep * (narrow_ns / (1 + halves) - wide_ns * width / BANK)
    vector_ns = costs.vector_ns(chip, pieces * width, pieces)
    return ScalingCost(tensor_ns, vector_ns, instructions=pieces * (deep + 1))


def _columns_of_blocks(stream: Stream) -> Grid:
    """The most that a chunk touches."""
    assert stream.format
    width, offset = stream.format.block[stream.k_last], stream.format.offset[stream.k_last]
    return ceil_div(stream.width, width) + (offset > 0) if width else 1
