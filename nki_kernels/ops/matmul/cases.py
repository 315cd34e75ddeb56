"""The matmuls that `verify` runs and `compile` builds: each path of the kernels."""

from typing import Any

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.ops.matmul.quantize import quantize
from nki_kernels.sharding.mesh import Mesh


def _matmul(
    m: int, k: int, n: int, dtype: str = "bfloat16", quick: bool = False, **options: Any
) -> Case:
    a = Spec((k, m) if options.get("transpose_a") else (m, k), dtype)
    b = Spec((n, k) if options.get("transpose_b") else (k, n), dtype)
    return Case({"a": a, "b": b} | options, quick)


def _quantized(
    m: int,
    k: int,
    n: int,
    dtype: str,
    block: int | None = None,
    quick: bool = False,
    **options: Any,
) -> Case:
    arguments = _matmul(m, k, n, **{"transpose_b": True, **options}).arguments
    return Case(arguments | {"b": quantize(arguments["b"], dtype, block=block)}, quick)


def _chain(m: int, k: int, h: int, n: int, quick: bool = False, **options: Any) -> Case:
    shapes = {"a": (m, k), "b0": (k, h), "b1": (h, n)}
    return Case({name: Spec(shape, "bfloat16") for name, shape in shapes.items()} | options, quick)


def _floats(*shape: int) -> Spec:
    return Spec(shape, "float32")


_EPILOGUE: dict[str, Any] = {"scale": 0.06, "bias": _floats(600), "activation": "gelu"}
_DEEP = {"block_k": 1024, "block_n": 512}

MATMUL = {
    "ragged": _matmul(130, 257, 515, quick=True),
    "epilogue": _matmul(
        200, 256, 600, quick=True, residual=_floats(200, 600), transpose_b=True, **_EPILOGUE
    ),
    "split-k": _matmul(64, 2000, 96, "float16", quick=True, transpose_a=True, split_k=3),
    "float32": _matmul(129, 200, 130, "float32", quick=True),
    "fp8": _matmul(256, 512, 512, "float8_e4m3", quick=True, transpose_a=True),
    "int8": _matmul(100, 1500, 100, "int8", quick=True),
    "mesh-k": _matmul(64, 512, 600, quick=True, mesh=Mesh(k=2), **_EPILOGUE),
    "both-transposed": _matmul(300, 300, 300, transpose_a=True, transpose_b=True),
    "batched": Case({"a": _floats(5, 90, 70), "b": _floats(5, 110, 70), "transpose_b": True}),
    "compute-dtype": _matmul(200, 300, 400, "float32", compute_dtype="bfloat16"),
    "tfloat32": _matmul(200, 300, 400, "float32", compute_dtype="tfloat32"),
    "row-scale": _matmul(200, 300, 400, scale=_floats(200, 1), activation="silu"),
    "number-scale": _matmul(130, 200, 130, scale=0.25),
    "column-scale": _matmul(200, 300, 400, scale=_floats(400), bias=_floats(200, 1)),
    "int8-relu": _matmul(100, 300, 100, "int8", bias=Spec((100,), "int32"), activation="relu"),
    "fp8-stored-nk": _matmul(130, 300, 200, "float8_e5m2", transpose_b=True),
    "fp8-weight": _quantized(8, 300, 600, "fp8", quick=True, **_EPILOGUE),
    "fp8-weight-in-halves": _quantized(8, 2048, 1024, "fp8", plan=_DEEP),
    "fp8-weight-in-blocks": _quantized(8, 2048, 1024, "fp8", 128, plan=_DEEP),
    "int8-weight-in-blocks": _quantized(8, 300, 600, "int8", 128),
    "int8-weight": _quantized(8, 300, 600, "int8"),
    "int8-weight-many-tokens": _quantized(300, 900, 300, "int8", 128, mesh=Mesh(k=2)),
    "fp8-weight-backward": _quantized(130, 300, 200, "fp8", transpose_b=False),
    "4096-cube": _matmul(4096, 4096, 4096),
    "llama-16-tokens": _matmul(16, 4096, 14336, transpose_b=True),
    "deep-k": _matmul(128, 65536, 128),
}
CHAIN = {
    "relu": _chain(150, 200, 300, 130, quick=True, activation="relu"),
    "gpt2-mlp": _chain(1024, 768, 3072, 768, activation="gelu_tanh"),
}
