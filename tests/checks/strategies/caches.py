"""Calls that read or write a KV cache."""

import numpy as np
from hypothesis import strategies as st

from tests.checks.strategies.attention import score_options
from tests.checks.strategies.common import (
    arrays,
    floats,
    meshes,
    on_any_machine,
    one,
    seldom,
    sizes,
    some,
)


@st.composite
def decodes(draw, effort=1):
    batch, kv_heads, group, tokens, capacity, dim, v_dim = sizes(
        draw, 40 * effort, batch=(3, 1), kv_heads=(3, 1), group=(11, 4), tokens=(16, 4),
        capacity=(4200, 64), dim=(576, 128), v_dim=(576, 128),
    )  # fmt: skip
    # Decoding takes at least one token and one slot.
    tokens, page_size = max(tokens, 1), draw(one(None, None, None, 1, 6, 16, 48, 128, 257))
    capacity = max(1, capacity // (page_size or 1)) * (page_size or 1)
    length = st.integers(0, capacity) | one(capacity, capacity, 0, 1)
    options = some(draw, splits=st.integers(1, 5), **score_options(kv_heads * group))
    window = draw(st.none() | st.integers(1, 700))
    if window:
        options["window"] = draw(one(window, (window - 1, 0), (window - 1, None)))
    cache = {
        "lengths": [draw(length) for _ in range(max(batch, 1))],
        "capacity": capacity,
        "page_size": page_size,
        "seen": window and window + tokens - 1,
        "kv_heads": kv_heads,
        "v_dim": v_dim,
    }
    q = draw(arrays((max(batch, 1), kv_heads * group, tokens, dim)))
    stored, more = cache_options(draw, q.dtype, kv_heads)
    starts = st.lists(st.integers(0, capacity), min_size=q.shape[0], max_size=q.shape[0])
    style = some(draw, starts=starts, holes=st.just(True))
    style |= {"cache_layout": more.pop("cache_layout", "HND"), "fp8": stored != q.dtype and stored}
    options |= more | some(draw, max_length=st.just(max(cache["lengths"]))) | {"style": style}
    options |= {"index_dtype": draw(one("int32", "int64")), "return_lse": draw(one(True, False))}
    return on_any_machine(draw, "decode_attention", {"q": q, "cache": cache} | options)


def cache_options(draw, dtype, kv_heads):
    """The dtype of a cache of keys in `dtype`, and its options."""
    options = some(draw, cache_layout=st.just("NHD"))
    if not draw(seldom):
        return dtype, options
    scale = one(0.25, 0.003, 7) | st.lists(one(0.5, 0.02, 3), min_size=kv_heads, max_size=kv_heads)
    fp8 = draw(one("float8_e4m3", "float8_e4m3", "float8_e5m2", "float8_e4m3fn"))
    return fp8, options | {name: draw(st.none() | scale) for name in ("k_scale", "v_scale")}


def written_cache(draw, dtype, batch, kv_heads, tokens, dim, v_dim):
    """The arguments of a cache that has room for so many new tokens."""
    page_size = draw(one(None, None, 1, 6, 16, 257))
    stored, options = cache_options(draw, dtype, kv_heads)
    entries = (tokens + draw(st.integers(0, 20))) // (page_size or 1) + 1
    pages, slots = (batch * entries, page_size) if page_size else (batch, entries)
    if page_size:
        order = np.random.default_rng(draw(st.integers(0, 9))).permutation(pages)
        options["block_table"] = order.reshape(batch, entries)
    inner = (slots, kv_heads) if "cache_layout" in options else (kv_heads, slots)
    room = entries * (page_size or 1) - tokens
    return {
        "k_cache": draw(arrays((pages, *inner, dim), stored)),
        "v_cache": draw(arrays((pages, *inner, v_dim), stored)),
        "positions": [draw(st.integers(0, room) | st.just(room)) for _ in range(batch)],
    } | options


@st.composite
def appends(draw, effort=1):
    batch, kv_heads, tokens, dim, v_dim = sizes(
        draw, 30 * effort, batch=(140, 3), kv_heads=(9, 2), tokens=(300, 4), dim=(576, 64),
        v_dim=(576, 64),
    )  # fmt: skip
    dtype = draw(floats)
    arguments = written_cache(draw, dtype, batch, kv_heads, tokens, dim, v_dim) | {
        "k": draw(arrays((batch, kv_heads, tokens, dim), dtype)),
        "v": draw(arrays((batch, kv_heads, tokens, v_dim), dtype)),
    }
    options = some(draw, mesh=meshes("batch", "heads"))
    return on_any_machine(draw, "append_kv", arguments | options)
