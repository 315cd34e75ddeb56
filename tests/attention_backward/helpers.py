"""Random backward calls, and the comparison of their gradients with the reference's."""

import numpy as np

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from nki_kernels_reference.attention import attention
from tests.checks.helpers import checked

NAMES = ("dq", "dk", "dv", "dbias", "dsinks")
MACHINES = [("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2)]


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(as_dtype(dtype))


def operands(batch, heads, kv_heads, queries, keys, dim, v_dim=None, dtype="float32", seed=0):
    """q, k, v and d_out."""
    v_dim = v_dim or dim
    shapes = [
        (batch, heads, queries, dim),
        (batch, kv_heads, keys, dim),
        (batch, kv_heads, keys, v_dim),
        (batch, heads, queries, v_dim),
    ]
    return [normal(shape, dtype, (seed, index)) for index, shape in enumerate(shapes)]


def arguments(q, k, v, d_out, **options):
    """The six arrays of a backward call, with the reference's out and lse rounded for it."""
    options.pop("d_lse", None)
    out, lse = attention(q, k, v, return_lse=True, **options)
    return q, k, v, out.astype(q.dtype), lse.astype(np.float32), d_out


def specs(batch, heads, kv_heads, queries, keys, dim, v_dim=None, dtype="bfloat16"):
    """The same six as shapes."""
    v_dim = v_dim or dim
    q = nk.Spec((batch, heads, queries, dim), dtype)
    out = nk.Spec((batch, heads, queries, v_dim), dtype)
    k, v = (nk.Spec((batch, kv_heads, keys, size), dtype) for size in (dim, v_dim))
    return q, k, v, out, nk.Spec((batch, heads, queries), "float32"), out


def check(q, k, v, d_out, plan=None, **options):
    """Run the op, hold every gradient to the reference's shape and values, and return them."""
    arrays = arguments(q, k, v, d_out, **options)
    return checked(nk.attention_backward, *arrays, plan=plan, **options)
