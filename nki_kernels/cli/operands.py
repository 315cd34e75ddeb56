"""From what the user typed to a command's inputs: files, random data, and `--dtype`."""

import dataclasses
import zlib
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from nki_kernels.arrays import DTYPES, Spec, as_dtype
from nki_kernels.cli.options import parse_dtype
from nki_kernels.cli.reading import Tensor, open_tensor
from nki_kernels.core.quantized import Quantized, each_element
from nki_kernels.ops.matmul.quantize import quantize

RANDOM = "random"
"""What stands in the place of a file, for an optional input."""

_CHUNK = 1 << 22


@dataclasses.dataclass(frozen=True)
class Operands:
    """Makes the inputs of one run, given its `--dtype` and `--seed`."""

    dtype: str | None = None
    seed: int = 0

    def main(
        self, files: dict[str, str | None], shapes: Sequence[Sequence[int]] | None
    ) -> dict[str, Tensor]:
        """The required inputs: all from `files`, or all random, with the `shapes` of `--shape`."""
        given = {name: text for name, text in files.items() if text is not None}
        usage = f"give the files {' '.join(files).upper()}, or --shape for random data"
        if shapes is None and len(given) < len(files):
            raise ValueError(usage)
        if shapes is not None and given:
            raise ValueError(f"{usage}, but not both")
        dtype = parse_dtype(self.dtype) if self.dtype else None
        if dtype == "tfloat32":
            raise ValueError(
                "no array is stored as tfloat32: use --dtype fp32 --compute-dtype tf32"
            )
        if shapes is None:
            return {name: _converted(open_tensor(text), dtype) for name, text in given.items()}
        return {
            name: self.random(name, Spec(shape, dtype or "bfloat16"))
            for name, shape in zip(files, shapes, strict=True)
        }

    def extra(
        self, name: str, text: str | None, like: Spec, integers: str | None = None
    ) -> dict[str, Tensor]:
        """An optional input: absent, random and `like` this, or a file.

        A file in a dtype that the chip lacks, such as float64, is converted to that of `like`,
        or if it holds integers and `integers` names a dtype, to that.
        """
        if text is None:
            return {}
        if text == RANDOM:
            return {name: self.random(name, like)}
        tensor = open_tensor(text)
        stays = tensor.spec.dtype in DTYPES.values()
        dtype = integers if integers and tensor.spec.dtype.kind in "iu" else like.dtype.name
        return {name: tensor if stays else _converted(tensor, dtype)}

    def random(self, name: str, spec: Spec) -> Tensor:
        """Values that depend on the seed and on the input's name alone."""
        if self.seed < 0:
            raise ValueError(f"--seed {self.seed} is negative: use 0 or more")
        seed = (self.seed, zlib.crc32(name.encode()))
        return Tensor(RANDOM, spec, lambda: random_array(spec, np.random.default_rng(seed)))

    def quantized(self, name: str, like: Quantized) -> Quantized:
        """Random values, in which neighbouring blocks have different scales."""
        values = self.random(name, Spec(like.shape, "float32")).load()
        sizes = np.random.default_rng(self.seed).uniform(0.25, 1, like.scales.shape)
        values *= each_element(sizes.astype(np.float32), like.shape, like.format)
        return quantize(values, like.dtype, block=like.format.block[1] or None)


def padded_shape(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """The shape with leading ones up to `rank`, so that sizes can be read before it is checked."""
    return (1,) * (rank - tensor.spec.ndim) + tensor.spec.shape


def random_array(spec: Spec, generator: np.random.Generator) -> np.ndarray:
    """Standard normal floats, integers from all of int8's range, or booleans that are 90% True."""
    values = np.empty(spec.size, spec.dtype)
    for start in range(0, spec.size, _CHUNK):
        part = values[start : start + _CHUNK]
        if spec.dtype.kind == "b":
            part[:] = generator.random(part.size, np.float32) < 0.9
        elif spec.dtype.kind in "iu":
            part[:] = generator.integers(-128, 128, part.size, np.int8)
        else:
            part[:] = generator.standard_normal(part.size, np.float32)
    return values.reshape(spec.shape)


def _converted(tensor: Tensor, name: str | None) -> Tensor:
    """The tensor in the named dtype. Floats may be rounded, but no value may be lost."""
    stored = tensor.spec.dtype
    nameless = stored.str == "|V1" and stored.name.startswith("void")
    if nameless and not (name or "").startswith("float8"):
        raise TypeError(
            f"{tensor.label!r} holds one-byte values without a type, as numpy saves fp8: "
            "say which with --dtype float8_e4m3 or float8_e4m3fn"
        )
    if name is None:
        if stored not in DTYPES.values():
            raise TypeError(
                f"{tensor.label!r} holds {stored}, which Trainium lacks: "
                "convert it on loading with --dtype float32, bfloat16 or float16"
            )
        return tensor
    dtype = as_dtype(name)

    def load() -> np.ndarray:
        values = tensor.load()
        return values.view(dtype) if nameless else _cast(values, dtype, tensor.label)

    return dataclasses.replace(tensor, spec=Spec(tensor.spec.shape, dtype), load=load)


def _cast(values: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    if values.dtype == dtype:
        return values
    wide = values if values.dtype.kind in "biuf" and values.itemsize > 1 else values.astype("f4")
    with np.errstate(all="ignore"):
        cast = wide.astype(dtype)
        lost = cast != wide if dtype.kind in "biu" else np.isfinite(wide) & ~np.isfinite(cast)
    if lost.any():
        limit = "" if dtype.kind in "biu" else f", whose largest is {ml_dtypes.finfo(dtype).max}"
        raise ValueError(f"{label!r} holds {wide[lost][0]}, which doesn't fit {dtype}{limit}")
    return cast
