"""Attention forward, beside nki-library's `attention_cte`."""

from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import nki_kernels as nk
from bench.harness import LIBRARY, Job, Plot, Section, Table, Target, bars
from bench.peers import Peers
from nki_kernels.runtime.profiling import launches_of, report_of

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

    def operands(self, dtype: str = "bfloat16") -> list[nk.Spec]:
        heads = (self.heads, self.kv_heads, self.kv_heads)
        return [nk.Spec((1, count, self.length, self.dim), dtype) for count in heads]


LONG = Shape(1, 1, 16384, 128, causal=True)
ONE_CORE = (
    Shape(1, 1, 2048, 128, causal=False),
    Shape(1, 1, 8192, 128, causal=False),
    Shape(4, 1, 4096, 128, causal=True),
    LONG,
    Shape(12, 12, 1024, 64, causal=True),
)
TWO_CORES = Shape(32, 8, 4096, 128, causal=True, lnc=2)
VIDEO = Shape(6, 6, 7854, 128, causal=False)
SHORT = (
    Shape(48, 48, 128, 64, causal=False),
    Shape(12, 12, 197, 64, causal=False),
    Shape(12, 12, 512, 64, causal=False),
    Shape(8, 2, 512, 128, causal=True, lnc=2),
)
TINY = Shape(192, 192, 32, 64, causal=False, lnc=2)
PROMPT = Shape(32, 8, 1024, 128, causal=True, lnc=2)
TUNED = (*SHORT, ONE_CORE[0], ONE_CORE[2], ONE_CORE[4])
TRIALS = 12
WINDOW = 1024
SHARES = {ONE_CORE[1]: 0.8, VIDEO: 0.8, LONG: 0.8, TWO_CORES: 0.75}
COSTS = {
    "`mask` of keys": 1.05,
    "`segment_ids`": 1.2,
    "full `mask`": 1.4,
    "`bias` in bfloat16": 1.4,
    "full `mask` for each head": 1.4,
    "`bias` for each head": 1.4,
}


def ours(shape: Shape, target: str = "trn2", dtype: str = "bfloat16", **options: Any) -> Job:
    call = partial(nk.attention, *shape.operands(dtype), causal=shape.causal, **options)
    return Job(call, shape.lnc, target)


def theirs(shape: Shape, peers: Peers) -> Job:
    kernel = nk.load(f"{peers.path('nki-library', PEER_FILE)}:attention_cte")
    q = nk.Spec((shape.heads, shape.length, shape.dim), "bfloat16")
    kv = nk.Spec((shape.kv_heads, shape.length, shape.dim), "bfloat16")
    options = {"scale": shape.dim**-0.5, "causal_mask": shape.causal, "tp_q": True, "tp_k": True}
    return Job(partial(kernel, q, kv, kv, **options), shape.lnc, peer=True)


def _options() -> tuple[Table, list[Target]]:
    shape = Shape(4, 1, 4096, 128, causal=True)
    square = (shape.length, shape.length)
    variants: dict[str, dict[str, Any]] = {
        "none": {},
        "`return_lse`": {"return_lse": True},
        "`sinks`": {"sinks": nk.Spec((shape.heads,), "float32")},
        "`softcap`": {"softcap": 50.0},
        "`mask` of keys": {"mask": nk.Spec((shape.length,), "bool")},
        "`segment_ids`": {"segment_ids": nk.Spec((shape.length,), "int32")},
        "full `mask`": {"mask": nk.Spec(square, "bool")},
        "`bias` in bfloat16": {"bias": nk.Spec(square, "bfloat16")},
        "full `mask` for each head": {"mask": nk.Spec((shape.heads, *square), "bool")},
        "`bias` for each head": {"bias": nk.Spec((shape.heads, *square), "bfloat16")},
        "the exact path": {"plan": {"exact": True}},
        "float32": {"dtype": "float32"},
        "on trn1": {"target": "trn1"},
        "on trn3": {"target": "trn3"},
    }
    reports = {name: ours(shape, **options).profile() for name, options in variants.items()}
    ratio = {name: r.latency_us / reports["none"].latency_us for name, r in reports.items()}
    with nk.worst_case():
        worst = {name: ours(shape, **options).profile() for name, options in variants.items()}
    again = {n: r.latency_us / reports[n].latency_us for n, r in worst.items() if r.iterations}
    table = Table(
        f"What one change costs at {shape} (modelled)",
        ("Change", "Time (us)", "Against none", "Limiting engine", "All parts again"),
        [
            (
                name,
                f"{r.latency_us:.0f}",
                f"{ratio[name]:.2f}x",
                r.limiting_engine,
                f"{again[name]:.2f}x" if name in again else "",
            )
            for name, r in reports.items()
        ],
    )
    return table, [
        *(_at_most(f"Cost of {name}", ratio[name], most) for name, most in COSTS.items()),
        _at_most("With an option and every part computed again, at worst", max(again.values()), 3),
    ]


def _at_most(what: str, ratio: float, most: float) -> Target:
    return Target(what, ratio, most, "{:.2f}x", at_most=True)


def _paths() -> tuple[Table, list[Target]]:
    """The planner's choice beside the exact path, and beside every part being computed again."""
    rows, against_exact, again, masked = [], [], [], []
    for shape in (TINY, *SHORT, PROMPT, *ONE_CORE, TWO_CORES):
        usual = ours(shape).profile().latency_us
        exact = ours(shape, plan={"exact": True}).profile().latency_us
        with nk.worst_case():
            worst = ours(shape).profile().latency_us
        against_exact.append(usual / exact)
        again.append(worst / usual)
        keys = nk.Spec((shape.length,), "bool")
        masked.append(ours(shape, mask=keys).profile().latency_us / usual)
        times = (f"{us:.0f}" for us in (usual, exact, worst))
        rows.append((shape, *times, f"{again[-1]:.2f}x", f"{masked[-1]:.2f}x"))
    columns = ("Shape", "Usual (us)", "Exact path (us)", "All parts again (us)", "Against usual")
    return Table("With the guard and without (modelled)", (*columns, "`mask` of keys"), rows), [
        _at_most("Cost of `mask` of keys, at worst", max(masked), 1.05),
        _at_most("Against the exact path, at worst", max(against_exact), 1),
        _at_most("With every part computed again, at worst", max(again), 3),
    ]


def _long_heads() -> tuple[Table, list[Target]]:
    rows, targets = [], []
    for shape in (Shape(1, 1, length, 128, causal=True, lnc=2) for length in (2**17, 2**18)):
        with nk.using(target="trn2", lnc=shape.lnc):
            record = launches_of(nk.attention, *shape.operands(), causal=True)
            report, kernels = report_of(record), len({call.key for call in record.calls})
        rows.append(
            (shape, report.launches, f"{report.latency_us / 1e3:.0f}", f"{report.peak_share:.0%}")
        )
        targets.append(Target(f"Compiled kernels at {shape}", kernels, 4, "{:.0f}", True, "traced"))
    columns = ("Shape", "Launches", "Time (ms)", "Of peak")
    return Table(
        "Heads that take several launches, with their merges (modelled)", columns, rows
    ), targets


def _planner() -> tuple[Table, list[Target]]:
    rows, gaps = [], []
    for shape in TUNED:
        with nk.using(mode="simulator", target="trn2", lnc=shape.lnc):
            found = nk.tune(
                nk.attention, *shape.operands(), causal=shape.causal, trials=TRIALS, save=False
            )
        gaps.append(found.speedup - 1)
        rows.append(
            (shape, f"{found.planner_us:.1f}", f"{found.latency_us:.1f}", f"{gaps[-1]:.1%}")
        )
    caption = f"The planner's choice against the best of {TRIALS} that `nk.tune` tries (modelled)"
    return Table(caption, ("Shape", "Planner (us)", "Tuned (us)", "Gap"), rows), [
        Target("Planner behind the tuner, at worst", max(gaps), 0.04, "{:.1%}", at_most=True)
    ]


def run(peers: Peers) -> Section:
    shapes = (*ONE_CORE, TWO_CORES)
    peer_us = {shape: theirs(shape, peers).profile().latency_us for shape in shapes}
    reports = {shape: ours(shape).profile() for shape in shapes}
    speedup = {shape: peer_us[shape] / reports[shape].latency_us for shape in shapes}
    mean = geometric_mean(speedup[shape] for shape in ONE_CORE)
    windowed = ours(LONG, window=WINDOW).profile().latency_us / reports[LONG].latency_us

    more = (_paths(), _options(), _long_heads(), _planner())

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
            "causal mask keeps. Our times include the guard, and assume that no part is computed "
            f"again. {LIBRARY}"
        ),
        tables=[comparison, *(table for table, _ in more)],
        plots=[Plot("attention", "Attention forward on trn2 (modelled)", draw)],
        targets=[
            *(Target(f"Speed-up at {shape}", speedup[shape], 1.3, "{:.2f}x") for shape in ONE_CORE),
            Target("Geometric mean of those", mean, 1.65, "{:.2f}x"),
            Target(f"Speed-up at {TWO_CORES}", speedup[TWO_CORES], 1.6, "{:.2f}x"),
            Target(f"Window of {WINDOW} against {LONG}", windowed, 0.25, "{:.1%}", at_most=True),
            *(
                Target(
                    f"Share of peak at {shape}", ours(shape).profile().peak_share, least, "{:.1%}"
                )
                for shape, least in SHARES.items()
            ),
            Target(
                f"Time at {ONE_CORE[4]}", reports[ONE_CORE[4]].latency_us, 90, "{:.0f} us", True
            ),
            *(target for _, targets in more for target in targets),
        ],
    )
