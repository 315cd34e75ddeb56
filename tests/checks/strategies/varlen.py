"""Calls of attention on ragged batches."""

import numpy as np
from hypothesis import strategies as st

from tests.checks.strategies.attention import DROPOUT, score_options
from tests.checks.strategies.caches import cache_options
from tests.checks.strategies.common import (
    arrays,
    floats,
    meshes,
    on_any_machine,
    one,
    pins,
    sizes,
    some,
    windows,
)


def ragged_arguments(draw, budget):
    """Packed sequences, and the options that the forward and the backward pass both take."""
    count, kv_heads, group, queries, keys, dim, v_dim = sizes(
        draw, budget, count=(9, 3), kv_heads=(3, 1), group=(5, 2), queries=(1200, 130),
        keys=(2700, 130), dim=(576, 128), v_dim=(576, 128),
    )  # fmt: skip
    cu_q, cu_k = (
        np.cumsum([0, *(draw(one(most, most, 0, 1) | st.integers(0, most)) for _ in range(count))])
        for most in (queries, keys)
    )
    cu_k = draw(one(cu_k, cu_k, cu_q))
    rows, slots = (int(cu[-1]) + draw(one(0, 0, 1, 140)) for cu in (cu_q, cu_k))
    heads, dtype = kv_heads * group, draw(floats)
    shapes = {"q": (rows, heads, dim), "k": (slots, kv_heads, dim), "v": (slots, kv_heads, v_dim)}
    options = some(
        draw,
        causal=st.just(True),
        window=windows,
        max_seqlen_q=st.just(max(queries, 1)),
        max_seqlen_k=st.just(max(queries, keys, 1)),
        **score_options(heads) | {"mesh": meshes("heads")},
    )
    operands = {name: draw(arrays(shape, dtype)) for name, shape in shapes.items()}
    return operands | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k} | options


@st.composite
def ragged_batches(draw, effort=1):
    arguments = ragged_arguments(draw, 2 * effort) | {"return_lse": draw(one(True, False))}
    plans = pins(query_block=one(128, 256, 512), buckets=one(1, 8), exact=st.booleans())
    options = some(draw, out_dtype=floats, plan=plans)
    if page_size := draw(one(None, None, None, 1, 6, 16, 257)):
        lengths, kv_heads = np.diff(arguments["cu_seqlens_k"]), arguments["k"].shape[1]
        entries = int(lengths.max(initial=0)) // page_size + 1
        pages = np.random.default_rng(0).permutation(len(lengths) * entries)
        stored, cached = cache_options(draw, arguments["q"].dtype, kv_heads)
        inner = (page_size, kv_heads) if "cache_layout" in cached else (kv_heads, page_size)
        options |= cached | {"block_table": pages.reshape(len(lengths), entries)}
        for name in "kv":
            options[name] = draw(arrays((len(pages), *inner, arguments[name].shape[2]), stored))
    else:
        options |= draw(st.just({}) | DROPOUT)
    case = on_any_machine(draw, "varlen_attention", arguments | options)
    if "max_instructions" in case.settings:
        case.settings["max_instructions"] *= 20
    return case


@st.composite
def ragged_gradients(draw, effort=1):
    arguments = ragged_arguments(draw, effort)
    q, v = arguments["q"], arguments["v"]
    d_out = draw(arrays((*q.shape[:2], v.shape[2]), q.dtype, magnitudes=(1, 0.01)))
    plans = pins(block=one(128, 256), stack=st.integers(1, 4), transposed_sums=st.booleans())
    options = some(draw, d_lse=arrays(q.shape[1::-1], "float32"), grad_dtype=floats, plan=plans)
    options |= draw(st.just({}) | DROPOUT)
    upstream = {"out": draw(one(q.dtype, "float32")), "d_out": d_out}
    case = on_any_machine(draw, "varlen_attention_backward", arguments | upstream | options)
    if "max_instructions" in case.settings:
        case.settings["max_instructions"] *= 20
    return case
