import pytest

import nki_kernels as nk
from tests.sim.helpers import source


@pytest.fixture
def load(tmp_path):
    """Makes a kernel from its body, which can use the helpers of `PREAMBLE`."""

    def load(body):
        (tmp_path / "case.py").write_text(source(body))
        return nk.load(f"{tmp_path / 'case.py'}:kernel")

    return load


@pytest.fixture
def run(load):
    def run(body, *arrays, target="trn2", lnc=1):
        with nk.using(mode="simulator", target=target, lnc=lnc):
            return load(body)(*arrays)

    return run
