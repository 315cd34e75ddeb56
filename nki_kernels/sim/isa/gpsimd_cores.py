"""The instructions that each of the eight GpSimd cores runs on its own 16 partitions."""

import numpy as np

from ..core import running
from ..faults import breach, refuse
from ..names import SBUF
from ..tensor import NkiTensor
from ..values import read, rows, unwritten, write
from .operands import compute, of_dtype, require, row_length, since, with_rows

CORE_PARTITIONS = 16
MAX_GATHERED = 4096
GATHER_RUNS = (1, 2, 4, 8, 16, 32)
TOPK_LENGTHS = range(8, 65_536)
MAX_K, MAX_SORTED_K = 32_767, 8192
_WORDS = ("float32", "int32")


def local_gather(
    dst: NkiTensor,
    src_buffer: NkiTensor,
    index: NkiTensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> None:
    """Each partition gathers runs of its own elements, at the indices of all its core's 16."""
    core = running()
    require((SBUF,), dst=dst, src_buffer=src_buffer, index=index)
    _check_whole_cores(src_buffer=src_buffer, index=index)
    of_dtype(("uint16",), index=index)
    of_dtype((src_buffer.dtype,), dst=dst)
    if num_elem_per_idx not in GATHER_RUNS:
        refuse(f"num_elem_per_idx must be one of {GATHER_RUNS}, not {num_elem_per_idx}")
    held = CORE_PARTITIONS * row_length(index)
    count = held if num_valid_indices is None else num_valid_indices
    if not 1 <= count <= min(held, MAX_GATHERED):
        refuse(f"a core takes 1 to {MAX_GATHERED} of the {held} indices that it has, not {count}")
    with_rows(src_buffer, count * num_elem_per_idx, dst=dst)
    reads = {"src_buffer": src_buffer, "index": index}
    compute(core, "local_gather", "gpsimd", {"dst": dst}, reads)
    if core.values:
        starts = _snakes(rows(index))[:, :count].repeat(CORE_PARTITIONS, axis=0)
        places = (starts[..., None] + np.arange(num_elem_per_idx)).reshape(len(starts), -1)
        outside = places >= row_length(src_buffer)
        gathered = np.take_along_axis(rows(src_buffer), np.where(outside, 0, places), axis=1)
        if outside.any():
            breach("gather-index", f"index has {starts.max()}, past a row of {src_buffer}")
            gathered[outside] = unwritten(len(gathered), gathered)[outside]
        write(dst, gathered)


def nonzero_with_count(
    dst: NkiTensor,
    src: NkiTensor,
    index_offset: int = 0,
    padding_val: int = -1,
    name: str | None = None,
) -> None:
    """In each core's first partition: where `src` is not zero, then padding, then how often."""
    core = since(3)
    require((SBUF,), dst=dst, src=src)
    of_dtype(_WORDS, src=src)
    of_dtype(("int32",), dst=dst)
    with_rows(src, row_length(src) + 1, dst=dst)
    for number in (index_offset, padding_val):
        if not isinstance(number, int | np.integer) or not -(2**31) <= number < 2**31:
            refuse(f"index_offset and padding_val must fit int32, unlike {number!r}")
    firsts = slice(None, None, CORE_PARTITIONS)
    compute(core, "nonzero_with_count", "gpsimd", {"dst": dst}, {"src": src})
    if core.values:
        result = rows(dst).copy()
        for row, found in zip(rows(src)[firsts], result[firsts], strict=True):
            places = np.flatnonzero(row)
            found[:] = padding_val
            found[: len(places)], found[-1] = places + index_offset, len(places)
        write(dst, result)


def sequence_bounds(dst: NkiTensor, segment_ids: NkiTensor, name: str | None = None) -> None:
    """Where each element's run of equal ids starts, then where it ends. An id of 0 is padding."""
    core = running()
    require((SBUF,), dst=dst, segment_ids=segment_ids)
    of_dtype(_WORDS, dst=dst, segment_ids=segment_ids)
    if segment_ids.shape[0] != 1:
        refuse(f"segment_ids ({segment_ids}) must have one partition")
    with_rows(segment_ids, 2 * segment_ids.size, dst=dst)
    compute(core, "sequence_bounds", "gpsimd", {"dst": dst}, {"segment_ids": segment_ids})
    if core.values:
        (ids,) = rows(segment_ids)
        if (wrong := ~(ids >= 0) | (ids != np.floor(ids))).any():
            refuse(f"segment_ids must be whole numbers from 0, unlike {ids[wrong][0]}")
        edges = np.array([0, *np.flatnonzero(np.diff(ids)) + 1, len(ids)])
        bounds = np.stack([edges[:-1], edges[1:]]).repeat(np.diff(edges), axis=1)
        write(dst, np.where(ids == 0, [[len(ids)], [-1]], bounds))


def topk(
    val_dst: NkiTensor,
    idx_dst: NkiTensor,
    src: NkiTensor,
    n: int,
    sorted: bool = False,
    name: str | None = None,
) -> None:
    """The k largest of each core's `n` elements, and their places.

    The results snake through the partitions as the elements do, so they fill only k / 16 of the k
    columns. Unless they are `sorted`, a chip promises no order; here the smallest comes first.
    """
    core = running()
    require((SBUF,), val_dst=val_dst, idx_dst=idx_dst, src=src)
    _check_whole_cores(src=src, val_dst=val_dst)
    of_dtype(("bfloat16",), src=src, val_dst=val_dst)
    of_dtype(("uint32",), idx_dst=idx_dst)
    k, most = row_length(val_dst), MAX_SORTED_K if sorted else MAX_K
    with_rows(src, k, idx_dst=idx_dst)
    if n not in TOPK_LENGTHS or n > CORE_PARTITIONS * row_length(src):
        refuse(f"n must be 8 to {TOPK_LENGTHS[-1]} and fit 16 partitions of src ({src}), not {n}")
    if k > min(n, most):
        refuse(f"val_dst ({val_dst}) asks for {k} elements, and there can be {min(n, most)}")
    compute(core, "topk", "gpsimd", {"val_dst": val_dst, "idx_dst": idx_dst}, {"src": src})
    if core.values:
        places = np.argsort(-_snakes(read(src))[:, :n], axis=1, kind="stable")[:, :k]
        places = places if sorted else places[:, ::-1]
        _write_snakes(val_dst, np.take_along_axis(_snakes(rows(src)), places, axis=1))
        _write_snakes(idx_dst, places)


def _check_whole_cores(**tiles: NkiTensor) -> None:
    heights = {tile.shape[0] for tile in tiles.values()}
    if len(heights) > 1 or heights.pop() % CORE_PARTITIONS:
        named = " and ".join(f"{role} ({tile})" for role, tile in tiles.items())
        refuse(f"{named} must have one number of partitions, a multiple of {CORE_PARTITIONS}")


def _snakes(values: np.ndarray) -> np.ndarray:
    """A row for each core: its elements down the 16 partitions, one column after another."""
    cores = len(values) // CORE_PARTITIONS
    return values.reshape(cores, CORE_PARTITIONS, -1).transpose(0, 2, 1).reshape(cores, -1)


def _write_snakes(tile: NkiTensor, snakes: np.ndarray) -> None:
    """The reverse of `_snakes`. What lies past their ends is undefined."""
    padded = unwritten(len(snakes), _snakes(rows(tile)))
    padded[:, : snakes.shape[1]] = snakes
    write(tile, padded.reshape(len(snakes), -1, CORE_PARTITIONS).transpose(0, 2, 1))
