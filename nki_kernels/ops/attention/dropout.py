"""Dropout's arguments, and the tables from which kernels make its mask.

`kernels/attention/dropout.py` has the formula. A position's code is the same in every call, so all
that a seed changes is 64 signs a head. All three tables are operands, and are cut with the rest.
"""

import functools
import secrets
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, as_dtype
from nki_kernels.core.axes import Axes

TERMS = 64
TABLES: Axes = {
    "seed": ("batch", "heads", TERMS),
    "q_codes": (TERMS, "queries"),
    "k_codes": (TERMS, "keys"),
}
"""In the order that kernels take them. A checked `seed` is the signs."""
_QUERIES, _KEYS, _SIGNS = range(3)
_FIRST_TERMS = {_QUERIES: 3 * 2**10, _KEYS: 2**12}


def check_dropout(given: Mapping[str, Any], q: Array, keys: int) -> dict[str, Any]:
    """The rate and the tables, which are None at a rate of 0. With no seed, the mask is new."""
    rate, seed = _check_rate(given.get("dropout", 0.0)), given.get("seed")
    signs_shape = (*q.shape[:2], TERMS)
    seed = secrets.randbits(64) if seed is None else _check_seed(seed, signs_shape)
    if not rate:
        return {"dropout": 0.0} | dict.fromkeys(TABLES)
    if isinstance(q, Spec):
        codes = [Spec((TERMS, length), "bfloat16") for length in (q.shape[2], keys)]
        return {"dropout": rate} | dict(
            zip(TABLES, (Spec(signs_shape, "float32"), *codes), strict=True)
        )
    return {
        "dropout": rate,
        "seed": signs_of(seed, signs_shape),
        "q_codes": _codes(_QUERIES, (q.shape[2] - 1).bit_length())[:, : q.shape[2]],
        "k_codes": _codes(_KEYS, (keys - 1).bit_length())[:, :keys],
    }


def require_seed(rate: float, seed: Any) -> None:
    """A backward pass can't take a new one."""
    if rate and seed is None:
        raise ValueError("seed is None, so dropout's mask is unknown: give both passes one seed")


def _check_rate(value: Any) -> float:
    rate = checks.number("dropout", value)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout is {value!r}: pass a probability, from 0 to 1")
    return rate


def _check_seed(seed: Any, signs_shape: tuple[int, ...]) -> int | Array:
    if isinstance(seed, np.ndarray) and seed.ndim == 0:
        seed = seed.item()
    if isinstance(seed, Integral) and not isinstance(seed, bool):
        if not 0 <= int(seed) < 2**64:
            raise ValueError(f"seed is {seed}: pass an integer from 0 to 2**64 - 1")
        return int(seed)
    remedy = f"pass an integer, or float32 signs (1 or -1) of shape {signs_shape}"
    if not getattr(seed, "ndim", 0):
        raise TypeError(f"seed is {seed!r}: {remedy}")
    if tuple(seed.shape) != signs_shape:
        raise ValueError(f"seed has shape {tuple(seed.shape)}: {remedy}")
    signs = checks.array("seed", seed, ("float32",))
    if isinstance(signs, np.ndarray) and np.any(np.abs(signs) != 1):
        raise ValueError(f"seed has other values than 1 and -1: {remedy}")
    return signs


def signs_of(seed: Any, shape: tuple[int, ...]) -> Array:
    """Those of an integer, or the signs that are given in its place."""
    if not isinstance(seed := _check_seed(seed, shape), int):
        return seed
    bits = np.random.PCG64([_SIGNS, seed]).random_raw(shape) >> 63
    return np.array([1, -1], np.float32)[bits]


@functools.lru_cache(8)
def _codes(axis: int, length_bits: int) -> np.ndarray:
    """Of the first 2 ** length_bits positions: from -256 to 255, which bfloat16 holds exactly."""
    codes = (np.random.PCG64([axis]).random_raw((2**length_bits, TERMS)) >> 55).astype("i2") - 256
    codes[:, 0] = _FIRST_TERMS[axis]
    return np.ascontiguousarray(codes.T).astype(as_dtype("bfloat16"))
