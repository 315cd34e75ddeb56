"""The losses that `verify` runs and `compile` builds: each path of the kernels."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.ops.matmul.quantize import quantize
from nki_kernels.sharding.mesh import Mesh


def _loss(
    tokens: int, hidden: int, classes: int, dtype: str = "bfloat16", **options: Any
) -> dict[str, Any]:
    labels = np.arange(tokens, dtype=np.int32) * 977 % classes
    labels[3::7] = -100
    x, weight = Spec((tokens, hidden), dtype), Spec((classes, hidden), dtype)
    return {"x": x, "weight": weight, "labels": labels} | options


def _upstream(arguments: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(("lse", "d_out"), Spec(arguments["labels"].shape, "float32"))


_OPTIONS: dict[str, Any] = {
    "bias": Spec((700,), "float32"),
    "softcap": 30.0,
    "label_smoothing": 0.1,
    "divisor": 9,
}
_PROBLEMS = {
    "ragged": _loss(130, 70, 600),
    "every-option": _loss(130, 200, 700, "float32", **_OPTIONS),
    "fp8": _loss(40, 256, 700, weight=quantize(Spec((700, 256), "bfloat16"), "fp8")),
    "mesh": _loss(130, 70, 700, mesh=Mesh(n=2), **_OPTIONS),
    "in-chunks": _loss(2048, 64, 5000),
}
FORWARD = {name: Case(x, quick=name == "ragged") for name, x in _PROBLEMS.items()}
BACKWARD = {name: Case(x | _upstream(x), quick=name == "ragged") for name, x in _PROBLEMS.items()}
