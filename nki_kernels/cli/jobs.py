"""What the commands that run one op share: limits, the run, the check, the file and the report."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import typer

import nki_kernels as nk
from nki_kernels.arrays import Spec
from nki_kernels.cli.checking import Agreement, as_results, check
from nki_kernels.cli.options import to_json
from nki_kernels.cli.progress import Stages, showing_progress
from nki_kernels.cli.reading import Tensor
from nki_kernels.cli.writing import check_output, write_tensors
from nki_kernels.runtime.benchmarking import benchmark
from nki_kernels.runtime.call import Record
from nki_kernels.runtime.launches import Recording, reporting_progress
from nki_kernels.runtime.modes import require_mode
from nki_kernels.runtime.profiling import launches_of, report_of
from nki_kernels.runtime.report import Report
from nki_kernels.runtime.settings import current

MAX_BYTES = 2 << 30
"""Of the inputs and the result together, with the result counted as float32."""
MAX_INSTRUCTIONS = 2_000_000
"""Over all launches and cores: minutes of simulation."""


@dataclass(frozen=True)
class Job:
    """One call of `nk.<op>`, and its size as far as unchecked shapes tell it."""

    op: str
    inputs: dict[str, Tensor]
    options: dict[str, Any]
    result_elements: int
    instructions: int
    """A low estimate, which refuses a huge problem before it is even planned."""
    result_names: tuple[str, ...] = ("out",)
    planner: Callable[..., Any] | None = None
    """Gives the plan in the form that users pin. Without it the first launch's is shown."""

    @property
    def shapes(self) -> dict[str, Any]:
        return self.options | {name: tensor.spec for name, tensor in self.inputs.items()}


@dataclass(frozen=True)
class _Outcome:
    job: Job
    plan: dict[str, Any]
    report: Report
    results: dict[str, Spec]
    agreements: dict[str, Agreement]
    output: Path | None
    stored: dict[str, str] = field(default_factory=dict)
    """The dtype of each result in the output file; empty if none was written."""

    @property
    def ok(self) -> bool:
        return not any(agreement.wrong for agreement in self.agreements.values())


def run_job(job: Job, output: Path | None, limits: bool, as_json: bool) -> None:
    """Run, check, write and print. Exits with 1, writing nothing, if a result is wrong."""
    if limits:
        _check_limits(job, job.instructions)
    if output is not None:
        sources = [tensor.path for tensor in job.inputs.values() if tensor.path]
        check_output(output, job.result_names, sources)
    require_mode()
    with showing_progress() as stages:
        outcome = _execute(job, output, limits, stages)
    print(to_json(_as_dict(outcome)) if as_json else _as_text(outcome))
    if not outcome.ok:
        raise typer.Exit(1)


def _check_limits(job: Job, instructions: int) -> None:
    nbytes = sum(tensor.spec.nbytes for tensor in job.inputs.values()) + 4 * job.result_elements
    remedy = "use smaller shapes, nk.profile for the time alone, or --no-limits"
    if nbytes > MAX_BYTES:
        raise ValueError(
            f"the inputs and the result take {nbytes / 2**30:,.2f} GiB of memory, "
            f"and the limit is {MAX_BYTES / 2**30:g} GiB: {remedy}"
        )
    if instructions > MAX_INSTRUCTIONS:
        raise ValueError(
            f"the problem takes at least {instructions:,} instructions, "
            f"and the limit is {MAX_INSTRUCTIONS:,}: {remedy}"
        )


def _execute(job: Job, output: Path | None, limits: bool, stages: Stages) -> _Outcome:
    op, mode = getattr(nk, job.op), current().mode
    stages.begin("planning and modelling")
    record = launches_of(op, **job.shapes)
    report, plan = report_of(record), _plan(job, record)
    if limits:
        _check_limits(job, report.total_instructions)

    stages.begin("reading the inputs")
    arguments = job.options | {name: tensor.load() for name, tensor in job.inputs.items()}
    if mode == "simulator":
        stages.begin("simulating", report.total_instructions)
    else:
        stages.begin(f"running in {mode} mode")
    with reporting_progress(stages.advance):
        arrays = [np.asarray(result) for result in as_results(op(**arguments))]
    if mode == "baremetal":
        stages.begin("measuring")
        report = benchmark()(op)(**arguments)

    stages.begin("checking against the reference", 1)
    agreements = check(job.op, arguments, arrays, stages.advance)
    results = dict(zip(job.result_names, arrays, strict=True))
    specs = {name: Spec.of(array) for name, array in results.items()}
    outcome = _Outcome(job, plan, report, specs, dict(zip(specs, agreements, strict=True)), output)
    if output is None or not outcome.ok:
        return outcome
    stages.begin("writing")
    return dataclasses.replace(outcome, stored=write_tensors(output, results))


def _plan(job: Job, record: Recording) -> dict[str, Any]:
    if not record.calls:
        return {}
    if job.planner is not None and "mesh" not in job.options:
        return dataclasses.asdict(job.planner(**job.shapes))
    records = [value for value in record.calls[0].arguments.values() if isinstance(value, Record)]
    return dict(records[0].fields) if records else {}


def _described(spec: Spec) -> dict[str, Any]:
    return {"shape": spec.shape, "dtype": spec.dtype.name}


def _as_dict(outcome: _Outcome) -> dict[str, Any]:
    job = outcome.job
    return {
        "op": job.op,
        "ok": outcome.ok,
        "mode": current().mode,
        "inputs": {
            name: {"source": tensor.label} | _described(tensor.spec)
            for name, tensor in job.inputs.items()
        },
        "options": job.options,
        "results": {
            name: _described(spec) | outcome.agreements[name].to_dict()
            for name, spec in outcome.results.items()
        },
        "output": {"path": outcome.output, "dtypes": outcome.stored} if outcome.stored else None,
        "plan": outcome.plan,
        "report": outcome.report.to_dict(),
    }


def _as_text(outcome: _Outcome) -> str:
    job = outcome.job
    rows = [
        (name, f"{tensor.spec.shape} {tensor.spec.dtype.name}, {_printable(tensor.label)}")
        for name, tensor in job.inputs.items()
    ]
    for label, values in (("options", job.options), ("plan", outcome.plan)):
        rows.append((label, ", ".join(f"{name}={value}" for name, value in values.items())))
    rows += [
        (name, f"{spec.shape} {spec.dtype.name}, {outcome.agreements[name]}")
        for name, spec in outcome.results.items()
    ]
    if outcome.stored:
        stored = ", ".join(f"{name} as {dtype}" for name, dtype in outcome.stored.items())
        rows.append(("written", f"{_printable(str(outcome.output))} ({stored})"))
    elif outcome.output is not None:
        rows.append(("written", "nothing, since the result is wrong"))
    lines = [f"  {label:<13}{text}" for label, text in rows if text]
    return "\n".join([f"{job.op} in {current().mode} mode", *lines, str(outcome.report)])


def _printable(text: str) -> str:
    """A file's name, escaped if the terminal couldn't show it."""
    encoding = sys.stdout.encoding or "utf-8"
    encodable = text.encode(encoding, "replace").decode(encoding) == text
    return text if encodable and text.isprintable() else ascii(text)
