"""The file of tuned plans. Whatever is wrong with it costs a warning and nothing else."""

import functools
import hashlib
import json
import os
import stat
import warnings
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from nki_kernels.runtime.storage import cache_folder, replacing

FORMAT = 1
LOCK_SECONDS = 10.0
MAX_BYTES = 64 * 2**20


class TuningWarning(UserWarning):
    """The tuning cache could not be used, or a plan could not be timed. The call goes on."""


@dataclass(frozen=True)
class Key:
    """What a plan was tuned for."""

    op: str
    problem: str
    chip: str
    lnc: int


@dataclass(frozen=True)
class Entry:
    """A winner, with what it was timed on."""

    key: Key
    kernel_version: str
    source: str
    plan: dict[str, Any]
    latency_us: float


def cache_file() -> Path:
    """Where tuned plans are kept. It may not exist yet."""
    return cache_folder() / "tuning.json"


@functools.cache
def kernel_version() -> str:
    """A digest of the kernels and planners: when either changes, an old winner proves nothing."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted([*package.glob("kernels/**/*.py"), *package.glob("plan/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def entries_for(key: Key) -> list[Entry]:
    """Every entry for `key`, whatever its version and source. The file is read when it changes."""
    path = cache_file()
    try:
        status = path.stat()
    except OSError:
        return []
    return _index(path, (status.st_ino, status.st_mtime_ns, status.st_size)).get(key, [])


def store(entry: Entry) -> bool:
    """Add `entry`, keeping what other processes add meanwhile. Says whether it was written."""
    path = cache_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            _require_writable(path)
            kept = [old for old in _read(path) if _identity(old) != _identity(entry)]
            entries = [asdict(each) for each in (*kept, entry)]
            with replacing(path) as draft:
                draft.write_text(json.dumps({"format": FORMAT, "entries": entries}, indent=1))
    except OSError as error:
        warn(f"can't be written ({error}), so later calls will not use this result")
        return False
    return True


def warn(trouble: str) -> None:
    """Tell the user what is wrong with the cache."""
    warnings.warn(f"the tuning cache {cache_file()} {trouble}", TuningWarning, stacklevel=2)


def _identity(entry: Entry) -> tuple[Key, str, str]:
    return entry.key, entry.kernel_version, entry.source


def _require_writable(path: Path) -> None:
    """Renaming over a read-only file would succeed, against its owner's wish."""
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR):
        raise PermissionError("it is read-only")


@functools.lru_cache(maxsize=4)
def _index(path: Path, stamp: tuple[int, ...]) -> dict[Key, list[Entry]]:
    index = defaultdict(list)
    for entry in _read(path):
        index[entry.key].append(entry)
    return dict(index)


def _read(path: Path) -> list[Entry]:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise ValueError(f"it is not a file of at most {MAX_BYTES // 2**20} MiB")
        document = json.loads(path.read_bytes())
        if document["format"] == FORMAT:
            return [_parse(fields) for fields in document["entries"]]
        trouble = f"is stale: it has format {document['format']!r}, and this version reads {FORMAT}"
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        trouble = f"is damaged or unreadable ({type(error).__name__}: {error})"
    warn(f"{trouble}. The planner chooses instead; tuning again replaces the file")
    return []


def _parse(fields: dict[str, Any]) -> Entry:
    entry = Entry(**{**fields, "key": Key(**fields["key"])})
    hash(_identity(entry))  # Raises TypeError if a list or an object stands where a name should.
    return entry
