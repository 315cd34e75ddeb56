"""Drawn calls whose scores and values lie on both sides of the limits of the guard."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention.helpers import BF16, assert_matches_reference, operands


def drawn_call(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def per_score():
        return [pick(size, size, 1) for size in (batch, heads, queries, keys)]

    batch, (heads, kv_heads) = pick(1, 2), pick((1, 1), (2, 1), (3, 3), (5, 1), (6, 6), (6, 3))
    queries = pick(1, 7, 33, 128, 131, 259)
    keys = pick(queries, queries, queries + 1, queries + 260)
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "v_dim": pick(1, 5)}
    q, k, v = operands(queries, keys, 4, **sizes, seed=rng.integers(2**16))
    # One head's scores are moved, and so is the size of some values.
    q[..., 0], k[..., 0] = 0, 1
    q[0, rng.integers(heads), :, 0] = 2 * pick(0, 0, -20, -60, -75, -95, 55, 66, 75)
    some = -1, rng.integers(kv_heads), pick(slice(None), rng.integers(keys)), 0
    v[some] = (v[some].astype(np.float32) * pick(1, 1, 1e-30, 1e-12, 1e9, 1e25)).astype(BF16)
    options = {
        "causal": True,
        "window": pick(3, 140, (9, 130)),
        "softcap": 80.0,
        "bias": rng.standard_normal(per_score(), np.float32),
        "mask": rng.random(per_score()) < pick(0.05, 0.7),
        "segment_ids": tuple(rng.integers(0, 2, (batch, n)) for n in (queries, keys)),
        "sinks": rng.normal(-5, 20, heads).astype(np.float32),
        "dropout": 0.3,
    }
    chances = dict.fromkeys(options, 0.25) | {"mask": 0.7}
    options = {name: x for name, x in options.items() if rng.random() < chances[name]}
    plan = {"exact": False, "head_block": pick(None, 1, 6), "key_block": pick(None, 128)}
    return (q, k, v, plan | {"query_block": pick(None, 128)}), options | {"seed": 1}


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 200), marks=pytest.mark.slow)])
def test_whatever_passes_the_guard_is_right(seeds):
    for seed in seeds:
        arguments, options = drawn_call(np.random.default_rng(seed))
        with nk.using(target="trn2", lnc=1 + seed % 2):
            assert_matches_reference(*arguments, **options)
