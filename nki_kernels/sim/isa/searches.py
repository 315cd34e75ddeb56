"""Finding and fetching elements within each partition."""

from collections.abc import Iterable

import numpy as np

from ..core import running
from ..faults import refuse
from ..names import ON_CHIP
from ..tensor import NkiTensor
from ..values import read, rows, write, write_bits
from .operands import compute, of_dtype, of_rank, require, row_length, same_size, with_rows

MAX_SEARCHED = 16_384
_INDEX_DTYPES = ("uint16", "uint32")


def _check_searchable(role: str, data: NkiTensor, **eights: NkiTensor) -> None:
    require(ON_CHIP, **{role: data})
    with_rows(data, 8, **eights)
    if not 8 <= row_length(data) <= MAX_SEARCHED:
        refuse(f"{role} ({data}) must have 8 to {MAX_SEARCHED} elements a partition")


def _matches(data: NkiTensor, vals: NkiTensor, order: Iterable[int]) -> tuple[np.ndarray, ...]:
    """Where each value first occurs, or -1, using no element twice; and the elements used."""
    haystack, needles = read(data), read(vals)
    found, used = np.empty(needles.shape, np.int64), np.zeros(haystack.shape, bool)
    for slot in order:
        hits = (haystack == needles[:, slot, None]) & ~used
        found[:, slot] = np.where(hits.any(axis=1), hits.argmax(axis=1), -1)
        used |= np.arange(haystack.shape[1]) == found[:, slot, None]
    return found, used


def max8(dst: NkiTensor, src: NkiTensor, name: str | None = None) -> None:
    """The eight largest elements of each row, largest first."""
    core = running()
    _check_searchable("src", src, dst=dst)
    compute(core, "max8", "vector", {"dst": dst}, {"src": src})
    if core.values:
        write(dst, -np.sort(-read(src), axis=1)[:, :8])


def nc_find_index8(
    dst: NkiTensor, data: NkiTensor, vals: NkiTensor, name: str | None = None
) -> None:
    """The index of each of eight values in its row, or all ones."""
    core = running()
    _check_searchable("data", data, dst=dst, vals=vals)
    of_rank(3, dst=dst, vals=vals)
    of_dtype(_INDEX_DTYPES, dst=dst)
    compute(core, "nc_find_index8", "vector", {"dst": dst}, {"data": data, "vals": vals})
    if core.values:
        write_bits(dst, _matches(data, vals, range(8))[0])


def nc_match_replace8(
    dst: NkiTensor,
    data: NkiTensor,
    vals: NkiTensor,
    imm: float,
    dst_idx: NkiTensor | None = None,
    name: str | None = None,
) -> None:
    """`data` with `imm` for one occurrence of each of eight values, which it takes last first."""
    core = running()
    indices = {} if dst_idx is None else {"dst_idx": dst_idx}
    _check_searchable("data", data, vals=vals, **indices)
    same_size(dst, data=data)
    of_rank(3, vals=vals)
    of_dtype(_INDEX_DTYPES, **indices)
    inputs = {"data": data, "vals": vals}
    compute(core, "nc_match_replace8", "vector", {"dst": dst} | indices, inputs)
    if core.values:
        found, used = _matches(data, vals, reversed(range(8)))
        write(dst, np.where(used, read(imm), read(data)))
        if dst_idx is not None:
            write_bits(dst_idx, found)


def nc_n_gather(
    dst: NkiTensor, data: NkiTensor, indices: NkiTensor, name: str | None = None
) -> None:
    """dst[p, i] = data[p, indices[p, i]]."""
    core = running()
    same_size(dst, indices=indices)
    require(ON_CHIP, data=data)
    with_rows(dst, row_length(data), data=data)
    of_dtype(("uint32",), indices=indices)
    of_dtype((data.dtype,), dst=dst)
    compute(core, "nc_n_gather", "gpsimd", {"dst": dst}, {"indices": indices, "data": data})
    if core.values:
        if (largest := rows(indices).max()) >= row_length(data):
            refuse(f"indices has {largest}, which is outside a row of data ({data})")
        write(dst, np.take_along_axis(rows(data), rows(indices), axis=1))
