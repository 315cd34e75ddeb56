"""`nki-kernels verify`"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from nki_kernels.cli import options
from nki_kernels.cli.catalogue import Case, select
from nki_kernels.cli.diagnosis import diagnose
from nki_kernels.cli.probes import Probe
from nki_kernels.cli.progress import showing_progress
from nki_kernels.cli.writing import check_writable
from nki_kernels.ops.registry import OPS
from nki_kernels.runtime.benchmarking import benchmark
from nki_kernels.runtime.modes import require_mode
from nki_kernels.runtime.settings import current, using
from nki_kernels.runtime.storage import replacing
from nki_kernels.sharding.mesh import check_mesh
from nki_kernels.sim.inexact import chip_errors, chip_errors_chosen

REPORT_VERSION = 1


def command(
    quick: options.Quick = False,
    only: options.Only = None,
    report_path: Annotated[
        Path, typer.Option("--report", "--output", "-o", help="Where to write the JSON report.")
    ] = Path("nki-kernels-verify.json"),
    target: options.Target = None,
    lnc: options.Lnc = None,
    mode: options.Mode = None,
    as_json: options.Json = False,
    with_chip_errors: Annotated[
        bool,
        typer.Option(
            "--chip-errors", help="Make the simulator's exp and fp8 sums err as a chip's do."
        ),
    ] = False,
) -> None:
    """Run every kernel family against its numpy reference, time it, and write a JSON report."""
    cases = select(quick, only)
    check_writable(report_path)
    with using(mode, target, lnc) as settings, _injecting(with_chip_errors) as injected:
        require_mode()
        head = {"version": REPORT_VERSION, "mode": settings.mode, "target": settings.chip.name}
        head |= {"lnc": settings.lnc, "machine": {each.subject: each.found for each in diagnose()}}
        head["chip_errors"] = injected
        if not as_json:
            where = f"{settings.mode} mode, {head['target']}, LNC {head['lnc']}"
            print(f"{len(cases)} cases in {where}" + ", with a chip's errors" * injected)
        entries: list[dict[str, Any]] = []
        for case in cases:
            with showing_progress() as stages:
                stages.begin(f"{case.name} ({len(entries) + 1} of {len(cases)})")
                entries.append(_verify(case))
            # Written after every case, so that a run that hangs or is killed leaves its report.
            report = head | _tally(entries, len(cases)) | {"cases": entries}
            with replacing(report_path) as draft:
                draft.write_text(options.to_json(report) + "\n", encoding="utf-8")
            if not as_json:
                print(_as_line(entries[-1]), flush=True)
    counts = ", ".join(f"{report[status]} {status}" for status in ("passed", "failed", "skipped"))
    print(options.to_json(report) if as_json else f"{counts}; the report is in {report_path}")
    if not report["ok"]:
        raise typer.Exit(1)


@contextlib.contextmanager
def _injecting(is_asked_for: bool) -> Iterator[bool]:
    """Gives whether the simulator makes a chip's errors, which the environment may ask for too."""
    mode = current().mode
    if is_asked_for and mode != "simulator":
        raise ValueError(f"--chip-errors is for our simulator: leave it out in {mode} mode")
    injected = mode == "simulator" and (is_asked_for or chip_errors_chosen())
    with chip_errors(injected):
        yield injected


def _verify(case: Case | Probe) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": case.name, "family": case.op, "status": "failed"}
    try:
        if "mesh" in case.arguments:
            check_mesh(case.arguments["mesh"], OPS[case.op])
    except ValueError as too_few_cores:
        return entry | {"status": "skipped", "reason": str(too_few_cores)}
    started = time.perf_counter()
    try:
        op, arguments = case.function, case.values()
        agreement = case.check(arguments, op(**arguments))
        entry["check"] = agreement.to_dict()
        if agreement.wrong:
            entry["reason"] = str(agreement)
        report = benchmark()(op)(**arguments)
        measured = report.latency_us if report.source == "measured" else None
        entry |= {"measured_us": measured, "modelled_us": report.modelled_us}
        entry["report"] = {name: v for name, v in report.to_dict().items() if name != "lines"}
        entry["status"] = "failed" if agreement.wrong else "passed"
    except Exception as error:  # Whatever one case does, the others must still be tried.
        entry["reason"] = "; ".join([*filter(None, [entry.get("reason")]), _described(error)])
    return entry | {"host_seconds": round(time.perf_counter() - started, 2)}


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _tally(entries: list[dict[str, Any]], total: int) -> dict[str, Any]:
    statuses = [entry["status"] for entry in entries]
    counts = {status: statuses.count(status) for status in ("passed", "failed", "skipped")}
    complete = len(entries) == total
    ok = complete and counts["passed"] > 0 and not counts["failed"]
    return {"ok": ok, "complete": complete} | counts


def _as_line(entry: dict[str, Any]) -> str:
    if entry["status"] != "passed":
        return f"  {entry['status'].upper():<8}{entry['name']:<36}{entry['reason']}"
    times = f"{entry['modelled_us']:>9,.1f} us modelled"
    if measured := entry["measured_us"]:
        times = f"{measured:>9,.1f} us measured,{times}"
    return f"  {'passed':<8}{entry['name']:<36}{times}"
