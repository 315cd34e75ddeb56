"""`nki-kernels check`: what AWS's compiler would refuse in a kernel's text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nki_kernels.sim.check import Finding, Frontend, check


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", exists=True, help="Python files, or folders of them."),
    ],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    frontend: Annotated[
        Frontend,
        typer.Option(help="parser: the subset of NKI 0.3 to 0.6. tracer: NKI 0.7's full Python."),
    ] = Frontend.PARSER,
    every: Annotated[
        bool, typer.Option("--all", help="List each place where a warning repeats.")
    ] = False,
) -> None:
    """Find Python that NKI refuses, and unknown NKI names and arguments. Runs nothing."""
    try:
        verdict = check(*paths, frontend=frontend)
    except OSError as error:
        raise typer.BadParameter(f"cannot read {error.filename}: {error.strerror}") from error
    for finding in verdict.findings if every else verdict.condensed():
        typer.echo(str(finding))
    errors = sum(finding.severity == "error" for finding in verdict.findings)
    warnings = len(verdict.findings) - errors
    if errors and frontend is Frontend.PARSER:
        _mention_tracer(paths, verdict.findings)
    typer.echo(
        f"{_count(verdict.functions, 'device function')} checked: "
        f"{_count(errors, 'error')}, {_count(warnings, 'warning')}"
    )
    if errors or (strict and warnings):
        raise typer.Exit(1)


def _mention_tracer(paths: list[Path], parsed: Sequence[Finding]) -> None:
    """Someone who writes for NKI 0.7 needn't mend what only the old parser refuses."""
    traced = check(*paths, frontend=Frontend.TRACER).findings
    if any(finding.severity == "error" and finding not in traced for finding in parsed):
        note = "note: these are the rules of NKI 0.3 to 0.6; for 0.7 pass --frontend tracer"
        typer.echo(note, err=True)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
