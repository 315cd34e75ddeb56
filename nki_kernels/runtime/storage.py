"""Where the package keeps files, and how it writes them so that none is ever seen half written."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`NKI_KERNELS_CACHE`, or else our folder in the user's cache. It may not exist yet."""
    chosen = os.environ.get("NKI_KERNELS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("nki-kernels")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block ends without error."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield draft
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
