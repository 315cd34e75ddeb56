"""Calls of the fused cross entropy."""

import math

from hypothesis import strategies as st

from tests.checks.strategies.common import (
    VALUES,
    arrays,
    maybe_quantized,
    meshes,
    on_any_machine,
    one,
    sizes,
    some,
)


@st.composite
def losses(draw, effort=1, op="linear_cross_entropy"):
    batch = draw(one((), (), (2,), (3, 1)))
    limits = {"tokens": (700, 32), "hidden": (1100, 128), "classes": (5000, 256)}
    tokens, hidden, classes = sizes(draw, 8 * effort / math.prod(batch), **limits)
    x, classes = draw(arrays((*batch, tokens, hidden), magnitudes=(1, 0.05))), max(classes, 1)
    arguments = {
        "x": x,
        "weight": maybe_quantized(draw, draw(arrays((classes, hidden), x.dtype))),
        "labels": draw(arrays(x.shape[:-1], ("int32", "int64"), ("normal",))),
    }
    options = some(
        draw,
        bias=arrays((classes,), patterns=(*VALUES, "padded")),
        ignore_index=one(-1, 0, 2**31 - 1),
        softcap=one(0.5, 30.0),
        label_smoothing=one(0.1, 1),
        divisor=one(7, -0.3),
        mesh=meshes("batch", "m", "n"),
    )
    if op == "linear_cross_entropy":
        return on_any_machine(
            draw, op, arguments | options | {"return_lse": draw(one(True, False))}
        )
    upstream = st.just(0.5) | arrays(x.shape[:-1], magnitudes=(1, 0.01))
    flags = dict.fromkeys(("weight_grad", "bias_grad"), st.booleans())
    options |= {"d_out": draw(upstream)} | some(draw, d_lse=upstream, **flags)
    if "bias" in options and options.get("bias_grad", True):
        options["x_grad"] = draw(st.booleans())
    return on_any_machine(draw, op, arguments | options)
