import pytest

from nki_kernels.sharding import rounds
from nki_kernels.sharding.planner import plan_layout


@pytest.fixture
def many_rounds(monkeypatch):
    """Make even small problems run in rounds."""
    monkeypatch.setattr(rounds, "SMALL_BYTES", 1)
    plan_layout.cache_clear()
    yield
    plan_layout.cache_clear()
