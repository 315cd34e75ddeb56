"""Ragged batches whose unused rows and pages hold NaN."""

import numpy as np

from tests.attention.helpers import BF16


def bounds(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def packed(queries, keys=None, *, heads=2, kv_heads=1, dim=16, dtype=BF16, spare=0):
    """q, k, v and both cu_seqlens, with so many `spare` rows after the last sequence."""
    rng, keys = np.random.default_rng(0), queries if keys is None else keys

    def rows(lengths, count):
        x = rng.standard_normal((sum(lengths) + spare, count, dim), np.float32)
        x[sum(lengths) :] = np.nan
        return x.astype(dtype)

    q, k, v = rows(queries, heads), rows(keys, kv_heads), rows(keys, kv_heads)
    return q, k, v, bounds(queries), bounds(keys)


def paged(queries, keys, page_size=16, layout="HND", stored=None, **options):
    """The same in shuffled pages, and the options that go with them. Unused entries are -1."""
    q, k, v, cu_q, cu_k = packed(queries, keys, **options)
    counts = [-(-length // page_size) for length in keys]
    free = iter(np.random.default_rng(0).permutation(sum(counts) + 1))
    table = np.full((len(keys), max(counts) + 1), -1, np.int32)
    pools = [np.full((sum(counts) + 1, page_size, *x.shape[1:]), np.nan, x.dtype) for x in (k, v)]
    for sequence, count in enumerate(counts):
        table[sequence, :count] = [next(free) for _ in range(count)]
        entries, slots = np.divmod(np.arange(keys[sequence]), page_size)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[sequence, entries], slots] = x[cu_k[sequence] : cu_k[sequence + 1]]
    pools = [pool.swapaxes(1, 2) if layout == "HND" else pool for pool in pools]
    pools = [pool.astype(stored or q.dtype, order="C") for pool in pools]
    return (q, *pools, cu_q, cu_k), {"block_table": table, "cache_layout": layout}
