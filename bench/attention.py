"""Attention forward, beside nki-library's `attention_cte`."""

from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import nki_kernels as nk
from bench.harness import LIBRARY, Job, Plot, Section, Table, Target, bars
from bench.peers import Peers

PEER_FILE = "src/nkilib_src/nkilib/core/attention/attention_cte.py"


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    length: int
    dim: int
    causal: bool
    lnc: int = 1

    def __str__(self) -> str:
        notes = ", causal" * self.causal + ", LNC 2" * (self.lnc == 2)
        return f"{self.heads}/{self.kv_heads} x {self.length} x {self.dim}{notes}"


LONG = Shape(1, 1, 16384, 128, causal=True)
ONE_CORE = (
    Shape(1, 1, 2048, 128, causal=False),
    Shape(1, 1, 8192, 128, causal=False),
    Shape(4, 1, 4096, 128, causal=True),
    LONG,
    Shape(12, 12, 1024, 64, causal=True),
)
TWO_CORES = Shape(32, 8, 4096, 128, causal=True, lnc=2)
WINDOW = 1024


def ours(shape: Shape, target: str = "trn2", dtype: str = "bfloat16", **options: Any) -> Job:
    q = nk.Spec((1, shape.heads, shape.length, shape.dim), dtype)
    kv = nk.Spec((1, shape.kv_heads, shape.length, shape.dim), dtype)
    return Job(partial(nk.attention, q, kv, kv, causal=shape.causal, **options), shape.lnc, target)


def theirs(shape: Shape, peers: Peers) -> Job:
    kernel = nk.load(f"{peers.path('nki-library', PEER_FILE)}:attention_cte")
    q = nk.Spec((shape.heads, shape.length, shape.dim), "bfloat16")
    kv = nk.Spec((shape.kv_heads, shape.length, shape.dim), "bfloat16")
    options = {"scale": shape.dim**-0.5, "causal_mask": shape.causal, "tp_q": True, "tp_k": True}
    return Job(partial(kernel, q, kv, kv, **options), shape.lnc, peer=True)


def _options_table() -> Table:
    shape = Shape(4, 1, 4096, 128, causal=True)
    square = (shape.length, shape.length)
    variants: dict[str, dict[str, Any]] = {
        "none": {},
        "`return_lse`": {"return_lse": True},
        "`sinks`": {"sinks": nk.Spec((shape.heads,), "float32")},
        "`softcap`": {"softcap": 50.0},
        "`mask`": {"mask": nk.Spec(square, "bool")},
        "`segment_ids`": {"segment_ids": nk.Spec((shape.length,), "int32")},
        "`bias` in bfloat16": {"bias": nk.Spec(square, "bfloat16")},
        "float32": {"dtype": "float32"},
        "on trn1": {"target": "trn1"},
        "on trn3": {"target": "trn3"},
    }
    reports = {name: ours(shape, **options).profile() for name, options in variants.items()}
    plain = reports["none"].latency_us
    return Table(
        f"What one change costs at {shape} (modelled)",
        ("Change", "Time (us)", "Against none", "Limiting engine"),
        [
            (name, f"{r.latency_us:.0f}", f"{r.latency_us / plain:.2f}x", r.limiting_engine)
            for name, r in reports.items()
        ],
    )


def run(peers: Peers) -> Section:
    shapes = (*ONE_CORE, TWO_CORES)
    peer_us = {shape: theirs(shape, peers).profile().latency_us for shape in shapes}
    reports = {shape: ours(shape).profile() for shape in shapes}
    speedup = {shape: peer_us[shape] / reports[shape].latency_us for shape in shapes}
    mean = geometric_mean(speedup[shape] for shape in ONE_CORE)
    windowed = ours(LONG, window=WINDOW).profile().latency_us / reports[LONG].latency_us

    def draw(figure: Any) -> None:
        shares: dict[str, Sequence[float]] = {
            "nki-kernels": [100 * reports[shape].peak_share for shape in shapes],
            "attention_cte": [100 * reports[shape].peak_share / speedup[shape] for shape in shapes],
        }
        bars(figure.subplots(), [str(shape) for shape in shapes], shares, "% of bf16 peak")

    comparison = Table(
        "Heads / key heads x length x dim, trn2, bfloat16 (modelled)",
        ("Shape", "Ours (us)", "attention_cte (us)", "Speed-up", "Of peak", "Limiting engine"),
        [
            (
                str(shape),
                f"{report.latency_us:.0f}",
                f"{peer_us[shape]:.0f}",
                f"{speedup[shape]:.2f}x",
                f"{report.peak_share:.0%}",
                report.limiting_engine,
            )
            for shape, report in reports.items()
        ],
    )
    return Section(
        title="Attention forward",
        method=(
            "`nk.attention` and nki-library's `attention_cte`, unmodified, in the same timing "
            "model. Both get q, k and v as (heads, length, dim), and neither returns softmax "
            "statistics. Times include the launch. Shares of peak count only the scores that the "
            f"causal mask keeps. {LIBRARY}"
        ),
        tables=[comparison, _options_table()],
        plots=[Plot("attention", "Attention forward on trn2 (modelled)", draw)],
        targets=[
            *(Target(f"Speed-up at {shape}", speedup[shape], 1.3, "{:.2f}x") for shape in ONE_CORE),
            Target("Geometric mean of those", mean, 1.65, "{:.2f}x"),
            Target(f"Speed-up at {TWO_CORES}", speedup[TWO_CORES], 1.6, "{:.2f}x"),
            Target(f"Window of {WINDOW} against {LONG}", windowed, 0.25, "{:.1%}", at_most=True),
        ],
    )
