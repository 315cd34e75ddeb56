"""Bad input is refused before any launch, in words that name the argument and the remedy."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.runtime.launches import recording


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


CONTIGUOUS = {
    "q": ones(2, 4, 1, 8),
    "k_cache": ones(2, 2, 32, 8),
    "v_cache": ones(2, 2, 32, 8),
    "lengths": [5, 32],
}
PAGED = {"k_cache": ones(5, 2, 16, 8), "v_cache": ones(5, 2, 16, 8)}
FP8 = dict.fromkeys(("k_cache", "v_cache"), nk.Spec((2, 2, 32, 8), "float8_e4m3"))
LONG = nk.Spec((2, 2, 2**22 + 1, 8), "float16")


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": ones(2, 4, 1, 8, dtype=float)}, TypeError, "q has dtype float64"),
        ({"v_cache": ones(2, 2, 32, 8, dtype=np.float32)}, TypeError, "v_cache has dtype float32"),
        ({"q": ones(2, 4, 8)}, ValueError, r"reshape it to \(batch, heads, new tokens, dim\)"),
        ({"q": ones(2, 4, 17, 8)}, ValueError, "17 new tokens.*nk.attention"),
        ({"q": ones(2, 3, 1, 8)}, ValueError, "3 heads"),
        ({"cache_layout": "NHD"}, ValueError, r"k has 32.*\(batch, capacity, kv_heads, dim\)"),
        ({"q": ones(2, 2048, 1, 8)}, ValueError, "at most 1024"),
        ({"q": ones(2, 4, 1, 9)}, ValueError, "same head dim"),
        ({"v_cache": ones(2, 2, 32, 577)}, ValueError, "v_cache has a head dim of 577"),
        ({"v_cache": ones(2, 2, 31, 8)}, ValueError, "same batch, kv_heads, capacity"),
        (PAGED, ValueError, "or pass a block_table"),
        ({"k_cache": LONG, "v_cache": LONG}, ValueError, "at most 4194304"),
        ({"lengths": [5, 33]}, ValueError, r"lengths\[1\] is 33.*from 0 to 32"),
        ({"lengths": [-1, 3]}, ValueError, r"lengths\[0\] is -1"),
        ({"lengths": [2**32 + 1, 3]}, ValueError, r"lengths\[0\] is 4294967297"),
        ({"lengths": [5]}, ValueError, r"one for each sequence, \(2,\)"),
        ({"lengths": 5}, ValueError, "one for each sequence"),
        ({"lengths": [5.0, 3.0]}, TypeError, "lengths has dtype float64"),
        ({"lengths": [True, True]}, TypeError, "lengths has dtype bool"),
        ({"lengths": None}, TypeError, "lengths is a NoneType"),
        ({"lengths": nk.Spec((2,), "int64")}, TypeError, "to int32"),
        (PAGED | {"block_table": [[0], [1]]}, ValueError, r"lengths\[1\] is 32.*1 pages of 16"),
        (PAGED | {"block_table": [[0, 9], [1, 5]]}, ValueError, r"block_table\[1, 1\] is 5"),
        (PAGED | {"block_table": [[-1, 0], [1, 2]]}, ValueError, r"block_table\[0, 0\] is -1"),
        (PAGED | {"block_table": [[2**32, 0], [1, 2]]}, ValueError, "is 4294967296"),
        (PAGED | {"block_table": [0, 1]}, ValueError, "a row of pages for each sequence"),
        (PAGED | {"block_table": ones(2, 2)}, TypeError, "block_table has dtype float16"),
        ({"starts": [0, 33]}, ValueError, r"starts\[1\] is 33"),
        ({"max_length": 31}, ValueError, r"lengths\[1\] is 32.*max_length"),
        ({"mask": np.ones((2, 31), bool)}, ValueError, r"mask has shape.*\(2, 32\)"),
        ({"k_scale": 0.5}, ValueError, "k_scale is for an fp8 cache"),
        (FP8 | {"k_scale": 0}, ValueError, "k_scale.*positive"),
        (FP8 | {"v_scale": [1, 2, 3]}, ValueError, r"v_scale has shape \(3,\)"),
        ({"splits": 0}, ValueError, "splits=0"),
        ({"splits": 2.0}, TypeError, "splits=2.0"),
        ({"window": 0}, ValueError, "window"),
        ({"softcap": -1}, ValueError, "softcap"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"sinks": [1.0]}, ValueError, "sinks"),
        ({"return_lse": "no"}, TypeError, "return_lse"),
        ({"mesh": nk.Mesh(k=2)}, ValueError, "mesh"),
    ],
)
def test_refused(changes, error, words):
    with recording() as record, pytest.raises(error, match=words):
        nk.decode_attention(**CONTIGUOUS | changes)
    assert not record.calls


@pytest.mark.parametrize("options", [{"window": 10**30}, {"window": (5000, 3)}, {"splits": 10**9}])
def test_options_larger_than_the_cache_are_harmless(options):
    assert (nk.decode_attention(**CONTIGUOUS, **options) == 1).all()
