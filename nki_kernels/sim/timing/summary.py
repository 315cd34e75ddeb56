"""The totals of one launch."""

from collections import Counter
from dataclasses import dataclass

from ... import chips
from ..faults import Site
from ..memory import Allocation
from ..names import HBM
from ..trace import Trace
from .constants import FITTED
from .costs import region_bytes
from .dependencies import Graph
from .schedule import schedule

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
    touched_bytes: int
    """What it reads and writes of its arguments and results, and at most all of each."""
    instructions: int
    """Of the core with the most."""
    total_instructions: int
    peak_sbuf_bytes: int
    peak_psum_bytes: int
    iterations: int
    """Of run-time loops, on one core."""
    assumptions: tuple[str, ...]


def summarise(trace: Trace, graph: Graph) -> Summary:
    latency_ns = schedule(graph)
    busy, lines = _busy(graph)
    flops, moved = _flops(graph), _moved(graph)
    lengths = [program.instructions_run for program in trace.programs]
    return Summary(
        latency_ns=latency_ns,
        busy_ns={engine: max(totals[engine] for totals in busy) for engine in ENGINES},
        lines=lines,
        flops=flops.total(),
        matmul_dtype=flops.most_common(1)[0][0] if flops else "bfloat16",
        hbm_bytes=moved.total(),
        touched_bytes=sum(min(moved[tensor], tensor.nbytes) for tensor in trace.operands),
        instructions=max(lengths),
        total_instructions=sum(lengths),
        peak_sbuf_bytes=max(program.peak_sbuf_bytes for program in trace.programs),
        peak_psum_bytes=max(program.peak_psum_bytes for program in trace.programs),
        iterations=max(program.iterations_run for program in trace.programs),
        assumptions=tuple(trace.assumptions),
    )


def _busy(graph: Graph) -> tuple[list[dict[str, float]], dict[tuple[Site, str], float]]:
    """For each core, the busy time of its engines; and that of each line."""
    costs = graph.forms.costs(graph.chip, FITTED)
    busy = [dict.fromkeys(ENGINES, 0.0) for _ in range(graph.cores)]
    lines: dict[tuple[Site, str], float] = {}
    issuing: dict[tuple[int, str], float] = {}
    for event in graph.events:
        engine, cost = event.instruction.engine, costs[event.form]
        time, issue = event.times * (event.end - event.start), event.times * cost.issue
        if cost.units:  # It takes a share of the 16 DMA engines, or of the array's 16 tiles.
            time *= len(cost.units) / chips.DMA_ENGINES
        if engine == "dma":
            queue = (event.core, event.queue)
            issuing[queue] = issuing.get(queue, 0.0) + issue
            busy[event.core]["gpsimd"] += issue * cost.on_gpsimd
        busy[event.core][engine] += time
        line = (event.instruction.site, engine)
        lines[line] = lines.get(line, 0.0) + time / graph.cores
    # Small transfers are bound by the making of their descriptors.
    for (core, _), time in issuing.items():
        busy[core]["dma"] = max(busy[core]["dma"], time)
    return busy, lines


def _flops(graph: Graph) -> Counter[str]:
    flops: Counter[str] = Counter()
    for event in graph.events:
        instruction = event.instruction
        if instruction.name == "nc_matmul" and not instruction.detail:
            moving, result = instruction.reads[0], instruction.writes[0]
            products = moving.partitions * moving.elements * result.partitions
            flops[moving.dtype] += 2 * products * event.times
    return flops


def _moved(graph: Graph) -> Counter[Allocation | None]:
    """The bytes that DMA reads and writes of each tensor in HBM."""
    moved: Counter[Allocation | None] = Counter()
    for event in graph.events:
        if event.instruction.engine == "dma":
            for region in event.instruction.reads + event.instruction.writes:
                if region.buffer in HBM:
                    moved[region.home] += region_bytes(region) * event.times
    return moved
