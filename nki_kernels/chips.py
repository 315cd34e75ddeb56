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

# Costs that the timing model charges and the planners price. Where the sources leave one open,
# `sim/timing/constants.py` has its range.
LAUNCH_NS = 17_000.0
"""Fitted: starting a kernel on a pair of cores, and seeing both finish."""
ONE_CORE_LAUNCH_SHARE = 0.65
"""Fitted: what is left of that on one core, which has no partner to wait for."""
LOOP_ITERATION_NS = 10_000.0
"""Reported: each iteration of a run-time loop. Besides, iterations don't overlap."""
REORDER_WINDOW = 32
"""Fitted: how many of an engine's next instructions the compiler chooses from."""
SIGNAL_NS = 100.0
"""Fitted: from an engine's result until another engine starts on it."""

STATIONARY_LOAD_CYCLES = 64
"""A matmul lasts at least until the next stationary tile is loaded."""
SCATTERED_LOAD_CYCLES = 2
"""Fitted: for each column of a stationary tile whose elements are scattered."""
FLOAT32_PASSES = 4
MATMUL_GAP_CYCLES = {128: 16, 256: 8, 512: 4}
"""Reported: matmuls of so many moving columns issue every 60, 110 and 215 ns at 2.4 GHz."""
MATMUL_DRAIN_CYCLES = 2 * PARTITIONS
"""Inferred: the last column crosses the array's rows and columns, while the next matmul runs."""
WARM_UP_NS = 3_000.0
"""The tensor engine runs at half rate until it has been half busy for this long."""

VECTOR_SETUP_CYCLES = 60
"""Fitted: what an instruction keeps the vector engine busy for, beyond its elements."""
VECTOR_LATENCY_CYCLES = 146
"""Reported: its result is there this long after its elements' time; 685 ns for 512 on trn2."""
SCALAR_SETUP_CYCLES = 120
"""Fitted: the same for the scalar engine."""
SCALAR_LATENCY_CYCLES = 204
"""Reported: 170 ns at 1.2 GHz."""
VECTOR_ACCUMULATOR_CYCLES = 64
"""Storing what the vector engine has reduced alongside another result."""
SCALAR_ACCUMULATOR_CYCLES = 336
"""Reported: the same takes the scalar engine 280 ns. AWS says 64 cycles, for trn1."""
TABLE_LOAD_NS = 1_300.0
"""Reported: loading another set of activation functions into the scalar engine."""
GPSIMD_SETUP_CYCLES = 150
RUN_TIME_OFFSET_CYCLES = 600
"""The least that a compute instruction takes if an operand has a run-time offset."""

DMA_LATENCY_NS = 2_000.0
"""Fitted: from issuing a transfer until it is seen to be done, beyond the time it moves bytes."""
NOMINAL_DMA_LATENCY_NS = 1_300.0
"""AWS's figure, without the making of descriptors. The model's compiler plans with it."""
DMA_ISSUE_NS = 600.0
"""A DMA queue makes the descriptors of one instruction in this time, whatever its size."""
GATHER_ISSUE_NS = 560.0
"""Reported: the same on GpSimd, which makes them for every gather and scatter, and is busy then."""
GATHER_DESCRIPTOR_NS = 0.74
"""Reported: what each contiguous run adds to that."""
DMA_RUN_NS = 6.0
"""Inferred: a DMA engine's time for each contiguous run. The rate is half at 160 bytes."""
DMA_TRANSPOSE_FROM_HBM = 0.9
"""Share of the DMA rate that a transposing transfer reaches from HBM."""
DMA_TRANSPOSE_ON_CHIP = 0.57
"""The same within SBUF. AWS says 50%; a user measured 250 GB/s on trn2, which this is."""


def launch_ns(lnc: int, of_pair_ns: float = LAUNCH_NS) -> float:
    return of_pair_ns * (ONE_CORE_LAUNCH_SHARE if lnc == 1 else 1)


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
    """For trn2, AWS's 3.5 TB/s a chip. Its DMA guide says 368, which published times exceed."""
    pair_gbps: float
    """What the two cores of an LNC pair get from HBM together (reported by users for trn2)."""
    link_gbps: float
    """Chip to chip, per chip."""
    cores_per_chip: int
    cores_per_host: int
    """Physical cores of the largest instance."""
    max_lnc: int
    hbm_gib: int
    """Of a chip."""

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

    def hbm_bytes(self, lnc: int) -> int:
        """A logical core's share of the chip's memory."""
        return self.hbm_gib * 2**30 * lnc // self.cores_per_chip

    def roofline_us(self, flops: float, hbm_bytes: float, dtype: str, lnc: int) -> float:
        """The launch cost plus the longer of computing at peak and moving the bytes once."""
        compute_ns = flops / (lnc * self.peak_flops(dtype)) * 1e9
        return (launch_ns(lnc) + max(compute_ns, hbm_bytes / self.hbm_gbps(lnc))) / 1e3


TRN1 = Chip(
    "trn1", generation=2, tensor_ghz=2.8, vector_ghz=1.12, scalar_ghz=1.4, sbuf_bytes=180_224,
    dma_gbps=272, pair_gbps=272, link_gbps=384, cores_per_chip=2, cores_per_host=32, max_lnc=1,
    hbm_gib=32,
)  # fmt: skip
TRN2 = Chip(
    "trn2", generation=3, tensor_ghz=2.4, vector_ghz=0.96, scalar_ghz=1.2, sbuf_bytes=212_984,
    dma_gbps=437, pair_gbps=660, link_gbps=1280, cores_per_chip=8, cores_per_host=128, max_lnc=2,
    hbm_gib=96,
)  # fmt: skip
# No figure is published for a trn3 pair: it is trn2's, scaled by the rates of AWS's DMA guide.
TRN3 = Chip(
    "trn3", generation=4, tensor_ghz=2.4, vector_ghz=1.2, scalar_ghz=1.2, sbuf_bytes=245_752,
    dma_gbps=528, pair_gbps=947, link_gbps=2560, cores_per_chip=8, cores_per_host=128, max_lnc=2,
    hbm_gib=144,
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
