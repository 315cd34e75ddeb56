"""`grouped_matmul` and its gradients, on groups of uneven sizes."""

from functools import partial

import numpy as np

import nki_kernels as nk
from nki_kernels.runtime.report import Report

from .harness import Job, Section, Table, Target
from .peers import Peers

SHAPES = {"8 groups": (8, 8192, 4096, 14336), "128 groups": (128, 16384, 2048, 1536)}
"""The groups, the rows, K and N."""
SHARE = 0.88


def run(peers: Peers) -> Section:
    rows, reports = [], {}
    for name, (groups, m, k, n) in SHAPES.items():
        sizes = _uneven(groups, m)
        a, b, d_out = (nk.Spec(shape, "bfloat16") for shape in ((m, k), (groups, k, n), (m, n)))
        calls = {
            "forward": partial(nk.grouped_matmul, a, b, sizes),
            "gradient of a": partial(nk.grouped_matmul, d_out, b, sizes, transpose_b=True),
            "gradient of b": partial(nk.grouped_outer, a, d_out, sizes),
        }
        for what, call in calls.items():
            reports[name, what] = report = Job(call, 2).profile()
            rows.append((name, f"{m} x {k} x {n}", what, *_cells(report)))
    method = (
        "In bfloat16, on trn2 at LNC 2, in one launch each. Only real rows count as work. Sizes "
        "are drawn at random, with shares from a Dirichlet distribution of concentration 4. Those "
        f"of the 8 groups are {', '.join(map(str, _uneven(*SHAPES['8 groups'][:2])))}."
    )
    columns = ("Groups", "Rows x K x N", "Product", "Ours", "Of peak", "Of roofline", "Limit")
    share = reports["8 groups", "forward"].peak_share
    target = Target("`grouped_matmul`, 8 uneven groups: share of peak", share, SHARE, "{:.1%}")
    table = Table("Grouped products (modelled, us)", columns, rows)
    return Section("Grouped matmul", method, [table], targets=[target])


def _uneven(groups: int, rows: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.multinomial(rows, rng.dirichlet([4] * groups))


def _cells(report: Report) -> tuple[str, ...]:
    shares = f"{report.peak_share:.0%}", f"{report.roofline_share:.0%}"
    return f"{report.latency_us:,.0f}", *shares, report.limiting_engine
