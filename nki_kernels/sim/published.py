"""The names and parameters that AWS publishes for NKI 0.7.

`nki_api.json` maps each namespace to its names. Names that share a signature share a line, a
slash separates the required parameters from the optional ones, and null marks a value or a class.
"""

import difflib
import json
from collections.abc import Iterable
from functools import cache
from importlib import resources
from typing import NamedTuple


class Signature(NamedTuple):
    parameters: tuple[str, ...]
    required: int
    """How many of the leading parameters have no default."""


@cache
def namespaces() -> dict[str, dict[str, Signature | None]]:
    """Every name of every namespace, such as "nki.isa" or "nki.isa.engine"."""
    table = json.loads(resources.files(__package__).joinpath("nki_api.json").read_text("utf-8"))
    return {
        namespace: {name: _parse(text) for names, text in rows.items() for name in names.split()}
        for namespace, rows in table.items()
    }


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the nearest known name, if one is near."""
    near = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f": did you mean {near[0]}?" if near else ""


def _parse(text: str | None) -> Signature | None:
    if text is None:
        return None
    required, _, optional = text.partition("/")
    return Signature((*required.split(), *optional.split()), len(required.split()))
