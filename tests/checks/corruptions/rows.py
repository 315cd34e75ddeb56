"""Faults of the ops that work along a row: softmax, the loss, RMSNorm, RoPE and their like."""

import numpy as np

from tests.attention.helpers import BF16
from tests.checks.corruptions.common import (
    LAST_ROW,
    as_if,
    changed,
    exact,
    next_scale,
    normal,
    through,
    truncated,
    verified,
    zeroed,
)


def sum_misses_a_block(op, arguments, right):
    right[0][:, :4096] = exact(op, {name: x[:, :4096] for name, x in arguments.items()})[0]
    return right


def softmax_gradient():
    (out,) = exact("softmax", {"x": 3 * normal(2, 5000)})
    return {"out": out.astype(BF16), "d_out": normal(2, 5000, seed=1)}


def normed(dtype="bfloat16", **options):
    return {"x": normal(40, 300, dtype=dtype), "weight": normal(300, dtype=dtype)} | options


def rotated(name, dtype="bfloat16"):
    cos, sin = (normal(2, 9, 32, dtype=dtype, seed=seed) for seed in (1, 2))
    return {name: normal(2, 3, 9, 48), "cos": cos, "sin": sin}


def classified(**options):
    labels = np.where(np.arange(40) % 9 == 4, -100, np.arange(40) * 17)
    arguments = {"x": normal(40, 30), "weight": normal(700, 30) * BF16(0.25), "labels": labels}
    return arguments | {"bias": normal(700), "softcap": 9.0, "label_smoothing": 0.1} | options


def loss_gradient():
    _, lse = exact("linear_cross_entropy", classified(return_lse=True))
    return classified(lse=lse.astype("f4"), d_out=normal(40, dtype="float32"))


SLOPE = {"x": normal(500, dtype="float32"), "d_out": normal(500, dtype="float32", seed=1)}


CORRUPTIONS = {
    ("linear_cross_entropy", "8-bit", verified("linear_cross_entropy/fp8")): {
        "the next channel's scale": next_scale("weight"),
    },
    ("linear_cross_entropy_backward", "8-bit", verified("linear_cross_entropy_backward/fp8")): {
        "the next channel's scale in dx": next_scale("weight"),
    },
    ("linear_cross_entropy", "every option", lambda: classified(return_lse=True)): {
        "a class missing from the sum": changed(0, 1, at=0, plus=-1 / 700),
        "the label's neighbour": as_if(labels=lambda labels: labels + (labels == 17)),
        "an ignored token not quite zero": changed(0, at=4, plus=1e-20),
        "the softcap 1% off": as_if(softcap=9.09),
        "the smoothing 1% off": as_if(label_smoothing=0.101),
        "truncated": truncated,
    },
    ("linear_cross_entropy_backward", "every option", loss_gradient): {
        "one upstream gradient for all": as_if(0, d_out=lambda d_out: d_out[:1]),
        "a token missing from dweight": as_if(1, d_out=zeroed(-1)),
        "no smoothing in dbias": as_if(2, label_smoothing=0.0),
        "an ignored row not quite zeros": changed(0, at=4, plus=1e-20),
        "the last classes of dweight times 1.05": changed(1, at=np.s_[-20:], times=1.05),
        "no softcap": as_if(softcap=None),
    },
    ("softmax", "bfloat16", lambda: {"x": 4 * normal(5, 3000)}): {
        "truncated": truncated,
        "a sum 1% short": changed(0, at=LAST_ROW, times=1.01),
        "small ones flushed": as_if(x=lambda x: np.where(x < -12, -np.inf, x.astype("f4"))),
    },
    ("softmax", "float32", lambda: {"x": normal(2, 1000, dtype="float32")}): {
        "one term missing from the sum": changed(0, times=1.001),
        "x in float16": as_if(x=through(np.float16)),
    },
    ("softmax_backward", "bfloat16", softmax_gradient): {
        "a sum that misses a block": sum_misses_a_block,
        "truncated": truncated,
    },
    ("rms_norm", "bfloat16", lambda: normed(offset=1.0)): {
        "truncated": truncated,
        "no offset": as_if(offset=0.0),
        "1 + weight rounded": as_if(offset=0.0, weight=lambda weight: weight + BF16(1)),
        "a sum 1% short": changed(0, at=LAST_ROW, times=1.005),
    },
    ("rms_norm", "residual", lambda: normed(residual=normal(40, 300, dtype="float32"))): {
        "no residual in a row": as_if(residual=zeroed(-1)),
        "the residual rounded first": as_if(residual=through(BF16)),
    },
    ("rms_norm", "float32", lambda: normed("float32", eps=1e-4)): {
        "no eps": as_if(eps=0.0),
        "x in float16": as_if(x=through(np.float16)),
    },
    ("rms_norm_backward", "bfloat16", lambda: normed(d_out=normal(40, 300, seed=1))): {
        "truncated": truncated,
        "a row missing from dweight": as_if(1, d_out=zeroed(-1)),
        "an offset in dx": as_if(0, offset=0.01),
        "a column missing from the sums": as_if(0, x=zeroed(np.s_[:, -1])),
    },
    ("rope", "bfloat16", lambda: rotated("x")): {
        "the other pairs": as_if(interleaved=True),
        "the opposite angle": as_if(sin=np.negative),
        "the first sequence's angles": as_if(cos=lambda cos: cos[:1], sin=lambda sin: sin[:1]),
        "a copied column a last place off": changed(0, at=np.s_[..., -1], times=1 + 2**-7),
    },
    ("rope", "float32 tables", lambda: rotated("x", "float32")): {
        "truncated": truncated,
        "cos in bfloat16": as_if(cos=through(BF16)),
    },
    ("rope_backward", "bfloat16", lambda: rotated("d_out")): {
        "the forward angle": as_if(sin=np.negative),
        "the partner's sin": as_if(sin=lambda sin: np.roll(sin, 16, -1)),
    },
    ("swap_heads", "float32", lambda: {"x": normal(2, 3, 3, 8, dtype="float32")}): {
        "nothing swapped": as_if(x=lambda x: x.swapaxes(1, 2)),
        "through bfloat16": as_if(x=through(BF16)),
    },
    ("activation_backward", "gelu", lambda: SLOPE | {"activation": "gelu"}): {
        "the other gelu": as_if(activation="gelu_tanh"),
        "x in bfloat16": as_if(x=through(BF16)),
    },
    ("activation_backward", "relu", lambda: SLOPE | {"activation": "relu"}): {
        "a leak": changed(0, at=SLOPE["x"] < 0, plus=1e-7),
    },
}
