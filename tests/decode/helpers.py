"""Caches that are full of traps, and the check against the reference."""

import numpy as np

import nki_kernels as nk
from tests.attention.helpers import BF16, operands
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
