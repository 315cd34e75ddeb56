"""`nki-kernels doctor`"""

import dataclasses

import typer

from nki_kernels.cli import options
from nki_kernels.cli.diagnosis import diagnose_locally


def command(as_json: options.Json = False) -> None:
    """Show the SDK, the chips and the mode that kernels would run in, and how to mend them."""
    findings = diagnose_locally()
    ready = not any(finding.blocks for finding in findings)
    if as_json:
        listed = [dataclasses.asdict(finding) for finding in findings]
        print(options.to_json({"ok": ready, "findings": listed}))
    else:
        for finding in findings:
            print(f"{finding.subject:<16}{finding.found}")
            if finding.remedy:
                print(f"{'':<16}to mend: {finding.remedy}")
        verdict = "Kernels can run: `nki-kernels verify --quick` checks them."
        print(f"\n{verdict if ready else 'Kernels cannot run in this mode.'}")
    if not ready:
        raise typer.Exit(1)
