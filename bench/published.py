"""How to run each published point's kernel from its checkout."""

import ast
import re
import textwrap
from operator import attrgetter
from typing import Any

import nki_kernels as nk
from nki_kernels.runtime.kernel import Kernel

from . import library_mlp
from .decode import tkg_kernel
from .peers import LIBRARY_MAIN, Peers
from .points import Point

_PRELUDE = """
import functools
from typing import *
import nki
import nki.isa as nisa
import nki.language as nl

div_ceil = lambda a, b: -(-a // b)
kernel_assert = lambda *_: None

"""
"""What the files import, with two helpers from nki-library."""


def launch_of(point: Point, peers: Peers) -> tuple[Kernel, dict[str, Any]]:
    """The kernel, and its arguments by name."""
    kernel = _kernel(point, peers)
    module = kernel.source.imported(simulated=True)
    if point.function == "mlp":
        return kernel, library_mlp.arguments(library_mlp.Case(**point.args), module)

    def argument(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return nk.Spec(value, point.dtypes.get(name, point.dtype))
        if isinstance(value, dict):
            return {field: argument(field, item) for field, item in value.items()}
        return attrgetter(value)(module) if isinstance(value, str) and "." in value else value

    given = _attention_cte(**point.args) if point.function == "attention_cte" else point.args
    return kernel, argument("", given)


def _kernel(point: Point, peers: Peers) -> Kernel:
    checkout = point.repo.partition("/")[2]
    if point.function == "attention_tkg":
        return tkg_kernel(peers)
    if checkout == "nki-library":
        at_head = point.commit == LIBRARY_MAIN
        tree = peers.path(checkout) if at_head else peers.tree_at(checkout, point.commit)
        return nk.load(f"{tree / point.path}:{point.function}")
    text = peers.text_at(checkout, point.commit, point.path)
    if point.path.endswith(".rst"):
        blocks = re.findall(r"^\.\. code-block:: python\n((?:[ \t]+.*\n|\n)+)", text, re.MULTILINE)
        text = textwrap.dedent([b for b in blocks if f"def {point.function}(" in b][point.block])
    text = _PRELUDE + _device_code(text)
    for old, new in point.edits.items():
        if old not in text:
            raise ValueError(f"{point.id}: {point.path} has no {old!r} to replace")
        text = text.replace(old, new)
    return nk.load(f"{peers.scratch_file(point.id, text)}:{point.function}")


def _device_code(text: str) -> str:
    """A file's functions and constants, without the host code that would time them."""
    kept: list[ast.stmt] = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef):
            node.args.defaults = [
                d if _is_plain(d) else ast.Constant(None) for d in node.args.defaults
            ]
            kept.append(node)
        elif isinstance(node, ast.Assign) and _is_plain(node):
            kept.append(node)
    return "\n\n".join(ast.unparse(node) for node in kept)


def _is_plain(code: ast.AST) -> bool:
    """Whether it is made of literals and NKI's own names."""
    names = [node for node in ast.walk(code) if isinstance(node, ast.Name)]
    return all(name.id in ("nl", "nisa") for name in names if isinstance(name.ctx, ast.Load))


def _attention_cte(
    bs: int, seqlen_q: int, seqlen_kv: int, d: int, bs_kv: int = 0, **options: Any
) -> dict[str, Any]:
    keys = [bs_kv or bs, seqlen_kv, d]
    return options | {
        "q": [bs, seqlen_q, d] if options.get("tp_q", True) else [bs, d, seqlen_q],
        "k": keys if options.get("tp_k", False) else [keys[0], d, seqlen_kv],
        "v": keys,
    }
