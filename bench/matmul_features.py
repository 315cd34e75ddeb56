"""Split-K, the layers of real models, batches, epilogues and low precision."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import nki_kernels as nk
from nki_kernels.ops.matmul import matmul_plan
from nki_kernels.runtime.report import Report

from .harness import Plot, Section, Table, Target, bars
from .matmul_workloads import Workload, cube, tutorial
from .peers import Peers

DEEP = [
    Workload(512, 32768, 8192),
    Workload(1024, 28672, 8192),
    Workload(3072, 4096, 3072),
    cube(4096),
]
"""With float32 output."""
NARROW = Workload(128, 65536, 128, lnc=2)
LLAMA_PROJECTIONS = {
    "q, o": (4096, 4096),
    "k, v": (4096, 1024),
    "gate, up": (4096, 14336),
    "down": (14336, 4096),
}
LLAMA = {
    f"Llama-3-8B {name}, {tokens}": Workload(tokens, k, n, transpose_b=True, lnc=2)
    for tokens in (1, 16, 128, 2048)
    for name, (k, n) in LLAMA_PROJECTIONS.items()
}
RAGGED = {
    name: Workload(*sizes, transpose_b=True, lnc=2)
    for name, sizes in {
        "GPT-2 c_attn, 1024": (1024, 768, 2304),
        "GPT-2 c_fc, 1024": (1024, 768, 3072),
        "GPT-2 MLP c_proj, 1024": (1024, 3072, 768),
        "GPT-2 lm_head, 128": (128, 768, 50257),
        "GPT-2 lm_head, 1024": (1024, 768, 50257),
        "ViT-B qkv, 197": (197, 768, 2304),
        "ViT-B fc1, 197": (197, 768, 3072),
        "ViT-B fc2, 197": (197, 3072, 768),
        "ViT-B fc1, 8 x 197": (8 * 197, 768, 3072),
    }.items()
}
BATCHES = {
    name: Workload(m, k, n, transpose_b=True, lnc=2, batch=(items,))
    for name, (items, m, k, n) in {
        "Small matrices": (96, 128, 64, 128),
        "ViT-B scores": (96, 197, 64, 197),
        "Large matrices": (8, 1024, 1024, 1024),
    }.items()
}
SPLITS = (2, 4, 8)
RATES = ["us", "TFLOP/s", "GB/s", "Peak", "Roofline"]
PERCENT = "{:.1%}"

METHOD = (
    "`nk.matmul` on trn2, in bfloat16 unless stated. The peer is AWS's tutorial kernel at its best "
    "blocking, on one core, with A stored (K, M) and a bfloat16 result; a blank means that no "
    "blocking of it fits. Layers have their weights stored (N, K), and are named with their tokens."
)


def run(peers: Peers) -> Section:
    section = Section("Split-K, layers, epilogues and low precision", METHOD)
    _deep(section, peers)
    _narrow(section)
    _layers(section)
    _options(section)
    return section


def _rates(report: Report) -> list[str]:
    speeds = f"{report.flops_per_s / 1e12:.1f}", f"{report.hbm_gbps:.0f}"
    shares = f"{report.peak_share:.1%}", f"{report.roofline_share:.1%}"
    return [f"{report.latency_us:,.1f}", *speeds, *shares]


def _deep(section: Section, peers: Peers) -> None:
    runs = [(1, None), (2, None), *((2, split_k) for split_k in SPLITS)]
    reports = {
        (shape, lnc, split_k): replace(shape, lnc=lnc).profile(out_dtype="float32", split_k=split_k)
        for shape in DEEP
        for lnc, split_k in runs
    }
    jobs = {shape: tutorial(peers, shape.m, shape.k, shape.n) for shape in DEEP}
    peer = {shape: job.profile() if job else None for shape, job in jobs.items()}
    rows = []
    for (shape, lnc, split_k), report in reports.items():
        theirs = peer[shape] if lnc == 1 else None
        peer_us = f"{theirs.latency_us:,.1f}" if theirs else ""
        rows.append([shape, lnc, split_k or "planned", *_rates(report), peer_us])
    columns = ["M x K x N", "LNC", "split_k", *RATES, "Tutorial, us"]
    section.tables.append(Table("Modelled, with a float32 result", columns, rows))
    for what, chosen, bound in (
        ("LNC 1", runs[:1], 0.95),
        ("LNC 2", runs[1:2], 0.92),
        ("LNC 2, split_k of 2, 4 and 8", runs[2:], 0.85),
    ):
        least = min(reports[shape, *each].peak_share for shape in DEEP for each in chosen)
        section.targets.append(Target(f"Float32 result, {what}, of peak", least, bound, PERCENT))

    alone = [reports[shape, 1, None] for shape in DEEP]
    series = {
        "Roofline": [report.flops / report.roofline_us / 1e6 for report in alone],
        "nk.matmul": [report.flops_per_s / 1e12 for report in alone],
        "Tutorial": [getattr(peer[shape], "flops_per_s", np.nan) / 1e12 for shape in DEEP],
    }
    draw = _bars([str(shape) for shape in DEEP], series, "TFLOP/s")
    section.plots.append(Plot("matmul-deep", "Modelled TFLOP/s at LNC 1", draw, (8, 3)))


def _narrow(section: Section) -> None:
    planned = NARROW.profile()
    with nk.using(target="trn2", lnc=2):
        plan = matmul_plan(*NARROW.operands)
        unsplit = nk.tune(nk.matmul, *NARROW.operands, split_k=1, save=False, progress=False).report
    parts = (plan and plan.split_k) or 1
    rows = [
        [f"planned: {parts} parts", *_rates(planned)],
        ["best unsplit, tuned", *_rates(unsplit)],
    ]
    section.tables.append(Table(f"Modelled, {NARROW} at LNC 2", ["Plan", *RATES], rows))
    gain = unsplit.latency_us / planned.latency_us
    section.targets.append(Target(f"{NARROW}, split over unsplit", gain, 1.25, "{:.2f}x"))


def _layers(section: Section) -> None:
    workloads = LLAMA | RAGGED | BATCHES
    reports = {name: workload.profile() for name, workload in workloads.items()}
    rows = [[name, workloads[name], *_rates(report)] for name, report in reports.items()]
    section.tables.append(Table("Modelled, at LNC 2", ["Layer", "M x K x N", *RATES], rows))
    for tokens, bound in (((1, 16, 128), 0.82), ((2048,), 0.90)):
        least = min(reports[name].roofline_share for name in LLAMA if LLAMA[name].m in tokens)
        what = f"Llama-3-8B at {', '.join(map(str, tokens))} tokens, of the roofline"
        section.targets.append(Target(what, least, bound, PERCENT))

    streaming = {name: reports[name] for name in LLAMA if LLAMA[name].m <= 128}
    series = {
        "Roofline": [r.least_hbm_bytes / r.roofline_us / 1e3 for r in streaming.values()],
        "nk.matmul": [r.least_hbm_bytes / r.latency_us / 1e3 for r in streaming.values()],
    }
    draw = _bars(list(streaming), series, "GB/s of operands and result")
    section.plots.append(Plot("matmul-llama", "Modelled GB/s at LNC 2", draw))


def _options(section: Section) -> None:
    base = cube(4096, transpose_a=True)
    fp8, float32 = replace(base, dtype="float8_e4m3"), replace(base, dtype="float32")
    bias, residual = nk.Spec((4096,), "bfloat16"), nk.Spec((4096, 4096), "bfloat16")
    reports = {
        "bfloat16": base.profile(),
        "bias and gelu": base.profile(bias=bias, activation="gelu"),
        "bias and residual": base.profile(bias=bias, residual=residual),
        "fp8": fp8.profile(),
        "fp8, A stored (M, K)": replace(fp8, transpose_a=False).profile(),
        "int8": replace(base, dtype="int8").profile(),
        "float32": float32.profile(),
        "float32 computed as bfloat16": float32.profile(compute_dtype="bfloat16"),
        "trn1": base.profile("trn1"),
        "trn1, A stored (M, K)": cube(4096).profile("trn1"),
        "trn3": base.profile("trn3"),
    }
    rows = [[name, *_rates(report)] for name, report in reports.items()]
    caption = "Modelled, 4096-cube at LNC 1, stored (K, M) and (K, N) unless stated"
    section.tables.append(Table(caption, ["Variant", *RATES], rows))
    plain_us = reports["bfloat16"].latency_us
    cost = reports["bias and gelu"].latency_us / plain_us - 1
    section.targets += [
        Target("Cost of bias with gelu at 4096-cube", cost, 0.02, "{:.2%}", at_most=True),
        Target(
            "fp8 over bfloat16 at 4096-cube", plain_us / reports["fp8"].latency_us, 1.85, "{:.2f}x"
        ),
    ]


def _bars(labels: list[str], series: dict[str, Any], unit: str) -> Callable[[Any], None]:
    return lambda figure: bars(figure.subplots(), labels, series, unit)
