"""Bad arguments are refused before any work, by name."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention.helpers import operands

Q, K, V = operands(5, 7, 8, batch=2, heads=4, kv_heads=2)


def zeros(*shape, dtype=Q.dtype):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"q": Q[0]}, ValueError, r"q has shape \(4, 5, 8\).*batch, heads, length, dim"),
        ({"q": None}, TypeError, "q is a NoneType"),
        ({"q": Q.astype(np.float64)}, TypeError, "q has dtype float64"),
        ({"k": K.astype(np.float16)}, TypeError, "k has dtype float16 but q has bfloat16"),
        ({"k": K[:1]}, ValueError, "same batch"),
        ({"k": K[..., :4]}, ValueError, "head dim"),
        ({"v": V[:, :, :6]}, ValueError, r"v has shape \(2, 2, 6, 8\)"),
        ({"transpose_v": True}, ValueError, r"transpose_v=True, v is \(batch, heads, dim, length"),
        ({"q": Q[:, :3]}, ValueError, "3 heads and k has 2"),
        ({"q": zeros(2, 4, 5, 577), "k": zeros(2, 2, 7, 577)}, ValueError, "577.*1 to 576"),
        ({"v": zeros(2, 2, 7, 0)}, ValueError, "v has a head dim of 0"),
        ({"scale": float("nan")}, ValueError, "scale"),
        ({"scale": 1e39}, ValueError, "scale"),
        ({"scale": "1"}, TypeError, "scale"),
        ({"causal": "no"}, TypeError, "causal"),
        ({"return_lse": None}, TypeError, "return_lse"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": (-1, 0)}, ValueError, "None for no limit"),
        ({"window": (1, 2, 3)}, ValueError, "window"),
        ({"window": 2.5}, TypeError, "window"),
        ({"window": True}, TypeError, "window"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"softcap": float("inf")}, ValueError, "softcap"),
        ({"softcap": 1e-40}, ValueError, "softcap"),
        ({"bias": zeros(7, 5)}, ValueError, r"bias has shape \(7, 5\)"),
        ({"bias": zeros(1, 2, 4, 5, 7)}, ValueError, "bias"),
        ({"bias": zeros(5, 7, dtype=bool)}, TypeError, "pass it as mask"),
        ({"mask": zeros(5, 7)}, TypeError, "additive mask as bias"),
        ({"mask": zeros(2, 5, 7, dtype=bool)}, ValueError, "mask"),
        ({"segment_ids": zeros(2, 7, dtype=int)}, ValueError, r"\(query_ids, key_ids\)"),
        ({"segment_ids": (zeros(2, 5), zeros(2, 7))}, TypeError, "segment_ids"),
        ({"segment_ids": (zeros(2, 5, dtype=int),) * 2}, ValueError, r"\(2, 7\)"),
        ({"sinks": zeros(2)}, ValueError, r"sinks.*\(4,\)"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype"),
        ({"plan": 128}, TypeError, "nk.AttentionPlan"),
        ({"plan": {"steps": 128}}, ValueError, "no field 'steps'"),
    ],
)
def test_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        nk.attention(**{"q": Q, "k": K, "v": V, **arguments})


@pytest.mark.parametrize(
    ("pins", "error"),
    [
        ({"step": 100}, ValueError),
        ({"key_block": 0}, ValueError),
        ({"query_block": 128.0}, TypeError),
        ({"piece": 2048}, ValueError),
        ({"head_block": True}, TypeError),
        ({"step": 128, "key_block": 256}, ValueError),
    ],
)
def test_bad_pins_are_refused(pins, error):
    with pytest.raises(error, match=next(iter(pins))):
        nk.AttentionPlan(**pins)


def test_pins_that_overflow_sbuf_are_refused():
    x = nk.Spec((1, 1, 8192, 256), "float32")
    with pytest.raises(ValueError, match="bytes of SBUF"):
        nk.profile(nk.attention, x, x, x, plan=nk.AttentionPlan(key_block=8192))
