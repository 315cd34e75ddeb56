"""The cache of compiled kernels, against the SDK's double."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest

import nki_kernels as nk
from nki_kernels.runtime.neffs import compiled, entry_name
from nki_kernels.runtime.profiling import launches_of
from tests.sdk_double.install import restart
from tests.trainium.helpers import KERNELS, X, assert_doubled, scaled

pytestmark = [pytest.mark.simulator_only, pytest.mark.usefixtures("cache_folder")]


def neff_of(fn, *args):
    (call,) = launches_of(fn, *args).calls
    return compiled(call)


def entry_of(fn, *args):
    (call,) = launches_of(fn, *args).calls
    return entry_name(call)


def test_all_that_changes_the_code_is_in_the_key(double):
    double(chips=0)
    nki = importlib.import_module("nki")
    names = [entry_of(scaled), entry_of(scaled, X[:2]), entry_of(scaled, X, 3.0)]
    assert entry_of(scaled, X + X) == names[0]
    with nk.using(lnc=1):
        names.append(entry_of(scaled))
    with nk.using(target="trn3"):
        names.append(entry_of(scaled))
    os.environ["NEURON_CC_FLAGS"] = "--optlevel 1"
    names.append(entry_of(scaled))
    nki.__version__ = "0.8.0"
    names.append(entry_of(scaled))
    os.environ["NKI_COMPILER_FRONTEND"] = "custom"
    names.append(entry_of(scaled))
    assert len(set(names)) == 8


@pytest.mark.slow
def test_an_edited_kernel_compiles_again(double, tmp_path):
    double()
    path = tmp_path / "it's mine" / "edited.py"
    path.parent.mkdir()
    shutil.copy(KERNELS, path)
    assert_doubled(nk.load(f"{path}:scaled")(X, 2.0))
    path.write_text(path.read_text().replace("nl.multiply", "nl.add"))
    assert nk.load(f"{path}:scaled")(X, 2.0)[0, 5] == 7


@pytest.mark.slow
def test_processes_that_start_together_share_one_compile(double):
    host = double(chips=0)
    code = "from tests.trainium.test_neff_cache import *; print(neff_of(scaled))"
    children = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(2)
    ]
    paths = {child.communicate()[0].decode().strip() for child in children}
    assert paths == {str(neff_of(scaled))}
    assert len(host.events("compile")) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [("kernel.neff", b"\0" * 99), pytest.param("entry.json", b"[\xff", marks=pytest.mark.slow)],
)
def test_a_damaged_entry_is_compiled_again(double, name, content):
    host = double()
    damaged = neff_of(scaled).with_name(name)
    assert not host.events("execute"), "compiling must take no core"
    damaged.write_bytes(content)
    assert_doubled(scaled())
    restart()
    assert_doubled(scaled())
    assert len(host.events("compile")) == 2


def test_a_cache_that_cannot_be_written_warns_and_works(double, cache_folder):
    double()
    cache_folder.write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="can't be written"):
        assert_doubled(scaled())
