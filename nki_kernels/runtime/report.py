"""How long something takes, and why."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any

from ..chips import chip_named

_DERIVED = ("flops_per_s", "peak_share", "hbm_gbps", "roofline_share", "limiting_engine")


@dataclass(frozen=True)
class Line:
    """The time for which one line of a kernel keeps an engine busy."""

    file: str
    line: int
    engine: str
    busy_us: float


@dataclass(frozen=True)
class Timing:
    """The device times of a benchmark's iterations."""

    median_us: float
    p99_us: float
    min_us: float
    spread_us: float
    iterations: int


@dataclass(frozen=True)
class Report:
    """`source` says whether `latency_us` is "measured" or "modelled". Busy times are modelled."""

    latency_us: float
    source: str
    modelled_us: float
    target: str
    lnc: int
    dtype: str
    flops: float
    """An op's useful work, or all of a loaded kernel's matmuls."""
    hbm_bytes: int
    """What the kernels move to and from HBM."""
    least_hbm_bytes: float
    """The operands and results, once each; of those that a kernel gathers from, what it reads."""
    roofline_us: float
    busy_us: dict[str, float]
    """By engine, on the slowest device."""
    peak_sbuf_bytes: int
    peak_psum_bytes: int
    """Per partition."""
    instructions: int
    """Per core, in the largest launch. A run-time loop's count once for each iteration."""
    total_instructions: int
    """Over all launches and cores."""
    launches: int
    lines: tuple[Line, ...] = ()
    """Costliest first."""
    devices_us: tuple[float, ...] = ()
    transfer_bytes: int = 0
    transfer_us: float = 0.0
    """Modelled traffic between the devices of a mesh, which `latency_us` leaves out."""
    timing: Timing | None = None
    iterations: int = 0
    """Of run-time loops, on the slowest device."""
    assumptions: tuple[str, ...] = ()
    """What the model assumed, where values that it lacks decide."""

    @property
    def with_transfers_us(self) -> float:
        return self.latency_us + self.transfer_us

    @property
    def flops_per_s(self) -> float:
        return _ratio(self.flops, self.latency_us / 1e6)

    @property
    def peak_share(self) -> float:
        cores = self.lnc * max(len(self.devices_us), 1)
        return self.flops_per_s / (cores * chip_named(self.target).peak_flops(self.dtype))

    @property
    def hbm_gbps(self) -> float:
        return _ratio(self.hbm_bytes, self.latency_us * 1e3)

    @property
    def roofline_share(self) -> float:
        return _ratio(self.roofline_us, self.latency_us)

    @property
    def limiting_engine(self) -> str:
        """The busiest engine."""
        return max(self.busy_us, key=lambda engine: self.busy_us[engine])

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {name: getattr(self, name) for name in _DERIVED}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        head = f"{self.latency_us:,.1f} us, {self.source}, for {self.target} at LNC {self.lnc}"
        return "\n".join([head, *(f"  {name:<13}{text}" for name, text in self._rows())])

    def _rows(self) -> list[tuple[str, str]]:
        busy = ", ".join(
            f"{engine} {_ratio(time, self.modelled_us):.0%}"
            for engine, time in self.busy_us.items()
        )
        tflops, mebibytes = self.flops_per_s / 1e12, self.hbm_bytes / 2**20
        launches = f" in the largest of {self.launches} launches" if self.launches > 1 else ""
        idle = _ratio(self.busy_us[self.limiting_engine], self.modelled_us) < 0.5
        limit = self.limiting_engine + ", but mostly waiting" * idle
        rows = [
            ("compute", f"{tflops:.1f} TFLOP/s, {self.peak_share:.1%} of {self.dtype} peak"),
            ("HBM", f"{mebibytes:,.1f} MiB, {self.hbm_gbps:.0f} GB/s"),
            ("roofline", f"{self.roofline_us:,.1f} us, {self.roofline_share:.1%} reached"),
            ("busy", f"{busy} (modelled); limited by {limit}"),
            ("SBUF, PSUM", f"{self.peak_sbuf_bytes:,}, {self.peak_psum_bytes:,} bytes a partition"),
            ("instructions", f"{self.instructions:,} a core{launches}"),
        ]
        if self.iterations:
            rows.append(("loops", f"{self.iterations:,} run-time iterations"))
        rows += [("assumed", assumption) for assumption in self.assumptions]
        if len(self.devices_us) > 1:
            times = f"{min(self.devices_us):,.1f} to {max(self.devices_us):,.1f} us"
            moved = f"{self.transfer_bytes / 2**20:,.1f} MiB"
            moved += f", {self.transfer_us:,.1f} us more (modelled)"
            rows += [("devices", f"{len(self.devices_us)}, each {times}"), ("transfers", moved)]
        if timing := self.timing:
            spread = f"min {timing.min_us:,.1f}, p99 {timing.p99_us:,.1f}"
            spread += f", spread {timing.spread_us:,.1f} us over {timing.iterations} runs"
            rows += [("measured", spread), ("modelled", f"{self.modelled_us:,.1f} us")]
        return rows

    def costliest_lines(self, count: int = 8) -> str:
        return "\n".join(
            f"{line.busy_us:>12,.1f} us  {line.engine:<7}{os.path.basename(line.file)}:{line.line}"
            for line in self.lines[:count]
        )


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
