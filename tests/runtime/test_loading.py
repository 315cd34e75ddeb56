"""`nk.load`, `nk.using` and `nk.profile` on a user's own kernels."""

import asyncio
import dataclasses
import json
import pickle
import sys
import threading
import traceback

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.runtime.settings import current

pytestmark = pytest.mark.simulator_only

SCALE = """
from dataclasses import dataclass
import nki
import nki.isa as nisa
import nki.language as nl
{imports}

@dataclass
class Plan(nl.NKIObject):
    factor: float

@nki.jit
def scale(x, plan: Plan):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    if nl.program_id() == 0:
        tile = nl.load(x)
        nisa.tensor_scalar(tile, tile, nl.multiply, plan.factor * {extra})
        nl.store(out, tile)
    return out
"""
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def saved(folder, name="mine.py", extra="1", imports="", encoding="utf-8", newline="\n"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(SCALE.format(extra=extra, imports=imports), encoding=encoding, newline=newline)
    return f"{path}:scale"


@pytest.mark.parametrize("name", ["mine.py", "a-b.py", "at_90.92mfu.py", "with space/json.py"])
def test_any_file_name_loads_and_leaves_no_nki_behind(tmp_path, name):
    np.testing.assert_array_equal(nk.load(saved(tmp_path, name))(X, {"factor": 2}), 2 * X)
    assert "nki" not in sys.modules
    assert sys.modules["json"] is json


def test_a_file_with_a_bom_and_crlf_reads_the_same(tmp_path):
    kernel = nk.load(saved(tmp_path, encoding="utf-8-sig", newline="\r\n"))
    np.testing.assert_array_equal(kernel(X, {"factor": 2}), 2 * X)


def test_an_edit_to_the_file_or_a_sibling_is_seen_by_the_next_load(tmp_path):
    for own, sibling in [(2, 3), (5, 3), (5, 7)]:
        (tmp_path / "helper.py").write_text(f"import nki.language as nl\nK = {sibling}\n")
        kernel = nk.load(saved(tmp_path, extra=f"{own} * helper.K", imports="import helper"))
        np.testing.assert_array_equal(kernel(X, {"factor": 1}), own * sibling * X)


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    first, second = (nk.load(saved(tmp_path / str(n), extra=str(n))) for n in (2, 3))
    assert (first(X, {"factor": 1})[0, 1], second(X, {"factor": 1})[0, 1]) == (2, 3)


def test_a_package_loads_by_name_with_relative_imports_and_our_tile_layer(tmp_path, monkeypatch):
    imports = "from . import K\nfrom nki_kernels.kernels.tiles import TILE"
    saved(tmp_path, "theirs/mine.py", extra="K * TILE", imports=imports)
    (tmp_path / "theirs/__init__.py").write_text("import nki\nK = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    np.testing.assert_array_equal(nk.load("theirs.mine:scale")(X, {"factor": 1}), 256 * X)


def test_strided_and_byte_swapped_inputs_and_dataclass_plans(tmp_path):
    plan = dataclasses.make_dataclass("HostPlan", ["factor", "unused"])(np.float32(3), [])
    for x in (X.T, X[::-1, ::2], X.astype(">f4")):
        np.testing.assert_array_equal(nk.load(saved(tmp_path))(x, plan), 3 * x)


def test_a_traceback_lands_in_the_kernels_source(tmp_path):
    with pytest.raises(ZeroDivisionError) as failure:
        nk.load(saved(tmp_path, extra="1 // 0"))(X, {"factor": 1})
    assert "tensor_scalar" in traceback.extract_tb(failure.tb)[-1].line


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((X,), TypeError, "plan"),
        ((X, {}), TypeError, "plan lacks 'factor'"),
        ((X.astype(np.float64), {"factor": 1}), TypeError, "x is float64"),
        ((X[:0], {"factor": 1}), ValueError, "no empty"),
        ((X.tolist(), {"factor": 1}), TypeError, "x is a list"),
        ((nk.Spec((3, 4), "float32"), {"factor": 1}), TypeError, "only nk.profile"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, error, cause):
    with pytest.raises(error, match=cause):
        nk.load(saved(tmp_path))(*arguments)


@pytest.mark.parametrize("reference", ["mine.py", "no_such_module:f", "json.nothing:f", ":f"])
def test_a_bad_reference_is_a_value_error(reference):
    with pytest.raises(ValueError, match=r"names no kernel|no module"):
        nk.load(reference)


def test_profile_reads_shapes_only_and_its_report_turns_into_json(tmp_path):
    kernel = nk.load(saved(tmp_path))
    report = nk.profile(kernel, nk.Spec(X.shape, "float32"), {"factor": 2})
    assert report == nk.profile(kernel, X, {"factor": 2})
    facts = json.loads(report.to_json())
    assert (facts["source"], facts["hbm_bytes"], facts["instructions"]) == ("modelled", 96, 3)


def test_a_call_pickles_and_its_key_tells_1_from_true(tmp_path):
    kernel = nk.load(saved(tmp_path))
    calls = [launches_of(kernel, X, {"factor": one}).calls[0] for one in (1, 1.0, True)]
    assert len({call.key for call in calls}) == 3
    assert pickle.loads(pickle.dumps(calls[0])).key == calls[0].key


@pytest.fixture
def no_environment(monkeypatch):
    for name in ("NKI_KERNELS_MODE", "NEURON_PLATFORM_TARGET_OVERRIDE", "NEURON_LOGICAL_NC_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


def where():
    return current().chip.name, current().lnc


def test_using_nests_and_the_environment_sets_the_defaults(no_environment):
    assert where() == ("trn2", 2)
    with nk.using(lnc=2), nk.using(target="trn1"):
        assert where() == ("trn1", 1)
    no_environment.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "gen4")
    no_environment.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    with nk.using(target="trn2"):
        assert where() == ("trn2", 1)
    assert where() == ("trn3", 1)
    no_environment.setenv("NEURON_LOGICAL_NC_CONFIG", "4")
    with pytest.raises(ValueError, match="NEURON_LOGICAL_NC_CONFIG"):
        current()


@pytest.mark.parametrize(
    "choice", [{"mode": "gpu"}, {"target": "trn9"}, {"lnc": 0}, {"target": "trn1", "lnc": 2}]
)
def test_an_impossible_choice_is_refused_and_changes_nothing(no_environment, choice):
    with pytest.raises(ValueError, match=r"use |must be"), nk.using(**choice):
        pass
    assert where() == ("trn2", 2)


def test_using_is_per_thread_and_task(no_environment):
    async def task(target):
        with nk.using(target=target):
            await asyncio.sleep(0)
            return where()[0]

    async def both():
        return await asyncio.gather(task("trn1"), task("trn3"))

    seen = []
    with nk.using(target="trn1"):
        thread = threading.Thread(target=lambda: seen.append(where()[0]))
        thread.start()
        thread.join()
    assert seen + asyncio.run(both()) == ["trn2", "trn1", "trn3"]
