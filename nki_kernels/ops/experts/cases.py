"""Arguments that reach each path of the experts' kernels, for `verify` and `compile`."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.ops.matmul.quantize import quantize

_COUNT, _HIDDEN, _INNER = 5, 200, 136


def _layer(tokens: int, top_k: int, dtype: str = "bfloat16") -> dict[str, Any]:
    """Expert 1 has every token, 3 has none, and some choices are skipped."""
    ids = np.array([0, 2, -1, 4, 2, _COUNT], np.int32)[np.arange(tokens * top_k) % 6]
    ids = ids.reshape(tokens, top_k)
    ids[:, -1] = 1
    return {
        "x": Spec((tokens, _HIDDEN), dtype),
        "w_gate_up": Spec((_COUNT, 2 * _INNER, _HIDDEN), dtype),
        "w_down": Spec((_COUNT, _HIDDEN, _INNER), dtype),
        "expert_ids": ids,
        "expert_weights": Spec(ids.shape, "float32"),
    }


def _gpt_oss(tokens: int, top_k: int, dtype: str = "bfloat16") -> dict[str, Any]:
    return _layer(tokens, top_k, dtype) | {
        "w_gate_up": Spec((_COUNT, _HIDDEN, 2 * _INNER), dtype),
        "w_down": Spec((_COUNT, _INNER, _HIDDEN), dtype),
        "gate_up_bias": Spec((_COUNT, 2 * _INNER), dtype),
        "down_bias": Spec((_COUNT, _HIDDEN), dtype),
        **{"limit": 7.0, "alpha": 1.702, "up_offset": 1.0, "transposed": True, "interleaved": True},
    }


def _in_8_bits(layer: dict[str, Any]) -> dict[str, Any]:
    w_gate_up, w_down = quantize(layer["w_gate_up"], "fp8"), quantize(layer["w_down"], "int8")
    return layer | {"w_gate_up": w_gate_up, "w_down": w_down}


def _upstream(layer: dict[str, Any]) -> dict[str, Any]:
    saved = Spec((*layer["expert_ids"].shape, _INNER), layer["x"].dtype)
    return layer | {"gate": saved, "up": saved, "d_out": layer["x"]}


FORWARD = {
    "one-token": Case(_layer(1, 4) | {"residual": Spec((1, _HIDDEN), "bfloat16")}, quick=True),
    "few-tokens": Case(_gpt_oss(20, 3)),
    "sorted": Case(_layer(130, 3) | {"residual": Spec((130, _HIDDEN), "bfloat16")}, quick=True),
    "8-bit": Case(_in_8_bits(_layer(20, 3))),
    "saved": Case(_gpt_oss(300, 3, "float32") | {"save": True, "held_ids": np.arange(1, 6)}),
}
BACKWARD = {
    "silu": Case(_upstream(_layer(40, 3)), quick=True),
    "gpt-oss": Case(_upstream(_gpt_oss(300, 3))),
}
