"""The file of tuned plans. Whatever is wrong with it costs a warning and nothing else."""

import functools
import itertools
import json
import os
import shutil
import stat
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from nki_kernels.runtime.storage import cache_folder, replacing

FORMAT = 1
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


@dataclass(frozen=True, eq=False)
class Contents:
    """One reading of the file."""

    entries: tuple[Entry, ...]


def cache_file() -> Path:
    """Where tuned plans are kept. It may not exist yet."""
    return cache_folder() / "tuning.json"


def contents() -> Contents | None:
    """What the file holds, if there is one. It is read again when it changes."""
    path = cache_file()
    try:
        status = path.stat()
    except OSError:
        return None
    return _contents(path, (status.st_ino, status.st_mtime_ns, status.st_size))


def store(entry: Entry, lock_seconds: float = 10.0) -> bool:
    """Add `entry`, keeping all else, and what other processes add. Says whether it was written."""
    path = cache_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=lock_seconds):
            _require_writable(path)
            listed = _read(path)
            if listed is None:
                _set_aside(path)
            kept = [old for old in listed or () if not _is_replaced(_parse(old), entry)]
            document = {"format": FORMAT, "entries": [*kept, asdict(entry)]}
            with replacing(path) as draft:
                draft.write_text(json.dumps(document, indent=1))
    except OSError as error:
        warn(f"can't be written ({error}), so later calls will not use this result")
        return False
    return True


def warn(trouble: str) -> None:
    """Tell the user what is wrong with the cache."""
    warnings.warn(f"the tuning cache {cache_file()} {trouble}", TuningWarning, stacklevel=2)


def _is_replaced(old: Entry | None, new: Entry) -> bool:
    same = ("key", "kernel_version", "source")
    return old is not None and all(getattr(old, name) == getattr(new, name) for name in same)


def _set_aside(path: Path) -> None:
    """Keep a file that can't be read, for its owner to mend."""
    names = (path.with_suffix(f".damaged-{count}.json") for count in itertools.count(1))
    shutil.copyfile(path, next(name for name in names if not name.exists()))


def _require_writable(path: Path) -> None:
    """Renaming over a read-only file would succeed, against its owner's wish."""
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & stat.S_IWUSR):
        raise PermissionError("it is read-only")


@functools.lru_cache(maxsize=4)
def _contents(path: Path, stamp: tuple[int, ...]) -> Contents:
    entries = [_parse(fields) for fields in _read(path) or ()]
    if None in entries:
        warn(
            f"has {entries.count(None)} malformed entries, the first at index "
            f"{entries.index(None)}. They are passed over, and kept: mend or delete them"
        )
    return Contents(tuple(filter(None, entries)))


def _read(path: Path) -> list[Any] | None:
    """The entries as JSON gives them, or None if the file as a whole is of no use."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise ValueError(f"it is not a file of at most {MAX_BYTES // 2**20} MiB")
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(
                f"it has format {document['format']!r}, and this version reads {FORMAT}"
            )
        if not isinstance(document["entries"], list):
            raise TypeError("its entries are not a list")
        return document["entries"]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        warn(
            f"is damaged or unreadable ({type(error).__name__}: {error}). "
            "The planner chooses instead; tuning again sets the file aside"
        )
        return None


def _parse(fields: Any) -> Entry | None:
    try:
        key = Key(**fields["key"])
        entry = Entry(key, *(fields[name] for name in list(Entry.__annotations__)[1:]))
    except (TypeError, KeyError):
        return None
    texts = (key.op, key.problem, key.chip, entry.kernel_version, entry.source)
    is_sound = all(isinstance(text, str) for text in texts) and isinstance(entry.plan, dict)
    return entry if is_sound else None
