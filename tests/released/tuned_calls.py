"""The calls that the last release tuned to write `tuning.json`, a cache of format 1."""

from dataclasses import dataclass, field

import numpy as np

import nki_kernels as nk


@dataclass(frozen=True)
class TunedCall:
    op: str
    args: tuple
    options: dict = field(default_factory=dict)
    target: str = "trn2"
    lnc: int = 2


def bf16(*shape):
    return nk.Spec(shape, "bfloat16")


def f32(*shape):
    return nk.Spec(shape, "float32")


_Q, _KV, _LSE = bf16(1, 4, 512, 64), bf16(1, 2, 512, 64), f32(1, 4, 512)
_BACKWARD = (_Q, _KV, _KV, _Q, _LSE, _Q)
_CACHE, _POOL = bf16(2, 2, 2048, 128), bf16(64, 2, 32, 128)
_TABLE = np.arange(64, dtype=np.int32).reshape(2, 32)

CALLS = (
    TunedCall("matmul", (bf16(256, 1024), bf16(512, 1024)), {"transpose_b": True}),
    TunedCall("matmul", (f32(300, 700), f32(700, 200)), target="trn1", lnc=1),
    TunedCall(
        "matmul",
        (bf16(3, 200, 512), bf16(512, 640)),
        {"bias": f32(640), "activation": "silu", "scale": 0.5, "out_dtype": "float32"},
    ),
    TunedCall("matmul", (bf16(128, 4096), bf16(4096, 256)), {"split_k": 2}),
    TunedCall("matmul", (bf16(512, 512), bf16(512, 512)), {"plan": nk.MatmulPlan(block_m=256)}),
    TunedCall("attention", (_Q, _KV, _KV), {"causal": True}),
    TunedCall("attention", (_Q, _KV, _KV), {"softcap": 30.0, "bias": f32(512, 512)}, "trn3", 1),
    TunedCall("attention_backward", _BACKWARD, {"causal": True}),
    TunedCall("attention_backward", _BACKWARD, {"window": (127, 0), "sinks": f32(4)}, lnc=1),
    TunedCall("decode_attention", (bf16(2, 8, 1, 128), _CACHE, _CACHE, np.array([2048, 700]))),
    TunedCall(
        "decode_attention",
        (bf16(2, 8, 2, 128), _POOL, _POOL, np.array([1000, 33])),
        {"block_table": _TABLE},
    ),
    TunedCall("matmul_chain", (bf16(4, 128, 64), bf16(64, 128), bf16(128, 64))),
    TunedCall("softmax", (f32(300, 2000),)),
)
