"""Heads in HBM lie as (batch, heads, tokens, dim), or tokens first. Kernels see the former."""

from __future__ import annotations

import nki.language as nl


def heads_first(hbm: nl.NkiTensor | None, tokens_first: bool) -> nl.NkiTensor:
    """A view of an operand as (batch, heads, tokens, dim)."""
    return hbm.permute((0, 2, 1, 3)) if tokens_first and hbm is not None else hbm


def new_heads(
    shape: tuple[int, ...], dtype: str, tokens_first: bool
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """A result, and a view of it whose `shape` is (batch, heads, tokens, dim)."""
    batch, heads, tokens, dim = shape
    stored = (batch, tokens, heads, dim) if tokens_first else shape
    result = nl.ndarray(stored, dtype=dtype, buffer=nl.shared_hbm)
    return result, heads_first(result, tokens_first)


def for_each_sequence(hbm: nl.NkiTensor, batch: int) -> nl.NkiTensor:
    """An operand that all sequences may share, as a view with the whole batch."""
    return hbm if hbm.shape[0] == batch else hbm.broadcast(0, batch)
