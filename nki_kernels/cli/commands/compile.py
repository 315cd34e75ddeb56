"""`nki-kernels compile`"""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from nki_kernels.cli import options
from nki_kernels.cli.catalogue import Case, select
from nki_kernels.cli.probes import Probe
from nki_kernels.cli.progress import showing_progress
from nki_kernels.runtime import sdk
from nki_kernels.runtime.neffs import CompileError, compiled, compiler_flags
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.runtime.settings import Settings, using


def command(
    quick: options.Quick = False,
    only: options.Only = None,
    flags: Annotated[
        str | None, typer.Option(help=f"Flags for neuronx-cc, in place of {sdk.FLAGS_VARIABLE}.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Compiles at a time.")] = 2,
    target: options.Target = None,
    lnc: options.Lnc = None,
    as_json: options.Json = False,
) -> None:
    """Build every kernel family with AWS's compiler. It needs the Neuron SDK, but no chip."""
    cases = select(quick, only)
    if flags is not None:
        os.environ[sdk.FLAGS_VARIABLE] = flags
    with using(target=target, lnc=lnc) as settings:
        head = {"target": settings.chip.name, "lnc": settings.lnc, "flags": compiler_flags()}
    sdk.require_compiler()
    sdk.require_tracer()
    entries: list[dict[str, Any]] = []
    pool = ThreadPoolExecutor(jobs)
    try:
        builds = pool.map(lambda case: _build(case, settings), cases)
        for case in cases:
            with showing_progress() as stages:
                stages.begin(f"compiling {case.name} ({len(entries) + 1} of {len(cases)})")
                entries.append(next(builds))
            if not as_json:
                print(_as_text(entries[-1]), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    failed = sum(bool(entry["errors"]) for entry in entries)
    if as_json:
        print(options.to_json({"ok": not failed} | head | {"cases": entries}))
    else:
        where = f"{head['target']} at LNC {head['lnc']}"
        print(f"{len(entries) - failed} compiled and {failed} failed for {where}; none was run")
    if failed:
        raise typer.Exit(1)


def _build(case: Case | Probe, settings: Settings) -> dict[str, Any]:
    # As a simulator sees it, so that a mesh doesn't ask for this machine's cores.
    with using("simulator", settings.chip.name, settings.lnc):
        # With values, since a cache's kernel depends on the memory under it, which a Spec lacks.
        calls = launches_of(case.function, **case.values()).calls
    neffs, errors = [], []
    for call in {call.key: call for call in calls}.values():
        try:
            neffs.append(str(compiled(call)))
        except CompileError as error:
            errors.append(str(error))
    return {"name": case.name, "neffs": neffs, "errors": errors}


def _as_text(entry: dict[str, Any]) -> str:
    status = "FAILED" if entry["errors"] else "compiled"
    messages = [textwrap.indent(message, "      ") for message in entry["errors"]]
    return "\n".join([f"  {status:<10}{entry['name']}", *messages])
