"""Random numbers.

As on a chip, each engine keeps a state for each partition, and equal states give equal numbers.
The numbers themselves are not the chip's: they are a hash of the state, whose last word counts.
"""

import numpy as np

from ...chips import PARTITIONS
from .. import names
from ..core import Core, running
from ..faults import refuse
from ..footprint import region_of
from ..names import ON_CHIP, SBUF
from ..numerics import F32, FLOATS, INTEGERS, ITEMSIZE
from ..tensor import NkiTensor
from ..values import bits, read, rows, write, write_bits
from .operands import (
    FLOAT32,
    compute,
    engine_name,
    of_dtype,
    per_row,
    require,
    row_length,
    same_size,
    since,
    with_rows,
)

STATE_WORDS = {"gpsimd": 6, "vector": 24}
_RANDOM_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32")


def rng(
    dst: NkiTensor, engine: names.engine = names.engine.vector, name: str | None = None
) -> None:
    """Random bits."""
    unit = engine_name(engine, "vector", "gpsimd")
    core = since(3, "engine.gpsimd") if unit == "gpsimd" else running()
    require(ON_CHIP, dst=dst)
    of_dtype(_RANDOM_INTEGERS, dst=dst)
    compute(core, "rng", unit, {"dst": dst}, {})
    if core.values:
        write_bits(dst, _draw(core, unit, dst))


def rand2(
    dst: NkiTensor, min: float | NkiTensor, max: float | NkiTensor, name: str | None = None
) -> None:
    """Uniform numbers from `min` to `max`."""
    core = since(4)
    require(ON_CHIP, dst=dst)
    limits = per_row(dst, FLOAT32, min=min, max=max)
    compute(core, "rand2", "vector", {"dst": dst}, limits)
    if (core.values or not limits) and not np.all(read(min) < read(max)):
        refuse("min must be less than max")
    if core.values:
        share = _uniform(core, dst)
        write(dst, np.clip(read(min) * (1 - share) + read(max) * share, read(min), read(max)))


def dropout(
    dst: NkiTensor, data: NkiTensor, prob: float | NkiTensor, name: str | None = None
) -> None:
    """Zero each element with probability `prob`. The others are not scaled."""
    core = running()
    same_size(dst, data=data)
    of_dtype((data.dtype,), dst=dst)
    tiles = per_row(data, FLOAT32 if data.dtype in INTEGERS else FLOATS, prob=prob)
    if not tiles and (prob is None or not 0 <= read(prob) <= 1):
        refuse(f"prob must be from 0 to 1, not {prob}")
    compute(core, "dropout", "vector", {"dst": dst}, {"data": data} | tiles)
    if core.values:
        write(
            dst, np.where(_uniform(core, dst) < read(prob), np.zeros_like(rows(data)), rows(data))
        )


def set_rng_seed(src_seeds: NkiTensor, name: str | None = None) -> None:
    """Seed the vector engine."""
    core = running()
    require(ON_CHIP, src_seeds=src_seeds)
    if src_seeds.size != 1 or ITEMSIZE[src_seeds.dtype] != 4:
        refuse(f"src_seeds ({src_seeds}) must be one value of 32 bits")
    compute(core, "set_rng_seed", "vector", {}, {"src_seeds": src_seeds})
    if core.values:
        core.generators["vector"] = _seeded("vector", bits(src_seeds).item())


def rand_set_state(
    src_seeds: NkiTensor, engine: names.engine = names.engine.gpsimd, name: str | None = None
) -> None:
    require((SBUF,), src_seeds=src_seeds)
    core, unit = _holder_of_state(engine, "src_seeds", src_seeds)
    compute(core, "rand_set_state", unit, {}, {"src_seeds": src_seeds})
    if core.values:
        _state(core, unit, src_seeds)[...] = rows(src_seeds)


def rand_get_state(
    dst: NkiTensor, engine: names.engine = names.engine.gpsimd, name: str | None = None
) -> None:
    core, unit = _holder_of_state(engine, "dst", dst)
    compute(core, "rand_get_state", unit, {"dst": dst}, {})
    if core.values:
        write(dst, _state(core, unit, dst))


def _holder_of_state(engine: names.engine, role: str, tile: NkiTensor) -> tuple[Core, str]:
    unit = engine_name(engine, "gpsimd", "vector")
    core = since(3) if unit == "gpsimd" else since(4, "engine.vector")
    with_rows(tile, STATE_WORDS[unit], **{role: tile})
    of_dtype(("uint32",), **{role: tile})
    return core, unit


def _seeded(unit: str, *seed: int) -> np.ndarray:
    words = np.random.SeedSequence(seed).generate_state(PARTITIONS * STATE_WORDS[unit])
    return words.reshape(PARTITIONS, -1)


def _state(core: Core, unit: str, tile: NkiTensor) -> np.ndarray:
    """A view of the states of the tile's partitions. Unseeded, every launch starts alike."""
    if unit not in core.generators:
        core.generators[unit] = _seeded(unit, STATE_WORDS[unit], 1 + core.index)
    first = region_of(tile).first_partition
    return core.generators[unit][first : first + tile.shape[0]]


def _draw(core: Core, unit: str, tile: NkiTensor) -> np.ndarray:
    """32 bits for each element."""
    state = _state(core, unit, tile)
    key = np.zeros(len(state), np.uint64)
    for word in state.T[:-1]:
        key = _mixed(key + word)
    counts = state[:, -1:] + np.arange(row_length(tile), dtype=np.uint32)
    state[:, -1] += np.uint32(row_length(tile))
    return _mixed(key[:, None] + _mixed(counts.astype(np.uint64))).astype(np.uint32)


def _mixed(words: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _uniform(core: Core, tile: NkiTensor) -> np.ndarray:
    """From 0 up to 1, on the vector engine."""
    return (_draw(core, "vector", tile) >> 8).astype(F32) * F32(2.0**-24)
