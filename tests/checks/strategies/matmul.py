"""Calls of matmul and of the chain."""

import functools
import math

from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.checks.strategies.common import (
    FLOATS,
    OPERANDS,
    TERMS,
    activations,
    arrays,
    broadcasts,
    floats,
    maybe_quantized,
    meshes,
    on_any_machine,
    one,
    pins,
    sizes,
    some,
)


@functools.cache
def leading_shapes(count):
    """Shapes that broadcast together, and the shape of them all."""
    drawn = mutually_broadcastable_shapes(num_shapes=count, max_dims=3, max_side=3)
    few = drawn.filter(lambda shapes: math.prod(shapes.result_shape) <= 9)
    return st.just((((),) * count, ())) | few


@st.composite
def matmuls(draw, effort=1):
    (a_batch, b_batch), batch = draw(leading_shapes(2))
    budget = 40 * effort / math.prod(batch)
    m, k, n = sizes(draw, budget, m=(700, 64), k=(4200, 128), n=(1100, 128))
    flags = {name: draw(st.booleans()) for name in ("transpose_a", "transpose_b")}
    a_shape = (*a_batch, *((k, m) if flags["transpose_a"] else (m, k)))
    b_shape = (*b_batch, *((n, k) if flags["transpose_b"] else (k, n)))
    shape, vector = (*batch, m, n), draw(one(*[None] * 8, "a", "b"))
    if vector == "a":
        a_shape, shape = (k,), (*b_batch, n)
    elif vector == "b":
        b_shape, shape = (k,), (*a_batch, m)
    a = draw(arrays(a_shape, (*FLOATS, *OPERANDS)))
    b = draw(arrays(b_shape, (*[a.dtype] * 21, *OPERANDS)))
    b = maybe_quantized(draw, b) if a.dtype == b.dtype else b
    scales = broadcasts(shape).filter(lambda each: vector or 1 in (1, 1, *each)[-2:])
    options = some(
        draw,
        scale=one(-0.03, 1, 0.0, 2.5) | arrays(scales, TERMS, magnitudes=(1, 0.01)),
        bias=st.just(0.3) | arrays(broadcasts(shape), TERMS),
        activation=activations,
        residual=st.just(-2) | arrays(broadcasts(shape), TERMS),
        out_dtype=one(*FLOATS, "int32") if a.dtype == "int8" else floats,
        split_k=st.integers(1, 5),
        plan=MATMUL_PINS,
        mesh=meshes("batch", "m", "n", "k"),
    )
    if "float32" in (a.dtype, b.dtype):
        options["compute_dtype"] = draw(one(None, None, "bfloat16", "float16", "tfloat32"))
    return on_any_machine(draw, "matmul", {"a": a, "b": b} | flags | options)


MATMUL_PINS = pins(
    block_m=one(64, 128, 200, 256, 512),
    block_n=one(100, 128, 512, 640),
    block_k=one(100, 128, 256, 384),
    resident=one("none", "a", "b"),
    prefetch=one(1, 2, 3),
    transpose_engine=one("tensor", "vector"),
) | pins(block_items=st.integers(2, 5))


@st.composite
def chains(draw, effort=1):
    batches, batch = draw(leading_shapes(3))
    limits = {"m": (700, 64), "k": (1100, 128), "h": (1100, 128), "n": (2100, 128)}
    m, k, h, n = sizes(draw, 40 * effort / math.prod(batch), **limits)
    shapes = [(*batches[0], m, k), (*batches[1], k, h), (*batches[2], h, n)]
    if draw(one(*[False] * 8, True)):
        shapes[0] = (k,)
    dtype = draw(floats)
    # Larger values would overflow a float16 middle, as they would in two calls.
    operands = [draw(arrays(shape, dtype, magnitudes=(1, 0.05))) for shape in shapes]
    options = some(draw, activation=activations, mesh=meshes("batch", "m", "n", "hidden"))
    arguments = dict(zip(("a", "b0", "b1"), operands, strict=True))
    return on_any_machine(draw, "matmul_chain", arguments | options)
