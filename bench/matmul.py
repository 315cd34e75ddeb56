"""Plain matmuls beside the peers, and what the simulator costs on this host."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import nki_kernels as nk
from nki_kernels.arrays import DTYPES
from nki_kernels.chips import TRN2
from nki_kernels.ops.matmul.plan import plans
from nki_kernels.ops.matmul.problem import MatmulProblem
from nki_kernels.runtime.report import Report

from .harness import Plot, Section, Table, Target, bars
from .matmul_workloads import Workload, cube, hand_tuned, tutorial
from .peers import Peers

SKINNY = Workload(128, 4096, 14336)
SHAPES = [cube(512), cube(1024), cube(2048), cube(4096), Workload(8192, 4096, 8192), SKINNY]
MIB = 2**20

METHOD = (
    "`nk.matmul` in bfloat16 on trn2 at LNC 1, with A stored (M, K) or (K, M) and B stored (K, N) "
    "or (N, K). The peers run unmodified on the same model. *Tutorial* is AWS's "
    "`nki_matmul_fully_optimized_` at the best blocking that a coordinate search finds (on sizes "
    "of at most 4096, where they divide); it takes "
    "only A as (K, M) and B as (K, N), and sums in bfloat16 between its blocks of K. *Hand-tuned* "
    "is nki-autotune's kernel for that layout of A; it takes only 2048-cube, with B as (K, N). "
    "Our other layouts are compared with the peers' own."
)


def run(peers: Peers) -> Section:
    ours = {each: each.profile() for shape in SHAPES for each in shape.in_all_layouts()}
    theirs = {w: _peers_of(w, peers) for w in ours}
    speedups = {
        workload: min(peer.latency_us for peer in theirs[workload] if peer) / report.latency_us
        for workload, report in ours.items()
    }
    rows = [
        [
            *(workload, workload.layout, f"{report.latency_us:,.1f}"),
            *(f"{report.flops_per_s / 1e12:.1f}", f"{report.hbm_gbps:.0f}"),
            *(f"{report.peak_share:.1%}", f"{report.roofline_share:.1%}"),
            *(f"{peer.latency_us:,.1f}" if peer else "" for peer in theirs[workload]),
            f"{speedups[workload]:.2f}x",
        ]
        for workload, report in ours.items()
    ]
    columns = ["M x K x N", "Stored", "us", "TFLOP/s", "GB/s", "Peak", "Roofline"]
    columns += ["Tutorial, us", "Hand-tuned, us", "Speed-up"]
    slowest = Target("Least speed-up over the best peer", min(speedups.values()), 1, "{:.3f}x")
    return Section(
        "Matmul",
        METHOD,
        [Table("Modelled", columns, rows)],
        [Plot("matmul", "Modelled TFLOP/s, A stored (K, M)", _drawing(ours, theirs))],
        [*_modelled_targets(ours), slowest, *_host_targets()],
    )


def _peers_of(workload: Workload, peers: Peers) -> tuple[Report | None, Report | None]:
    plain, tuned = tutorial(peers, workload.m, workload.k, workload.n), hand_tuned(peers, workload)
    return plain.profile() if plain else None, tuned.profile() if tuned else None


def _modelled_targets(ours: dict[Workload, Report]) -> list[Target]:
    def least(shapes: list[Workload], share: str) -> float:
        return min(getattr(ours[w], share) for shape in shapes for w in shape.in_all_layouts())

    def skinny(transpose_b: bool) -> float:
        layouts = [w for w in SKINNY.in_all_layouts() if w.transpose_b == transpose_b]
        return min(ours[workload].roofline_share for workload in layouts)

    cubes = cube(4096).in_all_layouts()
    traffic = max(ours[workload].hbm_bytes for workload in cubes) / MIB
    pair = min(ours[w].latency_us / replace(w, lnc=2).profile().latency_us for w in cubes)
    percent = "{:.1%}"
    return [
        Target("4096-cube and larger, of peak", least(SHAPES[3:5], "peak_share"), 0.97, percent),
        Target("2048-cube, of peak", least([cube(2048)], "peak_share"), 0.89, percent),
        Target(f"{SKINNY}, B as (K, N), of the roofline", skinny(False), 0.90, percent),
        Target(f"{SKINNY}, B as (N, K), of the roofline", skinny(True), 0.85, percent),
        Target("4096-cube, MiB through HBM", traffic, 192, "{:.0f}", at_most=True),
        Target("4096-cube, LNC 2 over LNC 1", pair, 1.9, "{:.2f}x"),
    ]


def _host_targets() -> list[Target]:
    """Each time is the least of three, in CPU seconds, so that other load counts for little."""
    wide = np.random.default_rng(0).standard_normal((2, 4096, 4096), np.float32)
    a, b = wide.astype(DTYPES["bfloat16"])
    with threadpool_limits(1), nk.using(mode="simulator", target="trn2", lnc=1):
        slowdown = _seconds(lambda _: nk.matmul(a, b)) / _seconds(lambda _: wide[0] @ wide[1])
        tracemalloc.start()
        nk.matmul(a, b)
        memory = (a.nbytes + b.nbytes + tracemalloc.get_traced_memory()[1]) / (3 * a.nbytes)
        tracemalloc.stop()
    # Plans and profiles are cached, so each run has a problem of its own.
    unseen = [Workload(4096, 4096, 4096 - 32 * (1 + index)) for index in range(3)]
    profiling = _seconds(lambda index: unseen[index].profile())
    rate = unseen[0].profile().total_instructions / profiling
    problems = [MatmulProblem(8000 + index, 8000, 8000) for index in range(3)]
    planning = _seconds(lambda i: next(plans(problems[i], TRN2, 2, nk.MatmulPlan()))) * 1e3
    measured: dict[str, Any] = {"source": "measured", "at_most": True}
    return [
        Target("Simulating 4096-cube, over numpy's time", slowdown, 4, "{:.1f}x", **measured),
        Target("Its memory, over the operands and result", memory, 4, "{:.1f}x", **measured),
        Target("Instructions profiled a second", rate, 20_000, "{:,.0f}", source="measured"),
        Target("Planning, ms", planning, 50, "{:.0f}", **measured),
    ]


def _seconds(work: Callable[[int], object]) -> float:
    times = []
    for index in range(3):
        start = time.process_time()
        work(index)
        times.append(time.process_time() - start)
    return min(times)


def _drawing(
    ours: dict[Workload, Report], theirs: dict[Workload, tuple[Report | None, Report | None]]
) -> Callable[[Any], None]:
    shown = [replace(shape, transpose_a=True) for shape in SHAPES]

    def rates(times_us: list[float]) -> list[float]:
        return [ours[w].flops / us / 1e6 for w, us in zip(shown, times_us, strict=True)]

    def peer(index: int) -> list[float]:
        return rates([getattr(theirs[w][index], "latency_us", np.nan) for w in shown])

    series: dict[str, Any] = {
        "Roofline": rates([ours[w].roofline_us for w in shown]),
        "nk.matmul": rates([ours[w].latency_us for w in shown]),
        "Tutorial": peer(0),
        "Hand-tuned": peer(1),
    }
    return lambda figure: bars(figure.subplots(), [str(w) for w in shown], series, "TFLOP/s")
