"""What the host decided for a launch. This module imports no NKI, so the planners share it."""

from dataclasses import dataclass, field
from typing import Literal

Route = Literal["copy", "copy pairs", "transpose", "convert", "widen", "unpair", "tensor", "vector"]
"""How a chunk gets K along the partitions.

The DMA alone can "copy" or "transpose" it. Otherwise the chunk lands in a buffer of its own, and
an engine finishes it: it may "convert" the dtype of what the DMA has transposed, or the "tensor"
or "vector" engine transposes it. Engines also "widen" 8-bit codes that the DMA has only copied.

The DMA transposes nothing narrower than two bytes, but it can take 8-bit elements in pairs. To
"unpair" them leaves the even values of K in one tile and the odd ones in the next. The order of K
is free if both operands share it, so then an operand that needs no transpose must "copy pairs".
"""
ENGINES = ("tensor", "vector")

Scaled = Literal["sums", "weights", "tokens"]
"""What the scales of a weight in 8 bits multiply: see scales.py."""
RUN_ELEMENTS = 4096
"""Of a partition, in one pass over its codes: enough to hide what an instruction takes to start."""
SCALED_TILES = 3
"""Of a chunk, that one instruction scales."""
HALF = 64
"""The columns of half of the tensor engine's array. The halves can multiply side by side."""
DEEP_STEP = 1024
"""From this depth on, a step's matmuls take much longer than emptying their sums from PSUM."""


def widened_by_vector(on_trn1: bool) -> float:
    """The vector engine's share of widening codes, beside the scalar engine."""
    return 1 / 2 if on_trn1 else 5 / 8


def scaled_elsewhere(tiles: int, on_trn1: bool) -> tuple[int, int]:
    """Of a chunk's whole tiles, how many the scalar engine scales, and how many GpSimd.

    The vector engine has the others. On trn1, GpSimd would only keep that out of SBUF.
    """
    return (tiles // 3, 0) if on_trn1 else (tiles // 4, (3 * tiles + 4) // 8)


@dataclass(frozen=True)
class Format:
    """How a weight of shape (..., out, in) is held in 8 bits."""

    dtype: str
    block: tuple[int, int] = (1, 0)
    """The rows and columns that share a scale. Zero columns stand for all of them."""
    offset: tuple[int, int] = (0, 0)
    """How far into a block the weight begins, if it is a slice of another."""

    @property
    def in_blocks(self) -> bool:
        return self.block[1] > 0


@dataclass(frozen=True)
class Stream:
    """An operand's way to the tensor engine, which gets chunks of `depth` x `width` as `dtype`."""

    route: Route
    stored_dtype: str
    dtype: str
    depth: int
    width: int
    buffers: int
    prefetch: int
    format: Format | None = field(default=None, kw_only=True)
    scaled: Scaled | None = field(default=None, kw_only=True)
    tokens: int = field(default=0, kw_only=True)
    """The most that a chunk is multiplied by, if it is they that are scaled."""

    @property
    def k_last(self) -> bool:
        return self.route not in ("copy", "copy pairs", "widen")

    def in_halves(self, tokens: int) -> bool:
        """Whether chunks of a weight in 8 bits move past both halves of the array at once.

        One half takes longer for them than the DMA does. Each step's sums then leave PSUM, which
        is worth it if the step is deep, and the vector engine has no codes to widen.
        """
        is_ready = self.scaled == "tokens" or (self.scaled == "sums" and self.route == "copy")
        return is_ready & (tokens <= HALF) & (self.depth >= DEEP_STEP)

    def copies_on_gpsimd(self, on_trn1: bool) -> int:
        """Of every two scaled copies of the tokens. It makes both if others have codes to widen."""
        return 0 if on_trn1 else 1 + (self.route == "widen")

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """K and the size across it, of an operand that is stored in this shape."""
        return (shape[-1], shape[-2]) if self.k_last else (shape[-2], shape[-1])

    @property
    def landing(self) -> tuple[int, int, str] | None:
        """The rows, columns and dtype of the `prefetch + 1` buffers in which chunks land."""
        if self.route in ("convert", "widen"):
            return self.depth, self.width, self.stored_dtype
        if self.route == "unpair":
            return self.depth // 2, self.width, "uint16" if "8" in self.stored_dtype else "int32"
        if self.route in ENGINES:  # bfloat16 holds 8-bit elements exactly
            return self.width, self.depth, "bfloat16" if "8" in self.dtype else self.dtype
        return None


@dataclass(frozen=True)
class Strips:
    """The rotating buffers in which finished tiles gather, to be stored by one instruction."""

    buffers: int
    rows: int
    columns: int
    dtype: str


@dataclass(frozen=True)
class Schedule:
    """One matmul. The fields that `MatmulPlan` also has mean what they do there."""

    a: Stream
    b: Stream
    out: Strips
    sum_dtype: str
    factor: float
    """The scale, when there is no tensor of scales."""
    activation: str | None
    block_items: int
    block_m: int
    block_n: int
    split_k: int
    resident: str
    divide: str
    core_cut: int
    """Where the second core's share of the divided axis begins."""


@dataclass(frozen=True)
class ChainSchedule:
    """`activation(a @ b0) @ b1`. The fields that `ChainPlan` also has mean what they do there."""

    a: Stream
    b0: Stream
    b1: Stream
    out: Strips
    activation: str | None
    divide_hidden: bool
    stagger: bool


@dataclass(frozen=True)
class SumSchedule:
    """One sum of partial results: the size of a block, and the epilogue but for its tensors."""

    block_rows: int
    block_columns: int
    factor: float
    activation: str | None
    out_dtype: str
