"""Faults of matmul and of the chain."""

import numpy as np

from tests.attention.helpers import BF16
from tests.checks.cases import RandomQuantized
from tests.checks.corruptions.common import (
    LAST_ROW,
    as_if,
    changed,
    exact,
    next_scale,
    normal,
    through,
    truncated,
    with_scales,
    zeroed,
)


def summed_in_16_bits(op, arguments, _right):
    a, b, halves = arguments["a"], arguments["b"], (slice(256), slice(256, None))
    return [sum(exact(op, {"a": a[:, ks], "b": b[ks]})[0].astype(BF16) for ks in halves)]


def product(dtype="bfloat16", **options):
    return {"a": normal(64, 512, dtype=dtype), "b": normal(512, 96, dtype=dtype)} | options


def quantized(block):
    b = RandomQuantized((256, 512), "bfloat16", block=block).make(0)
    return {"a": normal(8, 512), "b": b, "transpose_b": True, "out_dtype": "float32"}


EPILOGUE = {"scale": 0.05, "bias": normal(96, dtype="float32"), "activation": "gelu"}
CHAIN = {"a": normal(20, 64), "b0": normal(64, 200), "b1": normal(200, 30), "activation": "tanh"}


CORRUPTIONS = {
    ("matmul", "scales of channels", lambda: quantized(None)): {
        "the scales in bfloat16": with_scales(through(BF16)),
        "the next channel's scale": next_scale("b"),
    },
    ("matmul", "scales of blocks", lambda: quantized(128)): {
        "the first block's scale for all of K": with_scales(lambda scales: scales[:, [0] * 4]),
        "the last block's scale 10% off": with_scales(lambda scales: scales * [1, 1, 1, 1.1]),
    },
    ("matmul", "bfloat16", product): {
        "one product missing": as_if(a=zeroed((63, 511))),
        "truncated": truncated,
        "partial sums rounded": summed_in_16_bits,
    },
    ("matmul", "float32", lambda: product("float32")): {
        "multiplied in float16": as_if(compute_dtype="float16"),
    },
    ("matmul", "fp8", lambda: product("float8_e4m3")): {"a short K": as_if(b=zeroed(-1))},
    ("matmul", "int8", lambda: product("int8")): {"one off": changed(0, at=(5, 5), plus=1)},
    ("matmul", "saturated", lambda: product("int8", activation="tanh")): {
        "a sign lost": changed(0, at=(5, 5), times=-1),
    },
    ("matmul", "overflow", lambda: product("float16", bias=np.full(96, 1e5, "f4"))): {
        "zeros for infinities": changed(0, times=0),
    },
    ("matmul", "epilogue", lambda: product("float32", **EPILOGUE)): {
        "the other gelu": as_if(activation="gelu_tanh"),
        "the bias twice": as_if(bias=lambda bias: 2 * bias),
        "the bias in bfloat16": as_if(bias=through(BF16)),
    },
    ("matmul_chain", "bfloat16", lambda: CHAIN): {
        "a column of the middle missing": as_if(b1=zeroed(-1)),
        "another activation": as_if(activation="sigmoid"),
        "the last row times 1.05": changed(0, at=LAST_ROW, times=1.05),
    },
}
