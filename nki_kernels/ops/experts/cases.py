"""Arguments that reach each path of the experts' kernels, for `verify` and `compile`."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.ops.matmul.quantize import quantize

Sizes = tuple[int, int]
"""Hidden and inner."""
_COUNT, _SMALL, _IN_TRACKS = 5, (200, 136), (1160, 648)


def _layer(
    tokens: int, top_k: int, dtype: str = "bfloat16", sizes: Sizes = _SMALL
) -> dict[str, Any]:
    """Expert 1 has every token, 3 has none, and some choices are skipped."""
    ids = np.array([0, 2, -1, 4, 2, _COUNT], np.int32)[np.arange(tokens * top_k) % 6]
    ids = ids.reshape(tokens, top_k)
    ids[:, -1], (hidden, inner) = 1, sizes
    return {
        "x": Spec((tokens, hidden), dtype),
        "w_gate_up": Spec((_COUNT, 2 * inner, hidden), dtype),
        "w_down": Spec((_COUNT, hidden, inner), dtype),
        "expert_ids": ids,
        "expert_weights": Spec(ids.shape, "float32"),
    }


def _gpt_oss(
    tokens: int, top_k: int, dtype: str = "bfloat16", sizes: Sizes = _SMALL
) -> dict[str, Any]:
    hidden, inner = sizes
    return _layer(tokens, top_k, dtype, sizes) | {
        "w_gate_up": Spec((_COUNT, hidden, 2 * inner), dtype),
        "w_down": Spec((_COUNT, inner, hidden), dtype),
        "gate_up_bias": Spec((_COUNT, 2 * inner), dtype),
        "down_bias": Spec((_COUNT, hidden), dtype),
        **{"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "transposed": True, "interleaved": True},
    }


def _in_8_bits(layer: dict[str, Any]) -> dict[str, Any]:
    w_gate_up, w_down = quantize(layer["w_gate_up"], "fp8"), quantize(layer["w_down"], "int8")
    return layer | {"w_gate_up": w_gate_up, "w_down": w_down}


def _upstream(layer: dict[str, Any]) -> dict[str, Any]:
    saved = Spec((*layer["expert_ids"].shape, _SMALL[1]), layer["x"].dtype)
    return layer | {"gate": saved, "up": saved, "d_out": layer["x"]}


FORWARD = {
    "one-token": Case(_layer(1, 4) | {"residual": Spec((1, _SMALL[0]), "bfloat16")}, quick=True),
    "few-tokens": Case(_gpt_oss(20, 3)),
    "sorted": Case(_layer(130, 3) | {"residual": Spec((130, _SMALL[0]), "bfloat16")}, quick=True),
    "tracks": Case(_gpt_oss(300, 4, sizes=_IN_TRACKS)),
    "8-bit": Case(_in_8_bits(_layer(20, 3))),
    "saved": Case(_gpt_oss(300, 3, "float32") | {"save": True, "held_ids": np.arange(1, 6)}),
}
BACKWARD = {
    "silu": Case(_upstream(_layer(40, 3)), quick=True),
    "gpt-oss": Case(_upstream(_gpt_oss(300, 3))),
    "8-bit": Case(_upstream(_in_8_bits(_layer(20, 3)))),
}
