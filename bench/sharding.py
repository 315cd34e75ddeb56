"""How matmul and attention scale over a mesh, and what a mesh costs the host."""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nki_kernels as nk
from bench.harness import Plot, Section, Table, Target
from bench.peers import Peers
from nki_kernels.cli.operands import random_array
from nki_kernels_reference.matmul import matmul, matmul_tolerance

M, N, K = 4096, 20480, 2560
DEVICES = (1, 2, 4, 8, 16, 32, 64)
MATMUL = f"matmul, M x N x K = {M} x {N} x {K}"
CHECKED_ROWS = 256


def bf16(*shape: int) -> nk.Spec:
    return nk.Spec(shape, "bfloat16")


def run(peers: Peers) -> Section:
    with nk.using(mode="simulator", target="trn2", lnc=2):
        section = Section(
            "Sharding",
            "bf16 on trn2 at LNC 2, with `mesh=` a number, so the planner chooses the factors. "
            "*In place* is the slowest device and any merging. *With transfers* adds scattering "
            "the operands from device 0 and gathering the result there.",
        )
        _scaling(section)
        _agreement(section)
        _memory(section)
    return section


def _scaling(section: Section) -> None:
    q, kv, head = bf16(1, 32, 32768, 128), bf16(1, 8, 32768, 128), bf16(1, 1, 32768, 128)
    causal = partial(nk.attention, causal=True)
    calls: dict[str, Any] = {
        MATMUL: (nk.matmul, bf16(M, K), bf16(K, N)),
        "causal attention, 32K, 32/8 heads": (causal, q, kv, kv),
        "causal attention, 32K, one head": (causal, head, head, head),
    }
    curves = {}
    for name, call in calls.items():
        reports = [nk.profile(*call, mesh=count) for count in DEVICES]
        alone = reports[0].latency_us
        curves[name] = {
            "in place": [alone / report.latency_us for report in reports],
            "with transfers": [alone / report.with_transfers_us for report in reports],
        }
        rows = [
            (
                count,
                nk.layout(*call, mesh=count).mesh,
                f"{report.latency_us:,.0f}",
                f"{alone / report.latency_us:.2f}x",
                f"{report.transfer_bytes / 2**20:,.0f}",
                f"{report.transfer_us:,.0f}",
                f"{alone / report.with_transfers_us:.2f}x",
            )
            for count, report in zip(DEVICES, reports, strict=True)
        ]
        columns = (
            "Devices",
            "Mesh",
            "us",
            "In place",
            "MiB moved",
            "Transfer us",
            "With transfers",
        )
        section.tables.append(Table(f"Modelled: {name}", columns, rows))
    section.plots.append(
        Plot("sharding", "Modelled speed-up over one device", partial(_draw, curves), (11.0, 3.8))
    )
    one = nk.profile(*calls[MATMUL]).latency_us
    for mesh in (nk.Mesh(m=4, n=2), 8):
        speedup = one / nk.profile(*calls[MATMUL], mesh=mesh).latency_us
        section.targets.append(Target(f"{MATMUL}, mesh={mesh}, in place", speedup, 7.2, "{:.2f}x"))


def _draw(curves: dict[str, dict[str, list[float]]], figure: Any) -> None:
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (name, lines) in zip(panels, curves.items(), strict=True):
        axes.loglog(DEVICES, DEVICES, ":", color="grey", label="linear", base=2)
        for label, speedups in lines.items():
            axes.plot(DEVICES, speedups, "o-", label=label)
        axes.set_title(name, size=10)
        axes.set_xlabel("logical NeuronCores")
        axes.set_xticks(DEVICES, map(str, DEVICES))
        axes.set_yticks(DEVICES, map(str, DEVICES))
    panels[0].set_ylabel("modelled speed-up")
    panels[0].legend(frameon=False)


def _random(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [random_array(bf16(*shape), generator) for shape in shapes]


def _error(operands: list[np.ndarray], mesh: nk.Mesh) -> float:
    """The largest error of any element, as a share of what it is allowed."""
    a, b = operands
    out = nk.matmul(a, b, mesh=mesh)
    shares = []
    for top in range(0, len(a), CHECKED_ROWS):
        rows = slice(top, top + CHECKED_ROWS)
        error = np.abs(out[rows].astype(np.float64) - matmul(a[rows], b))
        shares.append(np.max(error / matmul_tolerance(a[rows], b)))
    return float(np.max(shares))


def _agreement(section: Section) -> None:
    small = _random((515, 300), (300, 1030))
    errors = {
        "every mesh from 1 x 1 to 4 x 2": np.max(
            [_error(small, nk.Mesh(m=m, n=n)) for m in (1, 2, 3, 4) for n in (1, 2)]
        ),
        f"{MATMUL} on 4 x 2": _error(_random((M, K), (K, N)), nk.Mesh(m=4, n=2)),
    }
    for what, error in errors.items():
        name = f"Simulated error over the tolerance, {what}"
        section.targets.append(Target(name, error, 1.0, at_most=True, source="measured"))


def peak_bytes(op: Callable[..., Any], arrays: list[np.ndarray], mesh: nk.Mesh | None) -> int:
    """The most host memory that the call holds at once, its operands included."""
    tracemalloc.start()
    try:
        op(*arrays, mesh=mesh)
        return tracemalloc.get_traced_memory()[1] + sum(array.nbytes for array in arrays)
    finally:
        tracemalloc.stop()


def _memory(section: Section) -> None:
    causal = partial(nk.attention, causal=True)
    cases: list[tuple[str, Any, list[tuple[int, ...]], nk.Mesh]] = [
        (MATMUL, nk.matmul, [(M, K), (K, N)], nk.Mesh(m=4, n=2)),
        ("matmul, 4096-cube", nk.matmul, [(4096, 4096)] * 2, nk.Mesh(k=8)),
        ("causal attention, 2K, 32 heads", causal, [(1, 32, 2048, 128)] * 3, nk.Mesh(keys=4)),
    ]
    rows = []
    for name, op, shapes, mesh in cases:
        arrays = _random(*shapes)
        alone, sharded = peak_bytes(op, arrays, None), peak_bytes(op, arrays, mesh)
        rows.append((name, mesh, f"{alone / 2**20:,.0f}", f"{sharded / 2**20:,.0f}"))
        what = f"Host memory over the unsharded call's: {name}, {mesh}"
        section.targets.append(Target(what, sharded / alone, 2.0, "{:.2f}x", True, "measured"))
    caption = "Measured in the simulator: peak host memory, the operands included"
    section.tables.append(Table(caption, ("Call", "Mesh", "MiB unsharded", "MiB sharded"), rows))
