"""The timing model against times that others have published from real trn2 chips."""

import statistics
from typing import Any

from .harness import Plot, Section, Table, Target
from .peers import Peers
from .published import Point, modelled, points

METHOD = """
Each kernel runs unmodified from its checkout, in our model for trn2. The published times were
measured by their authors; `bench/measurements.json` gives the repository, commit and origin of
each. The model was calibrated on the measurements, so their errors flatter it. The further points
were found afterwards and informed one rule, the choice of an idle engine. Bounds are upper limits
from nki-library's own tests, not measurements. Nothing validates the model for trn1 or trn3.
"""
_MARKERS = {"measurement": "o", "further": "s", "bound": "v"}


def run(peers: Peers) -> Section:
    times = [(point, modelled(point, peers).latency_us) for point in points()]
    real = [(p, abs(time / p.published_us - 1)) for p, time in times if p.kind == "measurement"]
    errors = [error for _, error in real]
    trusted = [error for point, error in real if point.confidence == "high"]
    within = sum(error <= 0.2 for error in errors) / len(errors)
    median = statistics.median(errors)
    return Section(
        "The timing model against published times",
        METHOD,
        tables=[
            _table("Published (measured) and modelled times.", times, "measurement", "further"),
            _table("Regression bounds, and modelled times.", times, "bound"),
        ],
        plots=[
            Plot("validation", "Modelled against published", lambda f: _draw(f, times), (5.5, 5))
        ],
        targets=[
            Target(f"Median error on {len(real)} measurements", median, 0.08, "{:.1%}", True),
            Target("Worst error on a high-confidence point", max(trusted), 0.1, "{:.1%}", True),
            Target("Measurements within 20%", within, 0.8, "{:.0%}"),
        ],
    )


def _table(caption: str, times: list[tuple[Point, float]], *kinds: str) -> Table:
    rows = [
        (
            f"`{point.id}`",
            point.kind,
            point.confidence,
            f"{point.published_us:,.0f}",
            f"{time:,.0f}",
            f"{time / point.published_us - 1:+.1%}",
        )
        for point, time in times
        if point.kind in kinds
    ]
    columns = ("Kernel", "Kind", "Confidence", "Published, us", "Modelled, us", "Difference")
    return Table(caption, columns, rows)


def _draw(figure: Any, times: list[tuple[Point, float]]) -> None:
    axes = figure.subplots()
    ends = [min(time for _, time in times) / 1.5, max(time for _, time in times) * 1.5]
    low, high = [0.8 * end for end in ends], [1.2 * end for end in ends]
    axes.fill_between(ends, low, high, color="0.9", label="within 20%")
    for kind, marker in _MARKERS.items():
        pairs = [(point.published_us, time) for point, time in times if point.kind == kind]
        axes.loglog(*zip(*pairs, strict=True), marker, markersize=5, alpha=0.8, label=kind)
    axes.set(xlabel="published, us", ylabel="modelled, us")
    axes.legend(frameon=False)
