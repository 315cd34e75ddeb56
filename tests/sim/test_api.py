"""The simulator's modules against AWS's published names and parameters."""

import importlib
import inspect
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.sim.api import MODULES
from nki_kernels.sim.launch import collector_paused
from nki_kernels.sim.numerics import Operator
from nki_kernels.sim.published import Signature, namespaces

pytestmark = pytest.mark.simulator_only


def namespace(name):
    module, _, member = name.rpartition(".")
    return MODULES.get(name) or getattr(MODULES[module], member)


PUBLISHED = [
    (space, name, signature)
    for space, members in namespaces().items()
    if space != "nki.collectives"
    for name, signature in members.items()
]
LACKING = [
    f"{space}.{name}"
    for space, name, signature in PUBLISHED
    if signature and space in MODULES and name not in vars(MODULES[space])
]


def test_signatures_match():
    compared = 0
    for space, name, expected in PUBLISHED:
        function = inspect.getattr_static(namespace(space), name, None)
        if expected and function and not isinstance(function, Operator):
            parameters = [
                p for p in inspect.signature(function).parameters.values() if p.name != "self"
            ]
            required = sum(p.default is p.empty for p in parameters)
            assert Signature(tuple(p.name for p in parameters), required) == expected, name
            compared += 1
    assert compared > 80


def test_enums_and_classes_have_every_member():
    for space, name, _ in PUBLISHED:
        if space not in MODULES:
            inspect.getattr_static(namespace(space), name)


def test_operators_take_their_published_keywords(run):
    values = {"x": "t", "y": "t", "axis": "1", "dtype": "uint8", "keepdims": "True"}
    calls = [
        f"nl.{name}({', '.join(f'{key}={values[key]}' for key in signature.parameters)})"
        for name, signature in namespaces()["nki.language"].items()
        if signature and isinstance(vars(MODULES["nki.language"]).get(name), Operator)
        if name not in ("divide", "mod", "fmod", "abs_max", "abs_min", "log1p")
    ]
    results = run(f"t = sb(2, 2, dtype=uint8); return [r.dtype for r in ({', '.join(calls)})]")
    assert len(results) > 45
    assert set(results) == {"uint8"}


def test_nothing_is_offered_that_aws_lacks():
    for space in ("nki.isa", "nki.language"):
        offered = {name for name in vars(MODULES[space]) if not name.startswith("__")}
        assert offered - set(namespaces()[space]) <= {"constants"}


@pytest.mark.parametrize("name", [*LACKING, "nki.collectives.all_reduce"])
def test_what_is_lacking_says_so_by_name(run, name):
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*the simulator lacks {name} "):
        run(f"{name}()")


def test_the_docs_list_what_is_lacking():
    page = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text()
    assert [name for name in LACKING if f"`{name.rpartition('.')[2]}`" not in page] == []


def test_a_name_that_nki_lacks_too_gets_a_suggestion(run):
    with pytest.raises(nk.KernelError, match="has no dma_cpy: did you mean dma_copy"):
        run("nisa.dma_cpy()")


def test_the_constants_are_as_on_the_chip(run):
    body = """
        from nki.isa.constants import oob_mode
        version = nisa.get_nc_version()
        return nl.bfloat16, version >= 3, nl.tile_size.sbuf_fmax_bytes, oob_mode.skip.name
    """
    assert run(body, target="trn1") == ("bfloat16", False, 180_224, "skip")
    assert run(body, target="trn3") == ("bfloat16", True, 245_752, "skip")


def test_unannotated_class_attributes_are_fields(run):
    body = """
        import dataclasses
        @dataclasses.dataclass
        class Plan(nl.NKIObject):
            rows: int = 1
            columns = 2
        return Plan(columns=5).columns
    """
    assert run(body) == 5


def test_a_kernel_recognises_the_hosts_enums(tmp_path, monkeypatch):
    (tmp_path / "case_kinds.py").write_text("import enum\nKind = enum.Enum('Kind', 'one two')\n")
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("case_kinds").Kind
    file = tmp_path / "case.py"
    file.write_text("from case_kinds import Kind\ndef kernel(a):\n    return a == Kind.two\n")
    assert [nk.load(f"{file}:kernel")(member) for member in kind] == [False, True]


@pytest.mark.parametrize("lnc", [1, 2])
def test_a_finished_launch_holds_no_arrays(run, lnc):
    x = np.ones((8, 8), np.float32)
    kept = weakref.ref(x)
    with collector_paused():
        run("nl.load(a)", x, lnc=lnc)
        del x
        assert kept() is None


def test_nki_is_bound_only_for_kernels(run):
    run("pass")
    assert sys.modules.get("nki") is not MODULES["nki"]
