"""Inputs for matmuls, and the comparison with the reference."""

import numpy as np

import nki_kernels as nk
from nki_kernels.arrays import DTYPES
from tests.checks.helpers import assert_agrees, checked

BF16 = DTYPES["bfloat16"]
LAYOUTS = [(False, False), (False, True), (True, False), (True, True)]
MACHINES = [("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2)]


def random(shape, dtype="bfloat16", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtype in ("int8", "int32"):
        limit = 128 if dtype == "int8" else 2**29
        return rng.integers(-limit, limit, shape, dtype=dtype)
    return rng.standard_normal(shape, np.float32).astype(DTYPES[dtype])


def operands(m, k, n, dtype="bfloat16", layout=(False, False), batches=((), ()), make=random):
    """`a`, `b` and the keywords for their layout. `dtype` may be a pair."""
    a_dtype, b_dtype = (dtype, dtype) if isinstance(dtype, str) else dtype
    a = make((*batches[0], *((k, m) if layout[0] else (m, k))), a_dtype)
    b_shape = (*batches[1], *((n, k) if layout[1] else (k, n)))
    b = random(b_shape, b_dtype, seed=1) if make is random else make(b_shape, b_dtype)
    return a, b, {"transpose_a": layout[0], "transpose_b": layout[1]}


def checked_matmul(a, b, **options):
    return checked(nk.matmul, a, b, **options)


def assert_right(got, a, b, **options):
    """The shape, the dtype and every element of a matmul's result."""
    assert_agrees("matmul", {"a": a, "b": b} | options, got)
