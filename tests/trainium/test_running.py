"""Baremetal and sdk-simulator modes, against the SDK's double."""

import os
import sys

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.cli.checking import check
from nki_kernels.runtime import machine
from nki_kernels.runtime.neffs import CompileError
from nki_kernels.runtime.settings import current
from tests.trainium.helpers import KERNELS, Plan, Step, X, assert_doubled, scaled

pytestmark = pytest.mark.simulator_only

# Without a runtime every call starts a process.
WITH_AND_WITHOUT_RUNTIME = pytest.mark.parametrize(
    "runtime", ["nki.runtime:Spike", pytest.param(None, marks=pytest.mark.slow)]
)


@pytest.mark.parametrize("runtime", ["nrtpy:Nrtpy", "nki.runtime:Nrtpy", "nki.runtime:Spike"])
def test_a_kernel_stays_loaded_under_each_spelling_of_the_runtime(double, runtime):
    host = double(runtime=runtime)
    assert_doubled(nk.baremetal(scaled)())
    assert_doubled(nk.baremetal(scaled)(np.asfortranarray(X)))
    assert not nk.baremetal(scaled)(np.zeros_like(X)).any()
    assert [len(host.events(event)) for event in ("load", "execute")] == [1, 3]


@pytest.mark.parametrize(("chip", "lnc"), [("trn1", 1), ("trn2", 2)])
def test_a_chip_sets_the_mode_the_target_and_the_lnc(double, chip, lnc):
    host = double(chip=chip)
    assert_doubled(scaled())
    assert (current().mode, current().chip.name) == ("baremetal", chip)
    assert host.events("execute")[0]["lnc"] == lnc


@pytest.mark.parametrize("runtime", ["nki.runtime:Spike", None])
def test_an_op_with_a_plan_and_two_results_runs(double, runtime):
    host = double(runtime=runtime)
    q = np.random.default_rng(0).standard_normal((1, 2, 40, 16)).astype(X.dtype)
    arguments = {"q": q, "k": q, "v": q, "causal": True, "return_lse": True}
    out, lse = nk.baremetal(nk.attention)(**arguments)
    assert (out.dtype, lse.dtype) == (X.dtype, np.float32)
    assert [each.wrong for each in check("attention", arguments, (out, lse))] == [0, 0]
    assert len(host.events("execute")) == 1


@pytest.mark.parametrize("mode", ["sdk-simulator", "baremetal"])
def test_plain_records_reach_the_sdk_as_nki_objects_with_their_methods(double, mode):
    double()
    with nk.using(mode):
        assert_doubled(nk.load(f"{KERNELS}:scaled_as_planned")(X, Plan((Step(0.5), Step(1.5)))))


@WITH_AND_WITHOUT_RUNTIME
def test_a_mesh_puts_its_shards_on_separate_visible_cores(double, cache_folder, runtime):
    host = double(runtime=runtime)
    os.environ["NEURON_RT_VISIBLE_CORES"] = "2-3"
    a = np.arange(256 * 8, dtype=np.float32).reshape(256, 8)
    np.testing.assert_array_equal(nk.matmul(a, np.eye(8, dtype="f4"), mesh=nk.Mesh(m=2)), a)
    assert sorted(event["core"] for event in host.events("execute")) == [2, 3]
    assert len(host.events("compile")) == (1 if runtime else 2)


@pytest.mark.parametrize("runtime", ["nki.runtime:Spike", None])
def test_the_result_is_the_chips_even_if_the_sdk_is_told_to_simulate(double, runtime):
    host = double(runtime=runtime, wrong_results=True)
    os.environ["NKI_SIMULATOR"] = "1"
    assert scaled()[-1, -1] == 46 + 100
    assert not host.events("simulate")


@WITH_AND_WITHOUT_RUNTIME
def test_a_compile_error_carries_the_compilers_message(double, cache_folder, runtime):
    double(runtime=runtime, compile_error=["scaled", "[NCC_IBIR228] State buffer is full"])
    with pytest.raises(RuntimeError, match=r"(?s)scaled.*running the backend.*\[NCC_IBIR228\]"):
        scaled()
    assert not list(cache_folder.rglob("entry.json"))


def test_half_a_neff_from_a_killed_compiler_is_not_kept(double, cache_folder):
    double(compiler_killed=True)
    with pytest.raises(CompileError, match="status -9"):
        scaled()
    assert not list(cache_folder.rglob("*.neff"))


@WITH_AND_WITHOUT_RUNTIME
def test_a_busy_core_is_an_error_until_it_is_free(double, runtime):
    host = double(runtime=runtime)
    with host.claim(0), pytest.raises(RuntimeError, match=r"core 0.*not available.*doctor"):
        scaled()
    assert_doubled(scaled())


def test_a_missing_core_is_refused_before_compiling(double):
    host = double()
    with nk.using(device=4), pytest.raises(RuntimeError, match=r"core 4.*has 4 logical cores"):
        scaled()
    assert not host.events("compile")


def test_another_target_than_the_chip_is_refused(double):
    double(chip="trn1")
    with nk.using(target="trn2"), pytest.raises(RuntimeError, match="machine's chip is trn1"):
        scaled()


def test_an_lnc_other_than_the_environments_is_refused(double):
    double()
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = "2"
    with nk.using(lnc=1), pytest.raises(RuntimeError, match="NEURON_LOGICAL_NC_CONFIG=1"):
        scaled()


def test_the_first_launch_decides_the_lnc_of_the_process(double):
    host = double()
    with nk.using(lnc=1):
        assert_doubled(scaled())
    assert host.events("execute")[0]["lnc"] == current().lnc == 1
    with nk.using(lnc=2), pytest.raises(RuntimeError, match="runtime has LNC 1"):
        scaled()


@pytest.mark.slow
def test_the_kernel_longest_unused_is_unloaded(double):
    host = double()
    for factor in (2.0, 3.0, 2.0):
        with nk.using(max_loaded=1):
            assert scaled(factor=factor)[0, 1] == factor
    assert len(host.events("load")) == 3


def test_a_kernel_that_our_simulator_cannot_follow_still_runs(double):
    double()
    kernel = nk.load(f"{KERNELS}:beyond_our_simulator")
    np.testing.assert_array_equal(kernel(X.astype(np.float32)), X.astype(np.float32))
    with pytest.raises(RuntimeError, match="lost an output's dtype"):
        kernel(X)


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
def test_the_sdk_simulator_is_told_the_target_and_the_lnc(double, target, lnc):
    host = double(chips=0)
    with nk.using("sdk-simulator", target, lnc):
        assert_doubled(scaled())
    assert host.events("simulate") == [{"event": "simulate", "target": target, "lnc": lnc}]
    assert "NEURON_PLATFORM_TARGET_OVERRIDE" not in os.environ


def test_an_sdk_without_a_chip_says_that_the_chip_is_missing(double):
    host = double(chips=0)
    assert current().mode == "simulator"
    with pytest.raises(RuntimeError, match="needs a Trainium chip") as raised:
        nk.baremetal(scaled)()
    assert "pip install" not in str(raised.value)
    assert not host.events("compile")


def test_a_bare_machine_says_that_both_are_missing(bare_machine):
    with pytest.raises(RuntimeError, match=r"Trainium chip.*SDK is not installed.*pip install"):
        nk.baremetal(scaled)()
    with nk.using("sdk-simulator"), pytest.raises(RuntimeError, match="SDK is not installed"):
        scaled()


def test_a_chip_without_the_sdk_is_an_error_and_not_a_simulation(bare_machine):
    machine.DEVICE_FOLDER.mkdir()
    (machine.DEVICE_FOLDER / "neuron0").touch()
    with pytest.raises(RuntimeError, match=r"^the Neuron SDK is not installed"):
        scaled()


def test_a_users_file_hides_no_module_of_its_name(double):
    double()
    before = sys.modules.get(KERNELS.stem)
    with nk.using(mode="sdk-simulator"):
        assert_doubled(scaled())
    assert sys.modules.get(KERNELS.stem) is before
