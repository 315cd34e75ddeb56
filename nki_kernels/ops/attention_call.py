"""From the arguments of `attention` or `attention_backward` to a checked call."""

from typing import Any

from nki_kernels.arrays import Array
from nki_kernels.ops import attention_options as check
from nki_kernels.ops import checks
from nki_kernels.plan.attention_call import AttentionCall


def check_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    softcap: Any = None,
    bias: Any = None,
    mask: Any = None,
    segment_ids: Any = None,
    sinks: Any = None,
    transpose_v: Any = False,
) -> AttentionCall:
    """Check the arguments that `attention` and `attention_backward` share."""
    transpose_v = checks.flag("transpose_v", transpose_v)
    q, k, v = _check_operands(q, k, v, transpose_v)
    batch, heads, queries, dim = q.shape
    keys = k.shape[2]
    scale = check.check_scale(scale, dim)
    q_ids, k_ids = check.check_segments(segment_ids, batch, queries, keys)
    return AttentionCall(
        q=q,
        k=k,
        v=v,
        scale=scale,
        band=check.check_band(causal, window, queries, keys),
        softcap=check.check_softcap(softcap, scale),
        bias=check.check_bias(bias, (batch, heads, queries, keys)),
        mask=check.check_mask(mask, (batch, heads, queries, keys)),
        q_ids=q_ids,
        k_ids=k_ids,
        sinks=check.check_sinks(sinks, heads),
        transpose_v=transpose_v,
    )


def _check_operands(q: Any, k: Any, v: Any, transpose_v: bool) -> tuple[Array, Array, Array]:
    q, k, v = checks.array("q", q), checks.array("k", k), checks.array("v", v)
    checks.same_dtype(q=q, k=k, v=v)
    for name, array in (("q", q), ("k", k), ("v", v)):
        checks.rank(name, array, "batch", "heads", "length", "dim")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise ValueError(
            f"k has shape {k.shape} and q {q.shape}: give them the same batch and head dim"
        )
    v_keys, v_dim = (v.shape[3], v.shape[2]) if transpose_v else v.shape[2:]
    if (*v.shape[:2], v_keys) != tuple(k.shape[:3]):
        layout = "dim, length" if transpose_v else "length, dim"
        raise ValueError(
            f"v has shape {v.shape} and k {k.shape}: give them the same batch, heads and length. "
            f"With transpose_v={transpose_v}, v is (batch, heads, {layout})"
        )
    check.check_heads(q.shape[1], k.shape[1])
    check.check_dim("q", q.shape[3])
    check.check_dim("v", v_dim)
    return q, k, v
