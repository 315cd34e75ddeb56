"""Tensors in .npy, .npz and .safetensors files. Shapes come from the header, values on demand."""

import contextlib
import difflib
import io
import json
import operator
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import ml_dtypes
import numpy as np

from nki_kernels.arrays import Spec, as_dtype

_SAFETENSORS_DTYPES = {
    **{f"{kind}{bits}": f"{name}{bits}" for bits in (8, 16, 32, 64)
       for kind, name in (("I", "int"), ("U", "uint"))},
    "F16": "float16", "F32": "float32", "F64": "float64", "BF16": "bfloat16", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_DAMAGE = (
    *(OSError, ValueError, EOFError, SyntaxError, tokenize.TokenError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, LookupError, TypeError, AttributeError),
)
_MAX_NPY_HEADER_BYTES = 2**16
_MAX_JSON_BYTES = 100_000_000
"""The limit of a .safetensors header, which serves for an index too."""
_NARROW_DESCR = re.compile(
    rb"""descr['"]: \s* (?P<descr>
        ['"] [<|=]? (?P<name> bfloat16 | float8_\w+ ) ['"]
      | \[\(' (?P<field> bfloat16 | (float8_)? e\dm\d\w* ) ', \s* '[<|][uV][12]' \)\]  # ONNX's
      | '<f1'  # numpy's own for float8_e5m2, which it can't read back
    )""",
    re.VERBOSE,
)
_PICKLED = "holds pickled objects, which are never loaded: save it as .safetensors or plain .npy"


@dataclass(frozen=True)
class Tensor:
    """An input of a command, whose values have not been read or made yet."""

    label: str
    spec: Spec
    load: Callable[[], np.ndarray]
    path: Path | None = None


class _Refused(Exception):
    """What is wrong with a file, as the end of a sentence that starts with its name."""


def open_tensor(text: str) -> Tensor:
    """The tensor that "file" or "file:name" stands for. The file's content decides its format."""
    path, name = _split(text)
    if path.is_dir():
        path = _checkpoint_in(path)
    if path.suffix.lower() == ".json" and path.is_file():
        with _explained(path):
            path, name = _shard_of(path, name)
    with _explained(path):
        spec, read = _opener(path)(path, name)

    def load() -> np.ndarray:
        with _explained(path):
            return read()

    return Tensor(text, spec, load, path)


_Opened = tuple[Spec, Callable[[], np.ndarray]]


def _split(text: str) -> tuple[Path, str | None]:
    """The longest start of `text` that is a file, and the rest: both may contain colons."""
    parts = text.split(":")
    for count in range(len(parts), 0, -1):
        path = Path(os.path.expanduser(":".join(parts[:count])))
        with contextlib.suppress(OSError):
            if parts[0] and path.exists():
                return path, ":".join(parts[count:]) or None
    raise FileNotFoundError(f"{parts[0]!r}: no such file")


def _checkpoint_in(folder: Path) -> Path:
    """A model's index or its one file of weights, as transformers and diffusers name them."""
    for pattern in ("*model.safetensors.index.json", "*model.safetensors"):
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    return folder


def _shard_of(index: Path, name: str | None) -> tuple[Path, str]:
    """The shard that holds a tensor. The others needn't have been downloaded."""
    if index.stat().st_size > _MAX_JSON_BYTES:
        raise _Refused(f"is over {_MAX_JSON_BYTES:,} bytes, too large for a checkpoint's index")
    _refuse_pointer(content := index.read_bytes())
    document = json.loads(content)
    if not isinstance(document, dict) or "weight_map" not in document:
        raise _Refused("has no weight_map: name a model.safetensors.index.json")
    name = _choose(list(document["weight_map"]), name)
    shard = Path(document["weight_map"][name])
    if shard.is_absolute() or ".." in shard.parts:
        raise _Refused(f"puts {name!r} outside its folder, in {str(shard)!r}: name that file")
    if not (index.parent / shard).exists():
        raise _Refused(f"puts {name!r} in {str(shard)!r}, which is not beside it: download that")
    return index.parent / shard, name


def _refuse_pointer(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise _Refused("is a Git LFS pointer: fetch its content with `git lfs pull`")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except _Refused as refusal:
        raise ValueError(f"{str(path)!r} {refusal}") from None
    except PermissionError:
        raise PermissionError(f"{str(path)!r} can't be read: permission denied") from None
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(f"{str(path)!r} is damaged or truncated ({cause})") from None


def _opener(path: Path) -> Callable[[Path, str | None], _Opened]:
    if not path.is_file():
        raise _Refused("is not a regular file: name a .npy, .npz or .safetensors file")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"\x93NUMPY"):
        return _open_npy
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _open_npz
    if start[5:9] == b"\0\0\0{":
        return _open_safetensors
    if not start:
        raise _Refused("is empty")
    _refuse_pointer(start)
    if start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        raise _Refused(_PICKLED)
    raise _Refused("is not a .npy, .npz or .safetensors file, or is truncated")


def _open_npy(path: Path, name: str | None) -> _Opened:
    if name is not None:
        raise _Refused(f"holds one array, which has no name: drop {':' + name!r}")
    return _open_array(lambda: path.open("rb"), path.stat().st_size)


def _open_npz(path: Path, name: str | None) -> _Opened:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename: member for member in archive.infolist()}
    names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if not names and any(member.endswith(".pkl") for member in members):
        raise _Refused(_PICKLED)
    member = members[f"{_choose(names, name)}.npy"]

    def stream() -> IO[bytes]:
        with zipfile.ZipFile(path) as archive:
            return archive.open(member)

    return _open_array(stream, member.file_size)


def _open_array(stream: Callable[[], IO[bytes]], size: int) -> _Opened:
    """An array in numpy's format, which saves ml_dtypes' types as nameless bytes."""
    with stream() as file:
        shape, order, stored = _npy_header(file)
        start = file.tell()
    if stored.hasobject:
        raise _Refused(_PICKLED)
    narrow = stored.type.__module__ == ml_dtypes.__name__
    if stored.names or not (narrow or stored.kind in "biuf" or stored.str in ("|V1", "|V2")):
        raise _Refused(f"holds {stored} values, and not real numbers")
    spec = Spec(shape, "bfloat16" if stored.str == "|V2" else stored.newbyteorder("="))
    if (found := size - start) < spec.nbytes:
        raise _Refused(f"is truncated: shape {shape} needs {spec.nbytes} bytes, and it has {found}")

    def read() -> np.ndarray:
        with stream() as file:
            file.seek(start)
            array = np.frombuffer(file.read(spec.nbytes), stored).reshape(shape, order=order)
        return array.view(spec.dtype) if stored.kind == "V" else np.asarray(array, spec.dtype)

    return spec, read


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype]:
    """Shape, order and dtype, which may be one of ml_dtypes' in a spelling that numpy lacks."""
    npy = np.lib.format
    first = npy.read_magic(file)[0] == 1
    length = file.read(2 if first else 4)
    text = file.read(min(int.from_bytes(length, "little"), _MAX_NPY_HEADER_BYTES))
    parse = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    narrow = _NARROW_DESCR.search(text)
    if narrow:
        text = text.replace(narrow["descr"], b"'V1'".ljust(len(narrow["descr"])))
    shape, fortran, dtype = parse(io.BytesIO(length + text))
    if narrow:
        name = (narrow["name"] or narrow["field"] or b"e5m2").decode()
        dtype = as_dtype(name if "float" in name else f"float8_{name}")
    return shape, "F" if fortran else "C", dtype


def _open_safetensors(path: Path, name: str | None) -> _Opened:
    """Read by hand: the library maps the whole file, and can't give numpy its fp8 tensors."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size, _MAX_JSON_BYTES):
            raise ValueError(f"its header claims {length:,} bytes")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    name = _choose(sorted(entries), name)
    entry, ends = entries[name], {0, *(each["data_offsets"][1] for each in entries.values())}
    if size < (needed := 8 + length + max(ends)):
        raise _Refused(f"is truncated: its tensors need {needed:,} bytes, and it has {size:,}")
    if entry["dtype"] not in _SAFETENSORS_DTYPES:
        raise _Refused(f"stores {name!r} as {entry['dtype']}, which the kernels don't take")
    spec = Spec(entry["shape"], as_dtype(_SAFETENSORS_DTYPES[entry["dtype"]]))
    start, stop = map(operator.index, entry["data_offsets"])
    if start not in ends or stop - start != spec.nbytes:  # Tensors lie end to end.
        raise ValueError(f"{name!r} has the offsets {start} to {stop} for {spec.nbytes} bytes")

    def read() -> np.ndarray:
        stored = np.fromfile(path, np.uint8, spec.nbytes, offset=8 + length + start)
        return stored.view(spec.dtype).reshape(spec.shape)

    return spec, read


def _choose(names: Sequence[str], name: str | None) -> str:
    if not names:
        raise _Refused("holds no tensor")
    if name is None and len(names) == 1:
        return names[0]
    if name is not None and name in names:
        return name
    containing = [each for each in names if (name or "") in each]
    offered = (containing or difflib.get_close_matches(name or "", names) or names)[:4]
    listed = ", ".join(map(repr, offered)) + (", ..." if len(offered) < len(names) else "")
    if name is None:
        raise _Refused(f"holds {len(names)} tensors: pick one with FILE:NAME, from {listed}")
    raise _Refused(f"has no tensor {name!r}: it has {listed}")
