"""Not AWS's `nki`: the double of it in tests/sdk_double."""

import os

from tests.sdk_double.compiler import Kernel, simulate
from tests.sdk_double.host import Host

__all__ = ["jit", "simulate"]
__version__ = Host()["version"]

_ARTIFACTS = os.environ.get("NKI_ARTIFACTS_DIR")  # Like the real one, it reads this only once.


def jit(fn):
    return Kernel(fn, _ARTIFACTS)
