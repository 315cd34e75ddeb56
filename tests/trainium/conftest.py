import contextlib
import importlib.util

import pytest

from nki_kernels.runtime import machine
from tests.sdk_double.install import installed, isolated


@pytest.fixture
def double(tmp_path, monkeypatch):
    """Call it to get a host with the SDK's double, on which the mode is left to be detected.

    Each compile starts a process, so tests share their NEFFs unless they ask for `cache_folder`.
    """
    monkeypatch.delenv("NKI_KERNELS_MODE")
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(installed(tmp_path / "host", **settings))


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No chip and no SDK, whatever this machine has. Packages may be put in the folder given."""
    monkeypatch.delenv("NKI_KERNELS_MODE")
    site = tmp_path / "site"
    site.mkdir()
    with isolated() as patch:
        patch.setattr(machine, "DEVICE_FOLDER", tmp_path / "dev")
        patch.syspath_prepend(site)
        if importlib.util.find_spec("nki"):
            pytest.skip("tests a machine without the Neuron SDK, and this one has it")
        yield site
