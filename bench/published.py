"""Other people's kernels with published times, and how to run each from its checkout."""

import ast
import json
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nki_kernels as nk
from nki_kernels.runtime.kernel import Kernel

from .harness import as_peer
from .peers import Peers

_IMPORTS = "import nki\nimport nki.isa as nisa\nimport nki.language as nl\n\n"


@dataclass(frozen=True)
class Point:
    """One entry of measurements.json."""

    id: str
    kind: str
    """A "measurement", a "further" one found after calibration, or a test's upper "bound"."""
    repo: str
    commit: str
    path: str
    function: str
    args: dict[str, Any]
    dtype: str
    target: str
    lnc: int
    published_us: float
    compiler_flags: list[str] | None
    confidence: str
    note: str
    block: int = 0
    """In a tutorial page, which of the code blocks that define the function."""
    edits: dict[str, str] = field(default_factory=dict)
    """The replacements that give the variant that was measured."""


def points() -> list[Point]:
    text = Path(__file__).with_name("measurements.json").read_text(encoding="utf-8")
    return [Point(**entry) for entry in json.loads(text)]


def modelled(point: Point, peers: Peers) -> nk.Report:
    with as_peer(), nk.using(target=point.target, lnc=point.lnc):
        return nk.profile(_kernel(point, peers), **_arguments(point))


def _kernel(point: Point, peers: Peers) -> Kernel:
    checkout = point.repo.partition("/")[2]
    if checkout == "nki-library":
        return nk.load(f"{peers.path(checkout, point.path)}:{point.function}")
    text = peers.text_at(checkout, point.commit, point.path)
    if point.path.endswith(".rst"):
        blocks = re.findall(r"^\.\. code-block:: python\n((?:[ \t]+.*\n|\n)+)", text, re.MULTILINE)
        text = textwrap.dedent([b for b in blocks if f"def {point.function}(" in b][point.block])
    text = _IMPORTS + _functions_of(text)
    for old, new in point.edits.items():
        if old not in text:
            raise ValueError(f"{point.id}: {point.path} has no {old!r} to replace")
        text = text.replace(old, new)
    return nk.load(f"{peers.scratch_file(point.id, text)}:{point.function}")


def _functions_of(text: str) -> str:
    """A file's functions, without the host code that would time them."""
    kept = [
        node
        for node in ast.parse(text).body
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.ImportFrom) and node.module == "typing")
    ]
    return "\n\n".join(ast.unparse(node) for node in kept)


def _arguments(point: Point) -> dict[str, Any]:
    if point.function != "attention_cte":
        return {name: nk.Spec(shape, point.dtype) for name, shape in point.args.items()}
    options = dict(point.args)
    heads, queries, keys, dim = (options.pop(name) for name in ("bs", "seqlen_q", "seqlen_kv", "d"))
    key_heads = options.pop("bs_kv", heads)
    shapes = {
        "q": (heads, queries, dim) if options.get("tp_q", True) else (heads, dim, queries),
        "k": (key_heads, keys, dim) if options.get("tp_k", False) else (key_heads, dim, keys),
        "v": (key_heads, keys, dim),
    }
    return {name: nk.Spec(shape, point.dtype) for name, shape in shapes.items()} | options
