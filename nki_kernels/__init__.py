"""Matmul, attention and fused layers for AWS Trainium in NKI, with a simulator for any CPU.

The public names are in `api.py`. It is imported when one of them is first used, so that the
command line can answer Ctrl-C from its first moment.
"""

import importlib

__version__ = "0.2.0"

TYPE_CHECKING = False  # `typing` takes longer to import than all else here.
if TYPE_CHECKING:
    from .api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        from importlib.util import find_spec

        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f".{name}", __name__)
        api = importlib.import_module(".api", __name__)
        if name not in ("__all__", *api.__all__):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(api, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
