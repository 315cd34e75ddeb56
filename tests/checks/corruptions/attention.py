"""Faults of dense and ragged attention, and of their gradients."""

import numpy as np

from tests.attention.helpers import BF16
from tests.checks.corruptions.common import (
    LAST_KEY,
    LAST_ROW,
    as_if,
    changed,
    exact,
    normal,
    through,
    verified,
    zeroed,
)


def last_edge_off_by_one(op, arguments, right):
    last = {"q": arguments["q"][:, :, -128:], "window": (None, -1)}
    right[0][:, :, -128:] = exact(op, arguments | last)[0]
    return right


def forward(heads, kv_heads, length, dtype="bfloat16", **options):
    k, v = (normal(1, kv_heads, length, 64, dtype=dtype, seed=seed) for seed in (1, 2))
    return {"q": normal(1, heads, length, 64, dtype=dtype), "k": k, "v": v} | options


def backward(arguments, **options):
    out, lse = exact("attention", arguments | {"return_lse": True})
    q = arguments["q"]
    upstream = {"out": out.astype(q.dtype), "lse": lse.astype("f4")}
    return arguments | upstream | {"d_out": normal(*q.shape, dtype=q.dtype.name, seed=3)} | options


def one_large_channel():
    arguments = forward(2, 2, 512)
    arguments["v"][0, 0, :, 5] *= BF16(200)
    return arguments


def padded_rows(dtype="float32"):
    bias = np.where(np.arange(512)[:, None] % 64 == 9, -1e9, np.zeros(512)).astype("f4")
    return forward(1, 1, 512, dtype, bias=bias)


def equal_keys():
    zeros, v = np.zeros((1, 1, 3, 1), "f4"), np.arange(3, dtype="f4").reshape(1, 1, 3, 1)
    return {"q": zeros, "k": zeros, "v": v, "bias": np.full((3, 3), -1e9, "f4")}


def every_option(dtype="bfloat16"):
    terms = {"bias": normal(4, 1, 150, dtype="float32"), "sinks": normal(4) + BF16(2)}
    return forward(4, 2, 150, dtype, window=100, softcap=8.0, **terms)


def packed():
    q, k, v = normal(700, 4, 64), normal(900, 2, 64), normal(900, 2, 64)[::-1]
    bounds = {"cu_seqlens_q": np.array([0, 600, 690]), "cu_seqlens_k": np.array([0, 600, 900])}
    return {"q": q, "k": k, "v": v} | bounds | {"causal": True, "return_lse": True}


def packed_gradients():
    arguments = packed() | {"sinks": normal(4) + BF16(4)}
    out, lse = exact("varlen_attention", arguments)
    del arguments["return_lse"]
    upstream = {"out": out.astype(BF16), "lse": lse.astype("f4")}
    return arguments | upstream | {"d_out": normal(700, 4, 64, seed=3)}


ROWS = normal(1, 4, 150, dtype="float32")


CORRUPTIONS = {
    ("attention", "long and causal", lambda: forward(1, 1, 4096, causal=True)): {
        "the last half times 1.1": changed(0, at=np.s_[:, :, 2048:], times=1.1),
        "the last tile's edge off by one": last_edge_off_by_one,
    },
    ("attention", "one large channel", one_large_channel): {
        "the other head all zeros": changed(0, at=np.s_[:, 1], times=0),
        "the next channel times 1.1": changed(0, at=np.s_[:, 0, :, 6], times=1.1),
    },
    ("attention", "padded rows", padded_rows): {
        "all halved": changed(0, times=0.5),
        "a row beside them times 1.01": changed(0, at=np.s_[:, :, 10], times=1.01),
    },
    ("attention", "equal keys", equal_keys): {"parts merged alike": changed(0, times=1.25)},
    ("attention", "float32", lambda: forward(1, 1, 150, "float32", causal=True)): {
        "q in bfloat16": as_if(q=through(BF16)),
        "v in bfloat16": as_if(v=through(BF16)),
    },
    ("attention", "every option", lambda: every_option() | {"return_lse": True}): {
        "the window one longer": as_if(window=101),
        "no softcap": as_if(softcap=None),
        "the scale 1% off": as_if(scale=0.12625),
        "the sinks left out of out": as_if(0, sinks=None),
        "the sinks left out of lse": as_if(1, sinks=None),
        "another head's bias": as_if(bias=lambda bias: bias[[0, 1, 2, 2]]),
        "the last key's value missing": as_if(v=zeroed(LAST_KEY)),
        "one lse 0.01 off": changed(1, at=(0, 3, 149), plus=0.01),
        "one NaN": changed(0, at=(0, 3, 149, 63), plus=np.nan),
    },
    ("attention", "empty rows", lambda: forward(1, 1, 8, mask=np.arange(8)[:, None] < 7)): {
        "not quite zeros": changed(0, at=LAST_ROW, plus=1e-20),
    },
    ("attention_backward", "long", lambda: backward(forward(1, 1, 2048, causal=True))): {
        "dk and dv of the last keys zeroed": changed(1, 2, at=np.s_[:, :, -32:], times=0),
        "the last rows of dq times 1.1": changed(0, at=np.s_[:, :, -128:], times=1.1),
    },
    ("attention_backward", "padded rows", lambda: backward(padded_rows())): {
        "dk halved": changed(1, times=0.5),
        "dv halved": changed(2, times=0.5),
        "not renormalized": as_if(renormalize=False),
    },
    ("attention_backward", "from scratch", lambda: backward(every_option(), out=None, lse=None)): {
        "the last dk zeroed": changed(1, at=LAST_KEY, times=0),
    },
    ("attention_backward", "every option", lambda: backward(every_option(), d_lse=ROWS)): {
        "the last dk zeroed": changed(1, at=LAST_KEY, times=0),
        "the last dv times 1.1": changed(2, at=LAST_KEY, times=1.1),
        "the last dbias zeroed": changed(3, at=np.s_[..., -1], times=0),
        "dsinks times 1.05": changed(4, times=1.05),
        "no d_lse": as_if(d_lse=None),
        "no delta": as_if(out=zeroed(...)),
        "a head of a group missing from dk": as_if(1, d_out=zeroed(np.s_[:, 1])),
        "the window one shorter": as_if(window=99),
    },
    ("attention_backward", "float32", lambda: backward(every_option("float32"))): {
        "dq and dk all zeros": changed(0, 1, times=0),
        "d_out in bfloat16": as_if(d_out=through(BF16)),
    },
    ("varlen_attention_backward", "packed", packed_gradients): {
        "a key of the sequence before": as_if(cu_seqlens_k=lambda cu: cu - [0, 1, 0]),
        "dk without a sequence's first chunk": as_if(1, d_out=zeroed(np.s_[:88])),
        "a spare row of dq that isn't zero": changed(0, at=-1, plus=1e-3),
        "dv of a head times 1.1": changed(2, at=np.s_[:, 1], times=1.1),
        "dsinks of one sequence": as_if(3, d_out=zeroed(np.s_[:600])),
    },
    ("varlen_attention", "packed", packed): {
        "a key of the sequence before": as_if(cu_seqlens_k=lambda cu: cu - [0, 1, 0]),
        "the last key missing": as_if(cu_seqlens_k=lambda cu: cu - [0, 0, 1]),
        "a spare row that isn't zero": changed(0, at=-1, plus=1e-3),
        "a head times 1.1": changed(0, at=np.s_[:, 3], times=1.1),
    },
    ("varlen_attention", "fp8 pages", verified("varlen_attention/paged-fp8")): {
        "the keys' scale 10% off": as_if(k_scale=0.275),
        "the other sequence's pages": as_if(block_table=lambda table: table[::-1] % table.size),
    },
    ("varlen_attention", "dropout", verified("varlen_attention/dropout")): {
        "another seed": as_if(seed=2),
    },
    ("varlen_attention_backward", "dropout", verified("varlen_attention_backward/dropout")): {
        "another seed in dk": as_if(1, seed=2),
    },
    ("attention", "dropout", verified("attention/dropout")): {
        "another seed": as_if(seed=2),
        "the kept weights not scaled up": changed(0, times=0.9),
    },
    ("attention_backward", "dropout", verified("attention_backward/dropout")): {
        "another seed in dq": as_if(0, seed=2),
        "dv not scaled up": changed(2, times=0.9),
    },
    ("attention", "padded", verified("attention/skipped-padding")): {
        "a pad token seen": as_if(key_spans=[149, 390]),
        "the queries one late": as_if(query_offset=[101]),
    },
}
