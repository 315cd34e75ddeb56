"""What the commands that run one op share: limits, the run, the check, the file and the report."""

import dataclasses
import math
import sys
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
from nki_kernels.core.op import Call
from nki_kernels.core.split import estimate
from nki_kernels.ops.registry import OPS
from nki_kernels.runtime.benchmarking import benchmark
from nki_kernels.runtime.launches import reporting_progress
from nki_kernels.runtime.modes import require_mode
from nki_kernels.runtime.profiling import profile
from nki_kernels.runtime.report import Report
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.run import call_of
from nki_kernels.tuning.lookup import noting

_REMEDY = "use smaller shapes, nk.profile for the time alone, or --no-limits"


@dataclass(frozen=True)
class Limits:
    nbytes: float = 2 << 30
    """Of the inputs and the result together, with the result counted as float32."""
    instructions: float = 2_000_000
    """Over all launches and cores: minutes of simulation."""

    @classmethod
    def unless(cls, lifted: bool) -> "Limits":
        return cls(math.inf, math.inf) if lifted else cls()


@dataclass(frozen=True)
class Job:
    """One call of `nk.<op>`."""

    op: str
    inputs: dict[str, Tensor]
    options: dict[str, Any]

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


def run_job(job: Job, output: Path | None, limits: Limits, as_json: bool) -> None:
    """Run, check, write and print. Exits with 1, writing nothing, if a result is wrong."""
    call = call_of(OPS[job.op].function, **job.shapes)
    if call and math.isfinite(limits.nbytes):
        _check_size(call, limits)
    names = list(call.results) if call else ["out"]
    if output is not None:
        sources = [tensor.path for tensor in job.inputs.values() if tensor.path]
        check_output(output, names, sources)
    require_mode()
    with showing_progress() as stages:
        outcome = _execute(job, names, output, limits, stages)
    print(to_json(_as_dict(outcome)) if as_json else _as_text(outcome))
    if not outcome.ok:
        raise typer.Exit(1)


def _check_size(call: Call, limits: Limits) -> None:
    """Refuse a huge problem from its shapes, before its kernels are traced."""
    nbytes = sum(tensor.nbytes for tensor in call.operands.values())
    nbytes += 4 * math.prod(call.results["out"].shape)
    if nbytes > limits.nbytes:
        raise ValueError(
            f"the inputs and the result take {nbytes / 2**30:,.2f} GiB of memory, "
            f"and the limit is {limits.nbytes / 2**30:g} GiB: {_REMEDY}"
        )
    # The planner's count is an upper bound for one core, and seldom twice the true one.
    if call.has_results and (most := estimate(call).instructions) > 2 * limits.instructions:
        _check_instructions(most * current().lnc, limits)


def _check_instructions(instructions: int, limits: Limits) -> None:
    if instructions > limits.instructions:
        raise ValueError(
            f"the problem takes about {instructions:,} instructions, "
            f"and the limit is {limits.instructions:,}: {_REMEDY}"
        )


def _execute(
    job: Job, names: list[str], output: Path | None, limits: Limits, stages: Stages
) -> _Outcome:
    op, mode = getattr(nk, job.op), current().mode
    stages.begin("planning and modelling")
    plans: list[Any] = []
    with noting(plans):
        report = profile(op, **job.shapes)
    plan = dataclasses.asdict(plans[0]) if plans else {}
    _check_instructions(report.total_instructions, limits)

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
    results = dict(zip(names, arrays, strict=True))
    specs = {name: Spec.of(array) for name, array in results.items()}
    outcome = _Outcome(job, plan, report, specs, dict(zip(specs, agreements, strict=True)), output)
    if output is None or not outcome.ok:
        return outcome
    stages.begin("writing")
    return dataclasses.replace(outcome, stored=write_tensors(output, results))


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
