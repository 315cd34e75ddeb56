"""How close the matmul planner comes to the best plan that the tuner finds."""

from dataclasses import replace
from typing import Any

import nki_kernels as nk

from .harness import Job, Section, Table, Target
from .matmul_features import DEEP, LLAMA, NARROW, RAGGED, SPLITS
from .matmul_workloads import Workload, cube
from .peers import Peers

TRIALS = 32
FEW_TRIALS = 8
"""For the deep shapes, which take seconds to model and are already near the peak."""


def cases() -> list[tuple[str, Workload, dict[str, Any]]]:
    """The matmuls that have a target of their own, each with its name and options."""
    wide = {"out_dtype": "float32"}
    gelu = {"bias": nk.Spec((4096,), "bfloat16"), "activation": "gelu"}
    return [
        *(("float32 result", replace(shape, lnc=lnc), wide) for shape in DEEP for lnc in (1, 2)),
        *(
            (f"float32 result, split_k={parts}", replace(shape, lnc=2), wide | {"split_k": parts})
            for shape in DEEP
            for parts in SPLITS
        ),
        ("narrow", NARROW, {}),
        *((name, shape, {}) for name, shape in (LLAMA | RAGGED).items()),
        ("bias and gelu", cube(4096, transpose_a=True), gelu),
        ("fp8", cube(4096, transpose_a=True, dtype="float8_e4m3"), {}),
    ]


def planner_gaps(planner: str, jobs: dict[Any, Job], trials: int = 10) -> tuple[Table, Target]:
    """How far a planner's choice is behind the tuner's best, for calls by their shape."""
    rows, worst = [], 0.0
    for shape, job in jobs.items():
        call: Any = job.call  # a partial of the op
        with nk.using(mode="simulator", target=job.target, lnc=job.lnc):
            found = nk.tune(call.func, *call.args, trials=trials, save=False, **call.keywords)
        worst = max(worst, gap := found.speedup - 1)
        rows.append([shape, f"{found.planner_us:,.1f}", f"{found.latency_us:,.1f}", f"{gap:.1%}"])
    caption = f"Modelled: the planner's choice against the best of {trials} that `nk.tune` tries"
    what = f"{planner} planner behind the tuner, at worst"
    table = Table(caption, ["Shape", "Planner, us", "Tuned, us", "Gap"], rows)
    return table, Target(what, worst, 0.04, "{:.1%}", at_most=True)


def run(peers: Peers) -> Section:
    rows, worst = [], 0.0
    for name, shape, options in cases():
        with nk.using(mode="simulator", target="trn2", lnc=shape.lnc):
            a, b = shape.operands
            trials = FEW_TRIALS if replace(shape, lnc=1) in DEEP else TRIALS
            found = nk.tune(
                nk.matmul, a, b, trials=trials, save=False, **options | shape.transposes
            )
        worst = max(worst, found.speedup - 1)
        times = f"{found.planner_us:,.1f}", f"{found.latency_us:,.1f}", f"{found.speedup - 1:.1%}"
        rows.append(
            [name, shape, shape.lnc, f"{len(found.trials)} of {found.legal_plans:,}", *times]
        )
    columns = ["Case", "M x K x N", "LNC", "Plans tried", "Planner, us", "Tuned, us", "Gap"]
    return Section(
        "Tuning",
        "`nk.tune` on trn2 tries the plans that the planner prices lowest, "
        "then those most like the best so far. The search is not exhaustive.",
        tables=[Table("Modelled: the planner's choice against the tuner's best", columns, rows)],
        targets=[Target("Planner behind the tuner, at worst", worst, 0.03, "{:.1%}", at_most=True)],
    )
