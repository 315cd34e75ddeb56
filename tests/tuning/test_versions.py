"""A tuned plan outlives upgrades, and goes stale only when its own op changes."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nki_kernels as nk
from nki_kernels.tuning.lookup import noting
from tests.released.tuned_calls import CALLS

pytestmark = [pytest.mark.simulator_only, pytest.mark.filterwarnings("error")]
RELEASED = Path(__file__).parents[1] / "released" / "tuning.json"
ENTRIES = json.loads(RELEASED.read_text())["entries"]
VERSIONS = """
import json
from nki_kernels.core.op import Planner
from nki_kernels.ops.registry import OPS
from nki_kernels.tuning.keys import op_version

tunable = {name: op for name, op in OPS.items() if isinstance(op.plans, Planner)}
print(json.dumps({name: op_version(op.modules) for name, op in tunable.items()}))
"""


@pytest.fixture
def released_cache(cache_folder):
    cache_folder.mkdir()
    return Path(shutil.copy(RELEASED, cache_folder))


@pytest.mark.parametrize(("call", "entry"), list(zip(CALLS, ENTRIES, strict=True)))
def test_the_last_releases_plans_are_used(released_cache, call, entry):
    plans = []
    with nk.using(target=call.target, lnc=call.lnc), noting(plans):
        nk.profile(getattr(nk, call.op), *call.args, **call.options)
    used = dataclasses.asdict(plans[-1])
    shared = used.keys() & entry["plan"].keys()
    assert len(shared) >= 3
    assert {name: used[name] for name in shared} == {name: entry["plan"][name] for name in shared}


def test_tuning_keeps_every_entry_of_the_last_release(released_cache):
    nk.tune(nk.matmul, *CALLS[0].args, **CALLS[0].options, trials=2)
    assert json.loads(released_cache.read_text())["entries"][:-1] == ENTRIES


@pytest.mark.slow
def test_a_change_makes_only_its_own_op_stale(tmp_path):
    package = Path(shutil.copytree(Path(nk.__file__).parent, tmp_path / "nki_kernels"))

    def versions(file="__init__.py", addition=""):
        with (package / file).open("a") as source:
            source.write(addition)
        command = [sys.executable, "-c", VERSIONS]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    before = versions()
    assert versions("kernels/matmul/kernel.py", '# A comment.\n"""And prose."""\n') == before
    for file, op, users in [
        ("kernels/matmul/kernel.py", "matmul", {"gated_mlp"}),
        ("kernels/attention/decode.py", "decode_attention", set()),
        ("ops/rows/softmax_plan.py", "softmax", set()),
    ]:
        after = versions(file, "CHANGED = 1\n")
        assert {name for name in before if after[name] != before[name]} == {op, *users}
        before = after

    # Of the tile layer, an op's version covers only the modules that it uses.
    assert versions("kernels/tiles/__init__.py", "ADDED = 1\n") == before
    after = versions("kernels/tiles/softmax.py", "CHANGED = 1\n")
    assert after["attention"] != before["attention"]
    assert (after["matmul"], after["matmul_chain"]) == (before["matmul"], before["matmul_chain"])
    assert versions("kernels/tiles/transposes.py", "CHANGED = 1\n")["matmul"] != before["matmul"]
