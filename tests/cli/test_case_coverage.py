"""What `verify` doesn't issue, nobody tries on a chip."""

import ast
import sys
from pathlib import Path

import pytest

from bench.traces import observing, on_machine, trace_shapes
from nki_kernels import kernels
from nki_kernels.cli.catalogue import CASES
from nki_kernels.runtime.launches import intercepting


def instructions_in(file):
    return {
        f"{file}:{node.lineno}"
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Expr) and ast.unparse(node).startswith("nisa.")
    }


@pytest.mark.slow
@pytest.mark.simulator_only
def test_verify_issues_every_instruction_of_the_matmul_and_row_kernels():
    issued = set()

    def note(_name, _operands):
        kernel = sys._getframe(2)
        issued.add(f"{Path(kernel.f_code.co_filename).resolve()}:{kernel.f_lineno}")

    with on_machine("trn2/2"), observing(note), intercepting(trace_shapes):
        for case in CASES:
            if "attention" not in case.op or "mesh" in case.arguments:
                case.function(**case.arguments)
    folder = Path(kernels.__file__).resolve().parent
    files = [*folder.glob("matmul/*.py"), *folder.glob("rows/*.py")]
    written = set().union(*map(instructions_in, files))
    assert written
    assert sorted(written - issued) == []
