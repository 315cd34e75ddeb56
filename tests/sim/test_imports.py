"""The simulator's modules depend on each other in one direction."""

import graphlib
from pathlib import Path

from tests.project.test_layers import imports_of

ROOT = Path(__file__).parents[2]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    files = {
        file.relative_to(ROOT).with_suffix("").parts: file
        for file in (ROOT / "nki_kernels" / "sim").rglob("*.py")
    }
    graph = {
        module: {tuple(name[:n]) for name in imports_of(file) for n in (-1, None)} & files.keys()
        for module, file in files.items()
    }
    assert ("nki_kernels", "sim", "tensor") in graph["nki_kernels", "sim", "core"]
    graphlib.TopologicalSorter(graph).prepare()
