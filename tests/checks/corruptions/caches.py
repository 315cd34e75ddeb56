"""Faults of the ops that read or write a KV cache."""

import numpy as np

from tests.attention.helpers import BF16
from tests.checks.corruptions.common import (
    as_if,
    changed,
    next_scale,
    normal,
    through,
    verified,
    zeroed,
)
from tests.decode.helpers import step
from tests.qkv.helpers import EVERY_TERM, qkv_arguments


def appended(dtype, **options):
    cache, new = normal(2, 2, 8, 16, dtype=dtype), normal(2, 2, 3, 16)
    return {"k_cache": cache, "v_cache": cache, "k": new, "v": new, "positions": [3, 0]} | options


def paged():
    arrays, table = step([2048, 700], 2048, 2, 64, page_size=16, heads=4, kv_heads=2)
    named = dict(zip(("q", "k_cache", "v_cache", "lengths"), arrays, strict=True))
    return named | table | {"sinks": normal(4) + BF16(4), "return_lse": True}


def projected(dtype):
    return qkv_arguments((2, 9, 256), 4, 2, 32, *EVERY_TERM, rotary=16, dtype=dtype)


CORRUPTIONS = {
    ("decode_attention", "paged", paged): {
        "one key too few": as_if(0, lengths=lambda lengths: lengths - [0, 1]),
        "a page read twice": as_if(block_table=lambda table: table[:, [0, 0, *range(2, 128)]]),
        "no sinks": as_if(sinks=None),
        "a head times 1.1": changed(0, at=(0, 3), times=1.1),
        "lse in base 2": changed(1, times=np.log2(np.e)),
    },
    ("qkv_projection", "8-bit", verified("qkv_projection/in-8-bits")): {
        "the next channel's scale": next_scale("wk"),
    },
    ("decode_attention", "fp8", verified("decode_attention/fp8-nhd")): {
        "the keys' scale 10% off": as_if(k_scale=lambda scale: 1.1 * np.asarray(scale)),
        "the values' scale 10% off": as_if(v_scale=lambda scale: 1.1 * np.asarray(scale)),
    },
    ("decode_attention", "drafts", verified("decode_attention/drafts-mask")): {
        "a key before the start": as_if(starts=lambda starts: starts // 2),
        "the mask a key late": as_if(mask=lambda mask: np.roll(mask, 1, -1)),
    },
    ("append_kv", "bfloat16", lambda: appended("bfloat16")): {
        "a slot late": as_if(positions=[4, 0]),
        "a stray write": changed(1, at=np.s_[0, 0, 0, 0], times=1 + 2**-7),
    },
    ("append_kv", "fp8", lambda: appended("float8_e4m3", k_scale=0.25, v_scale=[0.5, 2])): {
        "the first head's scale": as_if(v_scale=0.5),
        "a step too large": changed(0, at=np.s_[1, :, 0], times=1.125),
    },
    ("qkv_projection", "bfloat16", lambda: projected("bfloat16")): {
        "a column missing from the sums": as_if(x=zeroed(np.s_[..., -1])),
        "an offset in the norms": as_if(norm_offset=0.1),
        "no bias in v": as_if(2, v_bias=None),
        "q's norm for k": as_if(1, k_norm_weight=projected("bfloat16")["q_norm_weight"]),
        "the other pairs": as_if(interleaved=True),
        "the first sequence's angles": as_if(cos=lambda cos: cos[:1], sin=lambda sin: sin[:1]),
    },
    ("qkv_projection", "float32", lambda: projected("float32")): {
        "x in bfloat16": as_if(x=through(BF16)),
        "a larger eps": as_if(eps=1e-3),
    },
}
