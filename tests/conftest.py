"""What every test runs under: a mode, a seeded Hypothesis, and a cache folder of its own.

`pytest --mode sdk-simulator` and `pytest --mode baremetal` run the same tests on AWS's simulator
and on a chip. `--hypothesis-profile thorough` draws many more examples, at random.
"""

import importlib
import os

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from nki_kernels.runtime import machine

MODES = ("simulator", "sdk-simulator", "baremetal")
MARKERS = (
    "needs_sdk: needs AWS's Neuron SDK, though no chip",
    "needs_cores(count): under --mode baremetal, needs this many logical cores",
    "needs_chip: runs only under --mode baremetal",
    "simulator_only: tests our simulator or its timing model, so runs only under --mode simulator",
)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=500, derandomize=False, print_blob=True
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--mode", choices=MODES, default="simulator", help="where kernels run")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    os.environ["NKI_KERNELS_MODE"] = config.getoption("mode")


def pytest_runtest_setup(item):
    mode = item.config.getoption("mode")
    if item.get_closest_marker("simulator_only") and mode != "simulator":
        pytest.skip(f"tests our simulator, and the mode is {mode}")
    if item.get_closest_marker("needs_chip") and mode != "baremetal":
        pytest.skip("needs a chip: pass --mode baremetal on a Trainium instance")
    if item.get_closest_marker("needs_sdk"):
        try:
            importlib.import_module("nki")
        except ImportError:
            pytest.skip("needs the Neuron SDK: `nki-kernels doctor` says how to install it")
    if (marker := item.get_closest_marker("needs_cores")) and mode == "baremetal":
        chip = machine.detected_chip()
        cores = machine.logical_cores(chip, chip.max_lnc) if chip else 0
        if cores < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} logical cores, and this process has {cores}")


@pytest.fixture(autouse=True, scope="session")
def _own_cache_and_one_thread(tmp_path_factory):
    """Keep the user's caches out of the tests, and BLAS from spreading small tiles over cores."""
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setenv("NKI_KERNELS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache folder for one test."""
    monkeypatch.setenv("NKI_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
