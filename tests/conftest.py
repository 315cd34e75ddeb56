"""What every test runs under: a mode, a seeded Hypothesis, and a cache folder of its own.

`pytest --mode sdk-simulator` and `pytest --mode baremetal` run the same tests on AWS's simulator
and on a chip, or with `--sdk-double` on the double of both. On a chip, what asks for another
target or LNC than it has is skipped.
`--hypothesis-profile thorough` draws many more examples, at random.
"""

import contextlib
import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, currently_in_test_context, reject, settings
from threadpoolctl import threadpool_limits

from nki_kernels.runtime import device, machine, sdk
from nki_kernels.runtime.settings import MODES, current
from tests.sdk_double.install import installed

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
    suppress_health_check=[
        HealthCheck.too_slow,
        HealthCheck.data_too_large,
        HealthCheck.filter_too_much,
    ],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=500, derandomize=False, print_blob=True
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--mode", choices=MODES, default="simulator", help="where kernels run")
    parser.addoption("--sdk-double", action="store_true", help="use tests/sdk_double as the SDK")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    mode = os.environ["NKI_KERNELS_MODE"] = config.getoption("mode")
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    if config.getoption("sdk_double"):
        stack.enter_context(installed(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
    try:
        sdk_needs = {"sdk-simulator": sdk.sdk_simulator, "baremetal": device.require_chip}
        sdk_needs.get(mode, lambda: None)()
    except RuntimeError as missing:
        raise pytest.UsageError(f"--mode {mode}: {missing}") from None
    if mode == "baremetal":
        _keep_to_this_chip(stack.enter_context(pytest.MonkeyPatch.context()))


def pytest_collection_finish():
    """Spare the garbage collector from walking PyTorch and every collected test again and again."""
    gc.freeze()


def _keep_to_this_chip(patch):
    """Skip a test, or pass over a drawn example, that asks for hardware which isn't here."""
    require_hardware = device.require_hardware

    def require_or_skip(call):
        try:
            require_hardware(call)
        except device.OtherHardwareError as other:
            if currently_in_test_context():
                reject()
            pytest.skip(str(other))

    patch.setattr(device, "require_hardware", require_or_skip)
    patch.setenv(sdk.LNC_VARIABLE, str(current().lnc))


def pytest_runtest_setup(item):
    mode = item.config.getoption("mode")
    if item.get_closest_marker("simulator_only") and mode != "simulator":
        pytest.skip(f"tests our simulator, and the mode is {mode}")
    if item.get_closest_marker("needs_chip") and mode != "baremetal":
        pytest.skip("needs a chip: pass --mode baremetal on a Trainium instance")
    if item.get_closest_marker("needs_sdk") and (problem := sdk.sdk_problem()):
        pytest.skip(f"needs the Neuron SDK: {problem}")
    if (marker := item.get_closest_marker("needs_cores")) and mode == "baremetal":
        cores = machine.logical_cores(current().chip, current().lnc)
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
