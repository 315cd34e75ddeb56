"""Arguments for `qkv_projection`."""

from tests.checks.cases import Random

EVERY_TERM = ("norm_weight", "q_bias", "k_bias", "v_bias", "q_norm_weight", "k_norm_weight")


def qkv_arguments(shape, heads, kv_heads, dim, *terms, rotary=0, dtype="bfloat16"):
    """For an x of this shape, with the named terms, and with tables if there is a `rotary` dim."""
    batch, tokens, hidden = shape
    rows = {"q": heads * dim, "k": kv_heads * dim, "v": kv_heads * dim}
    lengths = {f"{name}_bias": count for name, count in rows.items()} | {"norm_weight": hidden}
    arrays = {"x": Random(shape, dtype)}
    arrays |= {f"w{name}": Random((n, hidden), dtype, size=0.1) for name, n in rows.items()}
    arrays |= {name: Random((lengths.get(name, dim),), dtype) for name in terms}
    if rotary:
        arrays |= dict.fromkeys(("cos", "sin"), Random((batch, tokens, rotary), dtype))
    return {name: x.make(tuple(name.encode())) for name, x in arrays.items()} | {"head_dim": dim}
