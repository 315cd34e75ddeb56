"""Arguments that reach each path of the gated MLP's kernels, for `verify` and `compile`."""

from typing import Any

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.ops.matmul.quantize import quantize

_GPT_OSS = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0}


def _forward(
    tokens: int, hidden: int, inner: int, dtype: str, *terms: str, **options: Any
) -> dict[str, Any]:
    shapes = {"x": (tokens, hidden), "w_gate": (inner, hidden), "w_up": (inner, hidden)}
    shapes["w_down"] = (hidden, inner)
    optional = {"norm_weight": (hidden,), "residual": (tokens, hidden), "down_bias": (hidden,)}
    optional |= {"gate_bias": (inner,), "up_bias": (inner,)}
    arrays = {name: Spec(shape, dtype) for name, shape in shapes.items()}
    return arrays | {name: Spec(optional[name], dtype) for name in terms} | options


def _backward(
    tokens: int, hidden: int, inner: int, dtype: str, *biases: str, **options: Any
) -> dict[str, Any]:
    saved = dict.fromkeys(("gate", "up"), Spec((inner, tokens), dtype))
    forward = _forward(tokens, hidden, inner, dtype, *biases, **options)
    return forward | saved | {"d_out": forward["x"]}


def elementwise(*operands: str) -> dict[str, Case]:
    arrays = dict.fromkeys(operands, Spec((130, 70), "bfloat16"))
    return {"silu": Case(arrays, quick=True), "clamped": Case(arrays | _GPT_OSS)}


def _in_8_bits(arguments: dict[str, Any]) -> dict[str, Any]:
    formats = {"w_gate": ("fp8", None), "w_up": ("fp8", 128), "w_down": ("int8", 128)}
    return arguments | {n: quantize(arguments[n], t, block=b) for n, (t, b) in formats.items()}


FORWARD = {
    "8-bit": Case(_in_8_bits(_forward(8, 300, 700, "bfloat16", "norm_weight"))),
    "8-bit-narrow": Case(_in_8_bits(_forward(8, 260, 24, "bfloat16"))),  # Its bound is tight.
    "decode": Case(_forward(3, 300, 400, "bfloat16", "norm_weight", "residual"), quick=True),
    "prefill": Case(_forward(1100, 520, 300, "bfloat16", "norm_weight", norm_offset=1.0)),
    "clamped": Case(_forward(140, 70, 260, "float32", "gate_bias", "up_bias", **_GPT_OSS)),
    "saved": Case(_forward(140, 70, 100, "bfloat16", "down_bias", save=True, activation="gelu")),
    "sums-swapped": Case(_forward(250, 520, 9000, "bfloat16", "residual")),
    "middle-in-hbm": Case(_forward(600, 130, 20_000, "float32", "residual")),
}
BACKWARD = {
    "8-bit": Case(_in_8_bits(_backward(140, 200, 300, "bfloat16"))),
    "8-bit-narrow": Case(_in_8_bits(_backward(140, 24, 130, "bfloat16"))),
    "silu": Case(_backward(140, 200, 300, "bfloat16", "gate_bias"), quick=True),
    "clamped": Case(_backward(1100, 70, 130, "float32", w_down_grad=False, **_GPT_OSS)),
}
