"""Faults of the gated MLP and of its activation."""

import numpy as np

from tests.attention.helpers import BF16
from tests.checks.corruptions.common import (
    LAST_ROW,
    as_if,
    changed,
    normal,
    through,
    truncated,
    verified,
    with_scales,
    zeroed,
)


def first_scale(name):
    """The first block's scale serves all the blocks of its rows."""
    return with_scales(lambda scales: scales[..., :1] + 0 * scales, name)


def mlp(dtype="bfloat16", **terms):
    shapes = {"x": (9, 32), "w_gate": (40, 32), "w_up": (40, 32), "w_down": (32, 40)} | terms
    made = {n: normal(*shape, dtype=dtype, seed=i) for i, (n, shape) in enumerate(shapes.items())}
    return {name: x / x.dtype.type(4) if "w_" in name else x for name, x in made.items()}


def wide_mlp():
    shapes = {"w_gate": (1024, 512), "w_up": (1024, 512), "w_down": (512, 1024)}
    arguments = mlp(x=(9, 512), norm_weight=(512,), **shapes)
    return arguments | {name: arguments[name] / BF16(8) for name in shapes}


def mlp_gradient():
    return mlp(gate=(40, 9), up=(40, 9), d_out=(9, 32), up_bias=(40,)) | {"limit": 1.0}


def gating(*names):
    return {name: normal(500, seed=seed) for seed, name in enumerate(names)} | {"limit": 1.0}


CORRUPTIONS = {
    ("gated_mlp", "bfloat16", lambda: mlp(norm_weight=(32,), residual=(9, 32), down_bias=(32,))): {
        "a column of the middle missing": as_if(w_up=zeroed(-1)),
        "the residual twice": as_if(residual=lambda residual: residual + residual),
        "no bias": as_if(down_bias=None),
        "an offset in the norm": as_if(norm_offset=0.1),
        "another activation": as_if(activation="gelu"),
    },
    ("gated_mlp", "a wide layer", wide_mlp): {
        "a token times 1.03": changed(0, at=LAST_ROW, times=1.03),
        "a column of the middle missing": as_if(w_up=zeroed(-1)),
        "a column of x missing from the gate": as_if(w_gate=zeroed(np.s_[:, -1])),
        "an offset in the norm": as_if(norm_offset=0.02),
    },
    ("gated_mlp", "8-bit", verified("gated_mlp/8-bit-narrow")): {
        "the first block's scale for all of K": first_scale("w_up"),
        "all times 1.1": changed(0, times=1.1),
    },
    ("gated_mlp_backward", "8-bit", verified("gated_mlp_backward/8-bit-narrow")): {
        "the first block's scale for all of the middle": first_scale("w_down"),
        "dx times 1.1": changed(0, times=1.1),
    },
    ("gated_mlp", "float32", lambda: mlp("float32") | {"activation": "gelu", "save": True}): {
        "x in float16": as_if(0, x=through(np.float16)),
        "a limit": as_if(limit=4.0),
        "the saved up 0.1% off": changed(2, times=1.001),
    },
    ("gated_mlp_backward", "bfloat16", mlp_gradient): {
        "the path through up missing from dx": as_if(0, w_up=zeroed(...)),
        "a token missing from dw_gate": as_if(1, x=zeroed(-1)),
        "no limit in dw_up": as_if(2, limit=None),
        "dw_down times 1.03": changed(3, times=1.03),
        "a token missing from the bias": as_if(4, d_out=zeroed(-1)),
    },
    ("gated_activation", "bfloat16", lambda: gating("gate", "up")): {
        "truncated": truncated,
        "no limit": as_if(limit=None),
        "alpha 2% off": as_if(alpha=1.02),
    },
    ("gated_activation_backward", "bfloat16", lambda: gating("gate", "up", "d_out")): {
        "truncated": truncated,
        "no limit in dgate": as_if(0, limit=None),
        "no limit in dup": as_if(1, limit=None),
    },
}
