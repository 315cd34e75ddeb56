"""Calls of the gated MLP and of its activation."""

import math

from hypothesis import strategies as st

from tests.checks.strategies.common import (
    activations,
    arrays,
    floats,
    maybe_quantized,
    meshes,
    on_any_machine,
    one,
    row_shapes,
    seldom,
    sizes,
    some,
)

GATING = {
    "activation": activations,
    "limit": one(0.5, 7.0),
    "alpha": one(1.702, 0.25),
    "up_offset": one(1, -0.3),
}


def mlp_arguments(draw, effort):
    """What the forward and the backward pass both take."""
    batch = draw(one((), (), (), (2,), (3, 1)))
    limits = {"m": (1200, 32), "k": (1100, 128), "inner": (1100, 128), "n": (1100, 128)}
    m, k, inner, n = sizes(draw, 20 * effort / math.prod(batch), **limits)
    x = draw(arrays(one(*[(*batch, m, k)] * 8, (k,)), magnitudes=(1, 0.05)))
    shapes = {"w_gate": (inner, k), "w_up": (inner, k), "w_down": (draw(one(n, k)), inner)}
    # Larger values would overflow a float16 middle.
    weights = {n: draw(arrays(s, x.dtype, magnitudes=(0.05, 0.01))) for n, s in shapes.items()}
    if draw(st.booleans()):
        weights = {name: maybe_quantized(draw, weight) for name, weight in weights.items()}
    biases = dict.fromkeys(("gate_bias", "up_bias"), arrays((inner,)))
    return {"x": x} | weights | some(draw, **biases, **GATING, mesh=meshes("batch", "m", "inner"))


@st.composite
def mlps(draw, effort=1):
    arguments = mlp_arguments(draw, effort)
    (*tokens, k), (n, _) = arguments["x"].shape, arguments["w_down"].shape
    options = some(
        draw,
        norm_weight=arrays((k,), magnitudes=(1, 0.1)),
        eps=one(1e-5, 0.5, 0),
        norm_offset=one(1, -0.3),
        residual=arrays((*tokens, n)),
        down_bias=arrays((n,)),
        out_dtype=floats,
        save=st.just(True),
    )
    return on_any_machine(draw, "gated_mlp", arguments | options)


@st.composite
def mlp_gradients(draw, effort=1):
    arguments = mlp_arguments(draw, effort / 2)
    x, (n, inner) = arguments["x"], arguments["w_down"].shape
    saved = {name: draw(arrays((inner, *x.shape[:-1]), x.dtype)) for name in ("gate", "up")}
    saved["d_out"] = draw(arrays((*x.shape[:-1], n), x.dtype, magnitudes=(0.1, 0.01)))
    flags = {f"{name}_grad": not draw(seldom) for name in ("w_gate", "w_up", "w_down")}
    flags["x_grad"] = "up_bias" not in arguments or draw(st.booleans())  # Something is wanted.
    return on_any_machine(draw, "gated_mlp_backward", arguments | saved | flags)


@st.composite
def gatings(draw, effort=1, op="gated_activation"):
    names = ("gate", "up") if op == "gated_activation" else ("gate", "up", "d_out")
    operands = arrays(row_shapes(draw, effort / 8), draw(floats), magnitudes=(1, 4, 0.01))
    return on_any_machine(draw, op, {name: draw(operands) for name in names} | some(draw, **GATING))
