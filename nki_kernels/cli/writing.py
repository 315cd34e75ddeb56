"""Results to .npy, .npz and .safetensors files: whole, or not at all."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from nki_kernels.runtime.storage import replacing

_SUFFIXES = (".npy", ".npz", ".safetensors")


def check_writable(path: Path) -> None:
    """Refuse, before any work, a path that no file could be written to."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise ValueError(f"output {str(path)!r} is not a regular file")
    if not folder.is_dir():
        raise FileNotFoundError(f"can't write {str(path)!r}: {str(folder)!r} doesn't exist")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(f"output {str(path)!r} can't be written: permission denied")


def check_output(path: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    """Refuse, before any work, a path that can't take the named tensors, or that is an input."""
    names = list(names)
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"output {str(path)!r} must end in {', '.join(_SUFFIXES)}")
    if path.suffix.lower() == ".npy" and len(names) > 1:
        raise ValueError(
            f"output {str(path)!r} can hold one array, not {' and '.join(names)}: "
            "use .npz or .safetensors"
        )
    check_writable(path)
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise ValueError(f"output {str(path)!r} is one of the inputs: choose another file")


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> dict[str, str]:
    """Write the tensors and give the dtype that each is stored in.

    One that the format has no name for is widened to float32, which loses nothing.
    """
    suffix = path.suffix.lower()
    stored = {name: _storable(array, suffix) for name, array in tensors.items()}
    try:
        with replacing(path) as draft:
            if suffix == ".safetensors":
                draft.write_bytes(safetensors.numpy.save(stored))
            elif suffix == ".npz":
                with draft.open("wb") as file:
                    np.savez(file, **stored)  # type: ignore[arg-type]
            else:
                with draft.open("wb") as file:
                    np.save(file, next(iter(stored.values())), allow_pickle=False)
    except OSError as error:
        raise OSError(f"output {str(path)!r} was not written: {error.strerror or error}") from None
    return {name: array.dtype.name for name, array in stored.items()}


def _storable(array: np.ndarray, suffix: str) -> np.ndarray:
    name = array.dtype.name
    nameless = name.startswith("float8") or (name == "bfloat16" and suffix != ".safetensors")
    return np.asarray(array, np.float32 if nameless else None, order="C")
