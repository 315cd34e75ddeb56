"""A module imports only from the layers above its own."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

from nki_kernels.ops.registry import OPS

ROOT = Path(__file__).parents[2]
LAYERS = [
    *("errors", "arrays", "checks", "chips", "kernels", "sim", "runtime"),
    *("tuning", "core", "sharding", "ops", "api", "torch", "cli"),
]
FILES = [
    file
    for file in sorted((ROOT / "nki_kernels").rglob("*.py"))
    if file.parent.name != "nki_kernels" or not file.name.startswith("__")
]


def imports_of(file):
    package = file.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def layer_of(file):
    return file.relative_to(ROOT).parts[1].removesuffix(".py")


def forbidden(layer, name):
    if layer == "kernels":
        allowed = ("__future__", "nki", *sys.stdlib_module_names)
        return name[0] not in allowed and name[:2] != ["nki_kernels", "kernels"]
    if name[0] in ("torch", "transformers"):
        return layer != "torch"
    if name[0] != "nki_kernels":
        return False
    if len(name) == 1 or name[1] not in LAYERS:
        return layer not in ("torch", "cli") and name[1:] != ["__version__"]
    return (layer, name[1]) == ("sim", "kernels") or LAYERS.index(name[1]) > LAYERS.index(layer)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_above(layer):
    files = [file for file in FILES if layer_of(file) == layer]
    assert files
    found = [(f.name, ".".join(n)) for f in files for n in imports_of(f) if forbidden(layer, n)]
    assert found == []


def test_every_module_is_in_a_layer():
    assert {layer_of(file) for file in FILES} == set(LAYERS)


def test_no_imports_run_in_a_circle():
    """Also those inside functions. A package stands for its `__init__`."""
    files = {file.relative_to(ROOT).with_suffix("").parts: file for file in FILES}
    modules = {tuple(p for p in parts if p != "__init__"): file for parts, file in files.items()}

    def module_of(name):
        return next((tuple(name[:n]) for n in (len(name), -1) if tuple(name[:n]) in modules), None)

    graph = {name: set(map(module_of, imports_of(file))) - {name} for name, file in modules.items()}
    assert len(graph["nki_kernels", "api"]) > 10
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("layer", ["runtime", "tuning", "core", "sharding"])
def test_the_generic_layers_name_no_op(layer):
    """In code, that is. Prose may give one as an example."""
    trees = [ast.parse(file.read_bytes()) for file in FILES if layer_of(file) == layer]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    words = {node.id for node in nodes if isinstance(node, ast.Name)}
    words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert words.isdisjoint(OPS)


@pytest.mark.parametrize("option", ["softcap", "dropout"])
def test_an_option_of_attention_stands_in_few_files(option):
    """The loss has a softcap of its own, NKI a dropout, and others' models both. None counts."""
    apart = {"loss", "isa", "nl", "models", "multihead", "explaining"}
    others = (
        file for file in FILES if apart.isdisjoint((file.parent.name, file.stem.split("_")[0]))
    )
    files = [file.name for file in others if option in file.read_text(encoding="utf-8").lower()]
    ragged = [name for name in files if name.startswith("varlen")]
    assert 0 < len(files) - len(ragged) <= 16, files
    assert len(ragged) <= 10, ragged


def test_the_references_import_nothing_of_ours():
    names = {name[0] for file in (ROOT / "reference").glob("*.py") for name in imports_of(file)}
    assert "numpy" in names
    assert names.isdisjoint({"nki_kernels", "torch", "nki"})


def test_running_a_kernel_imports_neither_torch_nor_a_module_named_nki():
    script = """
import sys, numpy as np, nki_kernels as nk
with nk.using(mode="simulator"):
    nk.matmul(np.ones((2, 2), "f"), np.ones((2, 2), "f"))
print(sorted({"torch", "nki", "matplotlib"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.strip() == "[]", done.stderr
