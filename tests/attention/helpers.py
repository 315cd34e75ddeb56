"""Inputs, strategies and the check against the reference that the attention tests share."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import nki_kernels as nk
from tests.checks.helpers import checked

BF16 = ml_dtypes.bfloat16
DTYPES = (BF16, np.float16, np.float32)
TARGETS = (("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2))


def operands(
    queries, keys, dim=32, *, batch=1, heads=1, kv_heads=1, v_dim=None, dtype=BF16, seed=0
):
    rng = np.random.default_rng(seed)
    shapes = (
        (batch, heads, queries, dim),
        (batch, kv_heads, keys, dim),
        (batch, kv_heads, keys, v_dim or dim),
    )
    return tuple(rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)


def assert_matches_reference(q, k, v, plan=None, **options):
    """Run nk.attention, hold its output and lse to the reference's tolerance, and return them."""
    return checked(nk.attention, q, k, v, return_lse=True, plan=plan, **options)


def lengths(longest):
    edges = [n for n in (1, 127, 128, 129, 256, 257, 512, 513, 640) if n <= longest]
    return st.sampled_from(edges) | st.integers(1, longest)


@st.composite
def calls(draw, longest=600, values=True):
    """(q, k, v, options), with any mix of the options. Without `values`, large ones are Specs."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    batch, kv_heads = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    heads = kv_heads * draw(st.integers(1, 3))
    queries = draw(lengths(longest))
    keys = draw(st.just(queries) | lengths(longest))
    dims = st.sampled_from((1, 64, 128, 129, 256)) | st.integers(1, 256)
    dtype = draw(st.sampled_from(DTYPES))

    def array(shape, dtype, fill=rng.standard_normal):
        return fill(shape).astype(dtype) if values else nk.Spec(shape, dtype)

    def per_score(dtype, *fill):
        shape = [size if draw(st.booleans()) else 1 for size in (batch, heads, queries, keys)]
        return array(shape[draw(st.integers(0, 2)) :], dtype, *fill)

    q = array((batch, heads, queries, draw(dims)), dtype)
    k = array((batch, kv_heads, keys, q.shape[3]), dtype)
    v = array((batch, kv_heads, keys, draw(dims)), dtype)
    side = st.none() | st.integers(0, longest)
    makers = {
        "scale": lambda: draw(st.sampled_from((0.0, -0.1, 0.02, 0.3))),
        "causal": lambda: True,
        "window": lambda: draw(st.integers(1, longest) | st.tuples(side, side)),
        "softcap": lambda: draw(st.sampled_from((0.5, 5.0, 50.0))),
        "bias": lambda: per_score(draw(st.sampled_from(DTYPES))),
        "mask": lambda: per_score(bool, lambda shape: rng.random(shape) < rng.choice((0.02, 0.7))),
        "segment_ids": lambda: tuple(rng.integers(0, 3, (batch, n)) for n in (queries, keys)),
        "sinks": lambda: rng.normal(2, 2, heads).astype(draw(st.sampled_from(DTYPES))),
        "transpose_v": lambda: True,
    }
    names = draw(st.lists(st.sampled_from(list(makers)), unique=True))
    options = {name: makers[name]() for name in names}
    return q, k, v.transpose(0, 1, 3, 2) if "transpose_v" in options else v, options


@st.composite
def plans(draw):
    """Pins small enough to give short sequences many jobs, chunks and steps."""
    key_block = draw(st.sampled_from((128, 256, 384, 640)))
    return nk.AttentionPlan(
        head_block=draw(st.none() | st.integers(1, 4)),
        query_block=draw(st.sampled_from((None, 128, 256))),
        key_block=key_block,
        step=draw(st.sampled_from((None, key_block, key_block + 128, 4224))),
        piece=draw(st.sampled_from((None, 512, 1024))),
        exact=draw(st.sampled_from((None, False, False, True))),
    )
