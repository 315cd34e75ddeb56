"""The subcommands as one application, whose failures are plain messages."""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from . import commands

FAILURE = 2
"""The exit status when a command can't do its job. A wrong result or a finding gives 1."""
EXPLAINED = (ValueError, TypeError, OSError, RuntimeError, MemoryError)
"""The errors whose message says all that a user needs."""


def application() -> typer.Typer:
    app = typer.Typer(
        name="nki-kernels",
        help="Matmul and attention kernels for AWS Trainium, with a simulator for any CPU.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        app.command(found.name.replace("_", "-"))(module.command)
    app.callback()(lambda: None)
    return app


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def run(app: typer.Typer, arguments: Sequence[str] | None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="nki-kernels")
        except EXPLAINED as error:
            print(f"error: {str(error) or type(error).__name__}", file=sys.stderr)
            sys.exit(FAILURE)
