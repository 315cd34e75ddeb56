"""Calls of dense attention and of its backward pass."""

from hypothesis import strategies as st

from nki_kernels.core.axes import in_layout
from tests.checks.strategies.common import (
    SCORES,
    arrays,
    broadcasts,
    floats,
    meshes,
    on_any_machine,
    one,
    pins,
    sizes,
    some,
    windows,
)


def score_options(heads):
    """Those that attention and decoding share."""
    return {
        "scale": one(0.02, 0.3, -0.1, 0.0, 1),
        "softcap": one(0.5, 5.0, 50.0, 1e30),
        "sinks": arrays((heads,), patterns=("normal", "hidden")),
        "mesh": meshes("batch", "heads", "keys"),
    }


def attention_arguments(draw, budget):
    """What the forward and the backward pass both take."""
    batch, kv_heads, group, queries, keys, dim, v_dim = sizes(
        draw, budget, batch=(3, 1), kv_heads=(3, 1), group=(5, 1), queries=(900, 32),
        keys=(4700, 64), dim=(576, 128), v_dim=(576, 128),
    )  # fmt: skip
    queries = draw(one(queries, queries, min(keys, 4 * queries + 32)))
    heads, dtype = kv_heads * group, draw(floats)
    scores = broadcasts((batch, heads, queries, keys))

    def ids(length):
        return arrays(one((batch, length), (length,)), ("int32", "int64", "int8"), ("normal",))

    own_ids = st.tuples(ids(queries), ids(keys))
    options = some(
        draw,
        causal=st.just(True),
        window=windows,
        bias=arrays(scores, patterns=SCORES),
        mask=arrays(scores, "bool", ("normal", "ramp", "hidden rows")),
        segment_ids=own_ids | ids(keys) if queries == keys else own_ids,
        transpose_v=st.just(True),
        out_layout=st.just("NHD"),
        **score_options(heads),
    )
    ends = st.lists(st.integers(0, keys), min_size=2, max_size=2).map(sorted)
    offsets = st.integers(min(0, keys - queries), keys - queries)
    options |= some(
        draw,
        sorted_segments=st.just("segment_ids" not in options),
        key_spans=ends | st.lists(ends, min_size=max(batch, 1), max_size=max(batch, 1)),
        query_offset=st.integers(-9, keys) | st.lists(offsets, min_size=batch, max_size=batch),
    )
    v_shape = (v_dim, keys) if "transpose_v" in options else (keys, v_dim)
    shapes = {
        "q": (batch, heads, queries, dim),
        "k": (batch, kv_heads, keys, dim),
        "v": (batch, kv_heads, *v_shape),
    }
    return {name: draw(arrays(shape, dtype)) for name, shape in shapes.items()} | options


DROPOUT = st.fixed_dictionaries(
    {"dropout": one(0.1, 0.5, 0.97, 1), "seed": st.integers(0, 2**64 - 1)}
)
ATTENTION_PINS = pins(
    head_block=st.integers(1, 4),
    query_block=one(128, 256),
    key_block=one(128, 256, 384, 640),
    step=one(640, 768, 4224),
    piece=one(512, 1024),
    exact=st.booleans(),
)


@st.composite
def attentions(draw, effort=1):
    arguments = attention_arguments(draw, 50 * effort) | {"return_lse": draw(one(True, False))}
    options = some(draw, out_dtype=floats, plan=ATTENTION_PINS)
    options |= draw(st.just({}) | DROPOUT)
    return on_any_machine(draw, "attention", arguments | options)


BACKWARD_PINS = pins(
    block=one(128, 256),
    resident=st.integers(1, 3),
    split_queries=st.booleans(),
    max_instructions=st.just(800),
)


@st.composite
def gradients(draw, effort=1):
    arguments = attention_arguments(draw, 40 * effort)
    q, v = arguments["q"], arguments["v"]
    rows, v_dim = q.shape[:3], v.shape[2 if "transpose_v" in arguments else 3]
    shape = in_layout((*rows, v_dim), arguments.get("out_layout"))
    d_out = draw(arrays(shape, q.dtype, magnitudes=(1, 0.01)))
    options = some(
        draw,
        d_lse=arrays(rows, "float32"),
        bias_grad=st.booleans(),
        grad_dtype=floats,
        renormalize=st.booleans(),
        plan=BACKWARD_PINS,
    )
    options |= draw(st.just({}) | DROPOUT)
    upstream = {"out": draw(one(q.dtype, "float32")), "d_out": d_out}
    return on_any_machine(draw, "attention_backward", arguments | upstream | options)
