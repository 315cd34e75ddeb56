"""`gated_mlp` at Llama-3-8B's sizes, beside the roofline and nki-library."""

import contextlib
from dataclasses import replace
from functools import partial
from itertools import product

import nki_kernels as nk
from nki_kernels.runtime.report import Report

from . import library_mlp
from .harness import Job, Section, Table, Target
from .norm_and_rope import HIDDEN, PROMPT, WAYS
from .peers import LIBRARY_2_29, Peers

INNER = 14336
SHARES = {1: 0.85, 32: 0.85, PROMPT: 0.9}
METHOD = (
    "Llama-3-8B's MLP with its norm and residual, in bfloat16, on trn2 at LNC 2. A split model's "
    "time is one device's, without the all-reduce. The peer is `mlp` of nki-library 2.29, with the "
    "norm alone, and with the fastest of its tilings for few tokens. Where it is refused, it finds "
    "no tiling that fits SBUF."
)


def run(peers: Peers) -> Section:
    rows, targets = [], []
    for tokens, bound in SHARES.items():
        shares = []
        for name, ways in WAYS.items():
            ours = _ours(tokens, INNER // ways)
            theirs = library_report(peers, tokens, INNER // ways)
            shares.append(ours.roofline_share)
            rows.append(
                (tokens, name, *_cells(ours, ours), ours.limiting_engine, *_cells(theirs, ours))
            )
        what = f"Lowest share of roofline at {tokens} token{'s' * (tokens > 1)}"
        targets.append(Target(what, min(shares), bound, "{:.1%}"))
    columns = ("Tokens", "Model", "Ours", "Of roofline", "Limit", "Library", "Of roofline")
    table = Table("The forward pass (modelled, us)", columns, rows)
    return Section("The gated MLP", METHOD, [table], targets=targets)


def _ours(tokens: int, inner: int) -> Report:
    x, norm_weight = nk.Spec((tokens, HIDDEN), "bfloat16"), nk.Spec((HIDDEN,), "bfloat16")
    shapes = (inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)
    weights = [nk.Spec(shape, "bfloat16") for shape in shapes]
    return Job(partial(nk.gated_mlp, x, *weights, norm_weight=norm_weight, residual=x), 2).profile()


def library_report(peers: Peers, tokens: int, inner: int, codes: str = "NONE") -> Report | None:
    """Under the fastest of its tilings. It fails as it looks for one that overflows SBUF."""
    kernel = nk.load(f"{peers.tree_at('nki-library', LIBRARY_2_29) / library_mlp.KERNEL}:mlp")
    types, reports = kernel.source.imported(simulated=True), []
    for tile_up, tile_down in product((True, False)[: 1 + (tokens < PROMPT)], repeat=2):
        case = library_mlp.Case(1, tokens, HIDDEN, inner, "RMS_NORM", codes, False)
        case = replace(case, tile_up=tile_up, tile_down=tile_down)
        job = Job(partial(kernel, **library_mlp.arguments(case, types)), 2, peer=True)
        with contextlib.suppress(AssertionError, ZeroDivisionError):
            reports.append(job.profile())
    return min(reports, key=lambda report: report.latency_us, default=None)


def _cells(report: Report | None, ours: Report) -> tuple[str, str]:
    if report is None:
        return "refused", ""
    return f"{report.latency_us:,.1f}", f"{ours.roofline_us / report.latency_us:.0%}"
