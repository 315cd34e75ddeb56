"""The costs that the sources leave open, as one value, so that a benchmark can vary them."""

from dataclasses import dataclass, field, fields
from typing import Any

from ... import chips


def _open(value: float, low: float, high: float) -> Any:
    return field(default=value, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Constants:
    """`chips.py` says what each is, and docs/timing-model.md where its range comes from."""

    reorder_window: int = _open(chips.REORDER_WINDOW, 16, 256)
    launch_ns: float = _open(chips.LAUNCH_NS, 12_000, 23_000)
    signal_ns: float = _open(chips.SIGNAL_NS, 0, 200)
    scattered_load_cycles: float = _open(chips.SCATTERED_LOAD_CYCLES, 1, 2)
    vector_setup_cycles: float = _open(chips.VECTOR_SETUP_CYCLES, 0, 146)
    scalar_setup_cycles: float = _open(chips.SCALAR_SETUP_CYCLES, 0, 204)
    scalar_accumulator_cycles: float = _open(chips.SCALAR_ACCUMULATOR_CYCLES, 64, 336)
    dma_latency_ns: float = _open(chips.DMA_LATENCY_NS, 1_300, 4_000)
    dma_issue_ns: float = _open(chips.DMA_ISSUE_NS, 100, 700)
    gather_issue_ns: float = _open(chips.GATHER_ISSUE_NS, 560, 1_200)
    dma_run_ns: float = _open(chips.DMA_RUN_NS, 3, 12)
    dma_transpose_on_chip: float = _open(chips.DMA_TRANSPOSE_ON_CHIP, 0.42, 0.57)
    dma_rate_share: float = _open(1.0, 368 / 437, 1.0)
    """Of the chip's `dma_gbps`."""


FITTED = Constants()
RANGES: dict[str, tuple[float, float]] = {f.name: f.metadata["range"] for f in fields(Constants)}
