import pytest

from nki_kernels.ops.attention import varlen_launch


@pytest.fixture
def in_kernel(monkeypatch):
    """Have the kernel build the table of work, as it does for lengths on a device."""
    monkeypatch.setattr(varlen_launch, "can_read", lambda *arrays: False)


@pytest.fixture(params=["on the host", "in the kernel"])
def table(request):
    if request.param == "in the kernel":
        request.getfixturevalue("in_kernel")
