"""AWS's kernels run here unmodified, from the checkouts under `NKI_KERNELS_PEERS`."""

import pytest

import nki_kernels as nk
from bench.peers import MissingPeer, Peers
from nki_kernels.sim.importer import import_simulated


def _checkout(name, folder):
    try:
        return Peers.from_environment().path(name, folder)
    except MissingPeer as missing:
        pytest.skip(str(missing))


@pytest.fixture
def examples():
    return _checkout("aws-neuron-sdk", "nki/examples")


@pytest.fixture
def library():
    return _checkout("nki-library", "src/nkilib_src")


@pytest.fixture
def peers(library):
    return Peers.from_environment()


@pytest.fixture
def attention_module(library):
    """Imports a module of nki-library's attention folder. Even the references import nki."""
    pytest.importorskip("torch")
    return lambda name: import_simulated(str(library), f"nkilib.core.attention.{name}")


@pytest.fixture
def attention_kernel(library):
    return lambda name: nk.load(f"{library}/nkilib/core/attention/{name}.py:{name}")


@pytest.fixture(params=[1, 2], ids=["lnc1", "lnc2"])
def lnc(request):
    with nk.using(target="trn2", lnc=request.param):
        yield request.param
