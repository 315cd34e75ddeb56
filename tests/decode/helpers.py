"""Caches that are full of traps, and the check against the reference."""

from dataclasses import replace

import numpy as np

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from nki_kernels.runtime.kernel import run_launch
from nki_kernels.runtime.launches import intercepting
from nki_kernels.runtime.settings import current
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


def restyled(arrays, options, starts=None, holes=False, cache_layout="HND", fp8=None):
    """`step`'s call with other options. The keys that they hide become NaN."""
    (q, k, v, lengths), options = arrays, dict(options)
    table, page_size = options.get("block_table"), k.shape[2]
    capacity = page_size * (1 if table is None else table.shape[1])
    hidden = np.zeros((len(q), capacity), bool)
    if holes:
        hidden = np.random.default_rng(0).random(hidden.shape) < 0.3
        options["mask"] = ~hidden
    if starts is not None:
        hidden, options["starts"] = hidden | (np.arange(capacity) < np.c_[starts]), starts
    sequences, keys = np.nonzero(hidden)
    pages = sequences if table is None else table[sequences, keys // page_size]
    listed = (pages >= 0) & (pages < len(k))
    for cache in (k, v):
        cache[pages[listed], :, keys[listed] % max(1, page_size)] = np.nan
    if fp8:
        k, v = k.astype("f4").astype(as_dtype(fp8)), v.astype("f4").astype(as_dtype(fp8))
    if cache_layout == "NHD":
        k, v, options["cache_layout"] = k.swapaxes(1, 2).copy(), v.swapaxes(1, 2).copy(), "NHD"
    return (q, k, v, lengths), options


def on_device(q, k_cache, v_cache, lengths, **options):
    """`decode_attention` whose host code can't read `lengths`, though the kernel gets them."""

    def launch(call):
        given = {"lengths": np.int32([lengths])} if "lengths" in call.arguments else {}
        return run_launch(replace(call, arguments=call.arguments | given), current().mode)

    with intercepting(launch):
        return nk.decode_attention(q, k_cache, v_cache, nk.Spec((len(q),), "int32"), **options)


def assert_matches_reference(arrays, **options):
    return checked(nk.decode_attention, *arrays, return_lse=True, **options)
