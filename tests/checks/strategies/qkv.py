"""Calls of the QKV projection."""

from hypothesis import strategies as st

from tests.checks.strategies.caches import written_cache
from tests.checks.strategies.common import (
    arrays,
    floats,
    maybe_quantized,
    meshes,
    on_any_machine,
    one,
    sizes,
    some,
)


@st.composite
def projections(draw, effort=1):
    batch, tokens, hidden, kv_heads, group, dim = sizes(
        draw, 30 * effort, batch=(150, 2), tokens=(1300, 16), hidden=(4700, 128), kv_heads=(5, 1),
        group=(5, 1), dim=(700, 64),
    )  # fmt: skip
    kv_heads, group, dim = max(kv_heads, 1), max(group, 1), max(dim, 2)
    x = draw(arrays((batch, tokens, hidden), magnitudes=(1, 4, 0.01)))
    arguments = {"x": x, "head_dim": dim}
    for name, heads in zip("qkv", (kv_heads * group, kv_heads, kv_heads), strict=True):
        weight = draw(arrays((heads * dim, hidden), x.dtype, magnitudes=(0.02, 0.1)))
        arguments[f"w{name}"] = maybe_quantized(draw, weight)
        arguments |= some(draw, **{f"{name}_bias": arrays((heads * dim,))})
    if draw(st.booleans()):
        arguments["norm_weight"] = draw(arrays((hidden,)))
    if draw(st.booleans()):
        rotary = 2 * draw(st.just(dim // 2) | st.integers(1, dim // 2))
        shape = (*draw(one((batch,), (1,), ())), tokens, rotary)
        tables = arrays(shape, draw(floats), magnitudes=(1, 0.3))
        arguments |= {"cos": draw(tables), "sin": draw(tables)}
    options = some(
        draw,
        q_norm_weight=arrays((dim,)),
        k_norm_weight=arrays((dim,)),
        eps=one(1e-5, 0.5),
        norm_offset=one(1, -0.3),
        interleaved=st.just(True),
        out_layout=st.just("NHD"),
        save=st.just(True),
        mesh=meshes("batch", "m", "heads"),
    )
    if dim <= 576 and draw(st.booleans()):
        options |= written_cache(draw, x.dtype, batch, kv_heads, tokens, dim, dim)
    return on_any_machine(draw, "qkv_projection", arguments | options)
