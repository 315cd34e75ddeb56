"""Caches that are full of traps, and the check against the reference."""

import numpy as np
from hypothesis import strategies as st

import nki_kernels as nk
from tests.attention.helpers import BF16, DTYPES, operands
from tests.checks.helpers import checked

JUNK_PAGES = (-1, -(2**31), 2**31 - 1, 10**6)


def step(lengths, capacity, tokens=1, dim=32, *, page_size=None, seen=None, seed=0, **shapes):
    """(q, k_cache, v_cache, lengths), and the options that go with them.

    Only the last `seen` keys of a sequence are numbers: every other slot holds NaN or infinity.
    Pages are shuffled, and table entries without such a key hold junk.
    """
    lengths = np.array(lengths, np.int32)
    shapes.setdefault("dtype", BF16)
    q, k, v = operands(tokens, capacity, dim, batch=len(lengths), seed=seed, **shapes)
    slots = np.arange(capacity)
    used = (slots < lengths[:, None]) & (slots >= lengths[:, None] - (seen or capacity))
    for cache in (k, v):
        cache.swapaxes(1, 2)[~used] = np.resize([np.nan, np.inf], cache.shape[3])
    if page_size is None:
        return (q, k, v, lengths), {}
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(lengths) * capacity // page_size)
    table = np.argsort(order).reshape(len(lengths), -1).astype(np.int32)
    unused = ~used.reshape(*table.shape, page_size).any(axis=2)
    table[unused] = rng.choice(JUNK_PAGES, unused.sum())
    k, v = (_pages(cache, page_size)[order] for cache in (k, v))
    return (q, k, v, lengths), {"block_table": table}


def _pages(cache, page_size):
    batch, heads, capacity, dim = cache.shape
    by_page = cache.reshape(batch, heads, capacity // page_size, page_size, dim).swapaxes(1, 2)
    return by_page.reshape(batch * capacity // page_size, heads, page_size, dim)


def assert_matches_reference(arrays, **options):
    return checked(nk.decode_attention, *arrays, return_lse=True, **options)


@st.composite
def steps(draw, longest=1400):
    """What `step` returns, with any mix of the options."""
    page_size = draw(st.sampled_from((None, None, None, 1, 6, 16, 48, 128, 257)))
    grain = page_size or 1
    capacity = grain * max(1, draw(st.integers(1, longest) | st.integers(900, longest)) // grain)
    length = st.integers(0, capacity) | st.sampled_from((0, 1, capacity))
    tokens = draw(st.just(1) | st.integers(1, 16))
    kv_heads = draw(st.integers(1, 3))
    heads = kv_heads * draw(st.sampled_from((1, 2, 4, 7, 11)))
    dims = st.sampled_from((1, 64, 128, 129, 256)) | st.integers(1, 256)
    window = draw(st.none() | st.integers(1, longest // 2))
    seed = draw(st.integers(0, 2**16))
    # The tolerance comes from a baseline's largest error, which a few elements would leave to luck.
    v_dim = max(draw(dims), 16 // (heads * tokens))
    arrays, options = step(
        draw(st.lists(length, min_size=1, max_size=3)), capacity, tokens, draw(dims),
        page_size=page_size, seen=window and window + tokens - 1, seed=seed, heads=heads,
        kv_heads=kv_heads, v_dim=v_dim, dtype=draw(st.sampled_from(DTYPES)),
    )  # fmt: skip
    sinks = np.random.default_rng(seed).normal(2, 2, heads).astype(draw(st.sampled_from(DTYPES)))
    return arrays, options | {
        "window": window and draw(st.sampled_from((window, (window - 1, 0), (window - 1, None)))),
        "scale": draw(st.sampled_from((None, None, 0.0, -0.1, 0.3))),
        "softcap": draw(st.sampled_from((None, None, 0.5, 50.0))),
        "sinks": draw(st.sampled_from((None, sinks))),
        "splits": draw(st.none() | st.integers(1, 5)),
    }
