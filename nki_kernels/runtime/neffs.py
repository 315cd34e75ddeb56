"""Compiling a launch to a NEFF, once: the cache on disk that processes share.

An entry is a folder with `kernel.neff` and, written after it, `entry.json` with its checksum.
"""

import atexit
import functools
import hashlib
import json
import os
import shlex
import shutil
import signal
import tempfile
import warnings
from pathlib import Path

from filelock import FileLock

from nki_kernels.runtime import sdk
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.storage import cache_folder, replacing
from nki_kernels.runtime.worker import call_in_worker

_NO_CORE = 1023
"""The SDK runs what it compiles. Offered only a core that no host has, it takes none in use."""
_INTERRUPTED = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)


class CompileError(RuntimeError):
    """AWS's compiler refused a kernel. The message ends with the compiler's own."""


def compiler_flags() -> list[str]:
    """The flags that the user has set for neuronx-cc."""
    text = os.environ.get(sdk.FLAGS_VARIABLE, "")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{sdk.FLAGS_VARIABLE}={text!r} can't be read: {error}") from None


def compiled(call: Launch) -> Path:
    """The NEFF for this launch: from the cache if it is there and whole, else compiled into it."""
    sdk.require_compiler()
    sdk.require_frontend_for(call.source)
    name = entry_name(call)
    entry = cache_folder().absolute() / "neff" / name
    if _is_whole(entry):
        return entry / "kernel.neff"
    if not _can_write(entry):
        message = f"the cache {entry.parent} can't be written: this process compiles for itself"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        entry = _private_cache() / name
        entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry / "lock"):
        if not _is_whole(entry):
            _compile_into(entry, call)
    return entry / "kernel.neff"


def entry_name(call: Launch) -> str:
    """A hash of all that the compiler's output depends on."""
    versions = [sdk.installed_version(package) for package in ("nki", "neuronx-cc")]
    if frontend := os.environ.get(sdk.FRONTEND_VARIABLE):
        versions.append(frontend)
    identity = (call.key, compiler_flags(), versions)
    return f"{call.source.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


def _is_whole(entry: Path) -> bool:
    try:
        recorded = json.loads((entry / "entry.json").read_bytes())["sha256"]
        return bool(recorded == _checksum(entry / "kernel.neff"))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _can_write(entry: Path) -> bool:
    try:
        entry.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(entry, os.W_OK)


@functools.cache
def _private_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="nki-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _compile_into(entry: Path, call: Launch) -> None:
    with tempfile.TemporaryDirectory(prefix="nki-kernels-") as scratch:
        folder = Path(scratch)
        outcome = call_in_worker(call.shapes(), _NO_CORE, folder)
        neff = next((path for path in folder.rglob("*.neff") if path.stat().st_size), None)
        if neff is None or outcome.status in _INTERRUPTED:
            raise CompileError(
                f"{call.source.name} did not compile for {call.chip.name} at LNC {call.lnc}:\n"
                f"{outcome.output}"
            )
        with replacing(entry / "kernel.neff") as draft:
            shutil.copyfile(neff, draft)
        record = {"sha256": _checksum(neff), "launch": repr(call.key), "flags": compiler_flags()}
    with replacing(entry / "entry.json") as draft:
        draft.write_text(json.dumps(record, indent=2))
