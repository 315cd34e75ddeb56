"""Facts about the three Trainium generations, per physical NeuronCore.

Unless a comment says otherwise, a figure is from the architecture guides of the Neuron SDK.
"""

from dataclasses import dataclass

PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
PSUM_BANK_COLUMNS = PSUM_BANK_BYTES // 4
"""Of float32."""
DMA_ENGINES = 16
MAX_STATIONARY = 128
MAX_INSTRUCTIONS = 100_000
"""What one of our launches may unroll to, per core: far larger graphs have failed to compile."""

# Fixed costs that the timing model charges and the planners price.
LAUNCH_NS = 15_000.0
"""Starting a kernel and seeing it finish, as users report it."""
STATIONARY_LOAD_CYCLES = 64
"""AWS: a matmul lasts at least until the next stationary tile is loaded."""
WARM_UP_NS = 3_000.0
"""AWS: the tensor engine runs at half rate until it has been half busy for this long."""
TABLE_LOAD_NS = 1_300.0
"""Reported: loading another activation function's table into the scalar engine."""
DMA_LATENCY_NS = 1_300.0
"""From triggering a transfer until its completion is seen, beyond the time that it moves bytes."""
DMA_ISSUE_NS = 600.0
"""A DMA queue makes the descriptors of one instruction in this time, whatever its size."""
DMA_RUN_NS = 6.0
"""What a DMA engine spends on each contiguous run: half the rate at 140 bytes, 94% at 2 KiB."""
DMA_TRANSPOSE_FROM_HBM = 0.9
"""Share of the DMA rate that a transposing transfer reaches from HBM."""
DMA_TRANSPOSE_ON_CHIP = 0.68
"""The same within SBUF. AWS says 50%; a user measured 250 GB/s on trn2, which this is."""


@dataclass(frozen=True)
class Chip:
    """One generation. Rates are in cycles or bytes per nanosecond."""

    name: str
    generation: int
    tensor_ghz: float
    vector_ghz: float
    scalar_ghz: float
    sbuf_bytes: int
    """Usable bytes per partition."""
    dma_gbps: float
    pair_gbps: float
    """What the two cores of an LNC pair get from HBM together (reported by users for trn2)."""
    link_gbps: float
    """Chip to chip, per chip."""
    cores_per_chip: int
    cores_per_host: int
    """Physical cores of the largest instance."""
    max_lnc: int

    @property
    def has_double_row(self) -> bool:
        """Whether fp8 matmuls can contract two rows a cycle."""
        return self.generation >= 3

    def peak_flops(self, dtype: str = "bfloat16") -> float:
        """FLOP/s of one core's tensor engine on operands of the named dtype."""
        rate = 2 * PARTITIONS * MAX_STATIONARY * self.tensor_ghz * 1e9
        if dtype == "float32":
            return rate / 4
        return 2 * rate if dtype.startswith("float8") and self.has_double_row else rate

    def hbm_gbps(self, lnc: int) -> float:
        """The HBM rate of one logical core."""
        return self.dma_gbps if lnc == 1 else self.pair_gbps

    def roofline_us(self, flops: float, hbm_bytes: float, dtype: str, lnc: int) -> float:
        """The launch cost plus the longer of computing at peak and moving the bytes once."""
        compute_ns = flops / (lnc * self.peak_flops(dtype)) * 1e9
        return (LAUNCH_NS + max(compute_ns, hbm_bytes / self.hbm_gbps(lnc))) / 1e3


TRN1 = Chip(
    "trn1", generation=2, tensor_ghz=2.8, vector_ghz=1.12, scalar_ghz=1.4, sbuf_bytes=180_224,
    dma_gbps=272, pair_gbps=272, link_gbps=384, cores_per_chip=2, cores_per_host=32, max_lnc=1,
)  # fmt: skip
TRN2 = Chip(
    "trn2", generation=3, tensor_ghz=2.4, vector_ghz=0.96, scalar_ghz=1.2, sbuf_bytes=212_984,
    dma_gbps=368, pair_gbps=660, link_gbps=1280, cores_per_chip=8, cores_per_host=128, max_lnc=2,
)  # fmt: skip
# No figure is published for a trn3 pair: it is trn2's, scaled by the DMA rate.
TRN3 = Chip(
    "trn3", generation=4, tensor_ghz=2.4, vector_ghz=1.2, scalar_ghz=1.2, sbuf_bytes=245_752,
    dma_gbps=528, pair_gbps=947, link_gbps=2560, cores_per_chip=8, cores_per_host=128, max_lnc=2,
)  # fmt: skip

CHIPS = {chip.name: chip for chip in (TRN1, TRN2, TRN3)}
_ALIASES = {"inf2": TRN1, "trn1n": TRN1, "gen2": TRN1, "gen3": TRN2, "gen4": TRN3}


def chip_named(target: str) -> Chip:
    """The chip for a target name, in any spelling that AWS's tools take."""
    name = str(target).strip().lower()
    chip = CHIPS.get(name) or _ALIASES.get(name)
    if chip is None:
        raise ValueError(f"target {target!r} is unknown: use one of {', '.join(CHIPS)}")
    return chip
