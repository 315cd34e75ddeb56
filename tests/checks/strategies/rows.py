"""Calls of the ops that work along a row: softmax, RMSNorm, RoPE and their like."""

from hypothesis import strategies as st

from nki_kernels.core.axes import in_layout
from tests.checks.strategies.common import (
    FLOATS,
    SCORES,
    activations,
    arrays,
    floats,
    meshes,
    on_any_machine,
    one,
    row_shapes,
    sizes,
    some,
)


@st.composite
def softmaxes(draw, effort=1):
    x = draw(arrays(row_shapes(draw, effort), patterns=SCORES, magnitudes=(1, 4, 0.01, 100)))
    return on_any_machine(draw, "softmax", {"x": x} | some(draw, mesh=meshes("batch", "m")))


@st.composite
def softmax_gradients(draw, effort=1):
    shape, dtype = row_shapes(draw, effort), draw(floats)
    arguments = {
        "out": draw(arrays(shape, dtype, ("positive", "constant", "uneven"), (0.001, 0.05))),
        "d_out": draw(arrays(shape, dtype)),
    }
    options = some(draw, mesh=meshes("batch", "m"))
    return on_any_machine(draw, "softmax_backward", arguments | options)


@st.composite
def norms(draw, effort=1, op="rms_norm"):
    x = draw(arrays(row_shapes(draw, effort / 4), magnitudes=(1, 4, 0.001, 100)))
    arguments = {"x": x, "weight": draw(arrays(x.shape[-1:]))}
    if op == "rms_norm_backward":
        arguments["d_out"] = draw(arrays(x.shape, x.dtype, magnitudes=(1, 0.01)))
    arguments |= some(draw, **{"residual" if op == "rms_norm" else "d_residual": arrays(x.shape)})
    options = some(draw, eps=one(1e-5, 0.5, 0), offset=one(1, -0.3), mesh=meshes("batch", "m"))
    return on_any_machine(draw, op, arguments | options)


@st.composite
def rotations(draw, effort=1, op="rope"):
    batch, heads, tokens, dim = sizes(
        draw, 200 * effort, batch=(300, 2), heads=(40, 2), tokens=(4200, 4), dim=(2048, 64)
    )
    dim = max(dim, 2)
    rotary = 2 * draw(st.just(dim // 2) | st.integers(1, dim // 2))
    layouts = some(draw, layout=one("NHD", "HND"), out_layout=one("NHD", "HND"))
    own = layouts.get("layout" if op == "rope" else "out_layout", layouts.get("layout"))
    x = draw(arrays(in_layout((batch, heads, tokens, dim), own)))
    shape = (*draw(one((batch,), (batch,), (1,), ())), tokens, rotary)
    tables = arrays(shape, draw(one(x.dtype, *FLOATS)), magnitudes=(1, 0.3))
    arguments = {"x" if op == "rope" else "d_out": x, "cos": draw(tables), "sin": draw(tables)}
    options = some(draw, interleaved=st.just(True), mesh=meshes("batch", "heads", "m"))
    return on_any_machine(draw, op, arguments | layouts | options)


@st.composite
def swaps(draw, effort=1):
    shape = sizes(draw, 200 * effort, batch=(5, 2), heads=(300, 4), tokens=(700, 4), dim=(2100, 64))
    options = some(draw, mesh=meshes("batch", "heads", "m"))
    return on_any_machine(draw, "swap_heads", {"x": draw(arrays(tuple(shape)))} | options)


@st.composite
def slopes(draw, effort=1):
    shape = row_shapes(draw, effort / 8)
    arguments = {
        "x": draw(arrays(shape, magnitudes=(1, 4, 0.01, 100))),
        "d_out": draw(arrays(shape)),
        "activation": draw(activations),
    }
    return on_any_machine(draw, "activation_backward", arguments | some(draw, out_dtype=floats))
