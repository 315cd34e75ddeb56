"""The grouped products that `verify` runs and `compile` builds: each path of the kernels."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.ops.matmul.quantize import quantize
from nki_kernels.sharding.mesh import Mesh

_FEW = np.array([130, 0, 7, 290], np.int32)
_MANY = np.arange(24, dtype=np.int32) % 5 * 20
_SPARE_ROWS = 9


def _product(
    sizes: np.ndarray, k: int, n: int, dtype: str = "bfloat16", quick: bool = False, **options: Any
) -> Case:
    a = Spec((int(sizes.sum()) + _SPARE_ROWS, k), dtype)
    b: Any = Spec((len(sizes), *((n, k) if options.get("transpose_b") else (k, n))), dtype)
    if codes := options.pop("codes", None):
        b = quantize(b, codes)
    return Case({"a": a, "b": b, "group_sizes": sizes} | options, quick)


def _outer(sizes: np.ndarray, k: int, n: int, dtype: str = "bfloat16", quick: bool = False) -> Case:
    left, right = (Spec((int(sizes.sum()) + _SPARE_ROWS, width), dtype) for width in (k, n))
    return Case({"left": left, "right": right, "group_sizes": sizes}, quick)


_EPILOGUE: dict[str, Any] = {"scale": 0.1, "bias": Spec((4, 200), "float32"), "activation": "silu"}

PRODUCT = {
    "ragged": _product(_FEW, 150, 70, quick=True),
    "epilogue": _product(_FEW, 1100, 200, transpose_b=True, **_EPILOGUE),
    "many-groups": _product(_MANY, 128, 256, "float32"),
    "fp8": _product(_FEW, 300, 200, transpose_b=True, codes="fp8"),
    "mesh": _product(_FEW, 256, 200, mesh=Mesh(experts=2), **_EPILOGUE),
}
OUTER = {
    "ragged": _outer(_FEW, 150, 70, quick=True),
    "many-groups": _outer(_MANY, 128, 600, "float32"),
}
