"""The totals of one launch."""

from collections import Counter
from dataclasses import dataclass

from ... import chips
from ..faults import Site
from ..trace import Trace
from . import costs
from .dependencies import Event

ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma")


@dataclass(frozen=True)
class Summary:
    latency_ns: float
    """With the cost of the launch."""
    busy_ns: dict[str, float]
    """By engine, on the core where it is busiest."""
    lines: dict[tuple[Site, str], float]
    """Busy time by source line and engine, as the mean of the cores."""
    flops: int
    """Of every matmul, padding and masked work included."""
    matmul_dtype: str
    hbm_bytes: int
    instructions: int
    """Of the core with the most."""
    peak_sbuf_bytes: int
    peak_psum_bytes: int


def summarise(trace: Trace, events: list[Event]) -> Summary:
    cores = len(trace.programs)
    busy = [dict.fromkeys(ENGINES, 0.0) for _ in range(cores)]
    lines: dict[tuple[Site, str], float] = {}
    flops: Counter[str] = Counter()
    transfers: Counter[tuple[int, str]] = Counter()
    hbm_bytes = 0
    for event in events:
        instruction, time = event.instruction, event.end - event.start
        if instruction.engine == "dma":
            transfers[event.core, event.queue] += 1
            hbm_bytes += costs.hbm_bytes(instruction)
            _, first, last = costs.transfer(instruction, trace.chip)
            time = time * (last - first) / chips.DMA_ENGINES
        elif instruction.name == "nc_matmul" and not instruction.detail:
            moving, result = instruction.reads[0], instruction.writes[0]
            flops[moving.dtype] += 2 * moving.partitions * moving.elements * result.partitions
        busy[event.core][instruction.engine] += time
        line = (instruction.site, instruction.engine)
        lines[line] = lines.get(line, 0.0) + time / cores
    # Small transfers are bound by the making of their descriptors.
    for (core, _), count in transfers.items():
        busy[core]["dma"] = max(busy[core]["dma"], count * chips.DMA_ISSUE_NS)
    return Summary(
        latency_ns=chips.LAUNCH_NS + max((event.done or 0.0 for event in events), default=0.0),
        busy_ns={engine: max(totals[engine] for totals in busy) for engine in ENGINES},
        lines=lines,
        flops=flops.total(),
        matmul_dtype=flops.most_common(1)[0][0] if flops else "bfloat16",
        hbm_bytes=hbm_bytes,
        instructions=max(len(program.instructions) for program in trace.programs),
        peak_sbuf_bytes=max(program.peak_sbuf_bytes for program in trace.programs),
        peak_psum_bytes=max(program.peak_psum_bytes for program in trace.programs),
    )
