"""The timing model against times that others have published from real trn2 chips."""

import statistics
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from . import library_mlp
from .harness import Job, Plot, Section, Table, Target
from .peers import Peers
from .points import Point, held_out, listed
from .published import launch_of

METHOD = """
Each kernel runs from its checkout, in our model for trn2. `bench/measurements.json` gives the
repository, commit and origin of each time, and the few edits that make a variant. Many are their
authors' own notes, unreviewed. Nothing validates the model for trn1 or trn3. There are four kinds:

- A **measurement** has a known kernel, shape and LNC.
- An **inferred** time is AWS's, for a later version of the kernel than the one that runs here, and
  doesn't state its LNC. These are small kernels, with half a measurement's weight in the fit.
- A **table** entry is from nki-library's MLP tests, with no date or method, and has a fifth of the
  weight; a tenth for prefill. Left out are a time that repeats another row's, and prefills of over
  4096 x 8192 x 448, which are slow to trace.
- A **bound** is an upper limit from its attention tests.

A third of the points was set aside before the fit, by a hash of their names within each family
(`bench/points.py`), and no constant was fitted to them. They are not wholly unseen. An earlier
model's errors on most of them were known, and they were looked at once (median 4.8%, worst 27.6%)
before the inferred times led to a last change of the launch and vector costs. Most also have a
near twin among the fitted points: the same kernel at another size, or a variant of it. So expect
more error on a new kernel, above all in attention.

The kernels of the `es_t`, `es_heads`, `fb_bwd` and `wan` points were modelled from transcribed
copies of their device code, and have yet to be run from whole checkouts.
"""
MOST_MLP_WORK = 4096 * 8192 * 448
_MARKERS = {"measurement": "o", "inferred": "s", "table": ".", "bound": "v"}


class Result(NamedTuple):
    point: Point
    modelled_us: float
    held_out: bool

    @property
    def error(self) -> float:
        return self.modelled_us / self.point.published_us - 1


def modelled_us(point: Point, peers: Peers) -> float:
    kernel, arguments = launch_of(point, peers)
    job = Job(partial(kernel, **arguments), point.lnc, point.target, peer=True)
    return job.profile().latency_us


def run(peers: Peers) -> Section:
    points = listed() + library_mlp.tabulated(peers)
    aside = held_out(points)
    results = [
        Result(point, modelled_us(point, peers), point.id in aside)
        for point in points
        if point.kind != "table" or library_mlp.Case(**point.args).work <= MOST_MLP_WORK
    ]
    real = [result for result in results if result.point.kind == "measurement"]
    return Section(
        "The timing model against published times",
        METHOD,
        tables=[_summary(results), _each(real)],
        plots=[
            Plot("validation", "Modelled against published", lambda f: _draw(f, results), (6, 5))
        ],
        targets=[
            *_targets(real, "measurements"),
            *_targets([result for result in real if result.held_out], "set aside"),
        ],
    )


def _targets(results: list[Result], name: str) -> list[Target]:
    errors, count = [abs(result.error) for result in results], len(results)
    return [
        Target(
            f"Median error on the {count} {name}", statistics.median(errors), 0.08, "{:.1%}", True
        ),
        Target(f"Worst error on the {count} {name}", max(errors), 0.25, "{:.1%}", True),
    ]


def _summary(results: list[Result]) -> Table:
    groups: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for result in results:
        groups[result.point.kind, result.point.family, _use(result)].append(result.error)
    rows = [
        (
            *group,
            len(errors),
            f"{statistics.median(map(abs, errors)):.1%}",
            f"{statistics.median(errors):+.1%}",
            f"{min(errors):+.0%} to {max(errors):+.0%}",
        )
        for group, errors in sorted(groups.items(), key=lambda g: (g[0][0] == "bound", g[0]))
    ]
    columns = ("Kind", "Family", "Use", "Points", "Median error", "Median difference", "Range")
    return Table(
        "Modelled against published times. Below zero, the model is too fast.", columns, rows
    )


def _each(results: list[Result]) -> Table:
    rows = [
        (
            f"`{result.point.id}`",
            _use(result),
            result.point.confidence,
            f"{result.point.published_us:,.0f}",
            f"{result.modelled_us:,.0f}",
            f"{result.error:+.1%}",
        )
        for result in results
    ]
    columns = ("Kernel", "Use", "Confidence", "Published, us", "Modelled, us", "Difference")
    return Table("Each measurement, and its modelled time.", columns, rows)


def _use(result: Result) -> str:
    return "set aside" if result.held_out else "fitted"


def _draw(figure: Any, results: list[Result]) -> None:
    axes = figure.subplots()
    times = [result.modelled_us for result in results]
    ends = [min(times) / 1.5, max(times) * 1.5]
    low, high = [0.75 * end for end in ends], [1.25 * end for end in ends]
    axes.fill_between(ends, low, high, color="0.9", label="within 25%")
    for kind, marker in reversed(_MARKERS.items()):
        for use, color in (("fitted", "C0"), ("set aside", "C1")):
            chosen = [r for r in results if (r.point.kind, _use(r)) == (kind, use)]
            pairs = [r.point.published_us for r in chosen], [r.modelled_us for r in chosen]
            alpha = 0.9 if kind == "measurement" else 0.4
            axes.loglog(*pairs, marker, color=color, ms=5, alpha=alpha, label=f"{kind}, {use}")
    axes.set(xlabel="published, us", ylabel="modelled, us")
    axes.legend(frameon=False, fontsize="small")
