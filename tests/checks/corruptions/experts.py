"""Faults of the grouped products, the router and the mixture of experts."""

import numpy as np

from tests.attention.helpers import BF16
from tests.checks.corruptions.common import (
    LAST_ROW,
    as_if,
    changed,
    next_scale,
    normal,
    through,
    truncated,
    verified,
    zeroed,
)


def routed(**options):
    return {"logits": 2 * normal(40, 16, dtype="float32")} | options


def mixture(*upstream):
    shapes = {"x": (30, 40), "w_gate_up": (4, 48, 40), "w_down": (4, 40, 24), "down_bias": (4, 40)}
    shapes |= {"expert_weights": (30, 2)} | dict(
        zip(("gate", "up", "d_out"), upstream, strict=False)
    )
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return arrays | {"expert_ids": np.arange(60).reshape(30, 2) % 5, "limit": 2.0}


def grouped(**arguments):
    return {"group_sizes": [30, 0, 25]} | {name: normal(*x) for name, x in arguments.items()}


CORRUPTIONS = {
    ("moe", "8-bit", verified("moe/8-bit")): {"the next channel's scale": next_scale("w_down")},
    ("moe_backward", "8-bit", verified("moe_backward/8-bit")): {
        "the next channel's scale": next_scale("w_down"),
    },
    ("grouped_matmul", "8-bit", verified("grouped_matmul/fp8")): {
        "the next channel's scale": next_scale("b"),
    },
    ("grouped_matmul", "bias", lambda: grouped(a=(60, 200), b=(3, 200, 20), bias=(3, 20))): {
        "a row in the wrong group": as_if(group_sizes=[29, 0, 26]),
        "the idle group's bias": as_if(bias=lambda bias: bias[[0, 1, 1]]),
        "a spare row not quite zeros": changed(0, at=LAST_ROW, plus=1e-20),
        "truncated": truncated,
    },
    ("route", "softmax", lambda: routed(top_k=3)): {
        "not normalized": as_if(normalize=False),
        "logits in bfloat16": as_if(0, logits=through(BF16)),
        "another expert": changed(1, at=(39, 2), plus=1),
    },
    (
        "route",
        "groups",
        lambda: routed(top_k=3, scoring="sigmoid", bias=normal(16), groups=4, top_groups=2),
    ): {
        "no bias": as_if(bias=None),
        "every group": as_if(top_groups=4),
    },
    (
        "route_backward",
        "softmax",
        lambda: routed(ids=np.tile([3, 5], (40, 1)), d_weights=normal(40, 2)),
    ): {
        "over all experts": as_if(normalize=False),
        "the scale 0.1% off": as_if(scale=1.001),
    },
    ("moe", "bfloat16", mixture): {
        "a pair dropped": as_if(expert_weights=zeroed((28, 1))),
        "a skipped id clamped": as_if(expert_ids=lambda ids: ids.clip(0, 3)),
        "an inner column missing": as_if(w_down=zeroed(np.s_[2, :, -1])),
        "no limit": as_if(limit=None),
    },
    ("moe_backward", "bfloat16", lambda: mixture((30, 2, 24), (30, 2, 24), (30, 40))): {
        "a pair missing from dx": as_if(0, expert_weights=zeroed((28, 1))),
        "a token missing from dw_gate_up": as_if(1, x=zeroed(28)),
        "a token missing from dw_down": as_if(2, d_out=zeroed(28)),
        "the bias left out of dexpert_weights": as_if(3, down_bias=zeroed(...)),
        "ddown_bias times 1.05": changed(4, times=1.05),
    },
    ("grouped_outer", "bfloat16", lambda: grouped(left=(60, 30), right=(60, 20))): {
        "a spare row counted": as_if(group_sizes=[30, 0, 26]),
        "the idle group not quite zeros": changed(0, at=1, plus=1e-20),
        "truncated": truncated,
    },
}
