import pytest

import nki_kernels as nk


@pytest.fixture
def many_rounds():
    """Make even small problems run in rounds."""
    with nk.using(small_partial_bytes=1):
        yield
