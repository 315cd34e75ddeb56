"""The problems that `verify` runs and `compile` builds: every kernel, and each of its paths."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.cli.operands import Operands
from nki_kernels.sharding.mesh import Mesh
from nki_kernels_reference.attention import attention


@dataclass(frozen=True)
class Case:
    """A call of an op, in whose `arguments` a `Spec` stands for random values."""

    op: str
    title: str
    arguments: dict[str, Any]
    quick: bool = False

    @property
    def name(self) -> str:
        return f"{self.op}/{self.title}"

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"nki_kernels.ops.{self.op}"), self.op)

    def values(self) -> dict[str, Any]:
        """The arguments with the same random values on every machine."""
        made = {
            name: Operands().random(name, value).load() if isinstance(value, Spec) else value
            for name, value in self.arguments.items()
        }
        if self.op != "attention_backward":
            return made
        # From the reference, so that a fault in the forward kernel isn't blamed on this one.
        forward = {name: made[name] for name in made.keys() - {"out", "lse", "d_out", "mesh"}}
        out, lse = attention(**forward, return_lse=True)
        return made | {"out": out.astype(made["out"].dtype), "lse": lse.astype(np.float32)}


_Problem = tuple[str, dict[str, Any]]


def _matmul(m: int, k: int, n: int, dtype: str = "bfloat16", **options: Any) -> _Problem:
    a = Spec((k, m) if options.get("transpose_a") else (m, k), dtype)
    b = Spec((n, k) if options.get("transpose_b") else (k, n), dtype)
    return "matmul", {"a": a, "b": b} | options


def _chain(m: int, k: int, h: int, n: int, dtype: str = "bfloat16", **options: Any) -> _Problem:
    shapes = {"a": (m, k), "b0": (k, h), "b1": (h, n)}
    return "matmul_chain", {name: Spec(shape, dtype) for name, shape in shapes.items()} | options


def _softmax(rows: int, columns: int, dtype: str = "bfloat16") -> _Problem:
    return "softmax", {"x": Spec((rows, columns), dtype)}


def _slope(rows: int, columns: int, activation: str) -> _Problem:
    x = Spec((rows, columns), "bfloat16")
    return "activation_backward", {"x": x, "d_out": x, "activation": activation}


def _forward(
    heads: tuple[int, int],
    queries: int,
    keys: int,
    dim: int,
    dtype: str = "bfloat16",
    **options: Any,
) -> _Problem:
    q, cache = Spec((1, heads[0], queries, dim), dtype), Spec((1, heads[1], keys, dim), dtype)
    return "attention", {"q": q, "k": cache, "v": cache, "return_lse": True} | options


def _backward(*sizes: Any, **options: Any) -> _Problem:
    _, arguments = _forward(*sizes, **options)
    del arguments["return_lse"]
    q = arguments["q"]
    return "attention_backward", arguments | {"out": q, "lse": _floats(*q.shape[:3]), "d_out": q}


def _decode(
    heads: tuple[int, int],
    tokens: int,
    lengths: Sequence[int],
    dim: int,
    page: int | None = None,
    dtype: str = "bfloat16",
    **options: Any,
) -> _Problem:
    batch, capacity = len(lengths), max(lengths)
    cache = Spec((batch, heads[1], capacity, dim), dtype)
    options["return_lse"] = True
    if page is not None:
        pages = batch * capacity // page
        cache = Spec((pages, heads[1], page, dim), dtype)
        options["block_table"] = np.arange(pages, dtype=np.int32)[::-1].reshape(batch, -1)
    arrays = {"q": Spec((batch, heads[0], tokens, dim), dtype), "k_cache": cache, "v_cache": cache}
    return "decode_attention", arrays | {"lengths": np.array(lengths, "i4")} | options


def _floats(*shape: int) -> Spec:
    return Spec(shape, "float32")


_EPILOGUE: dict[str, Any] = {"scale": 0.06, "bias": _floats(600), "activation": "gelu"}
_ALL_MASKS: dict[str, Any] = {
    "window": (100, 20),
    "softcap": 20.0,
    "bias": _floats(200, 200),
    "mask": Spec((200, 200), "bool"),
    "segment_ids": np.arange(200, dtype=np.int32) // 70,
    "sinks": _floats(2),
}

_QUICK = {
    "ragged": _matmul(130, 257, 515),
    "epilogue": _matmul(200, 256, 600, residual=_floats(200, 600), transpose_b=True, **_EPILOGUE),
    "split-k": _matmul(64, 2000, 96, "float16", transpose_a=True, split_k=3),
    "float32": _matmul(129, 200, 130, "float32"),
    "fp8": _matmul(256, 512, 512, "float8_e4m3", transpose_a=True),
    "int8": _matmul(100, 1500, 100, "int8"),
    "mesh-k": _matmul(64, 512, 600, mesh=Mesh(k=2), **_EPILOGUE),
    "relu": _chain(150, 200, 300, 130, activation="relu"),
    "short-rows": _softmax(200, 300),
    "causal-gqa": _forward((4, 2), 300, 300, 64, causal=True),
    "every-mask": _forward((2, 1), 200, 200, 48, dtype="float16", **_ALL_MASKS),
    "mesh-keys": _forward((2, 2), 128, 400, 64, mesh=Mesh(keys=2)),
    "causal": _backward((2, 1), 260, 260, 64, causal=True, sinks=_floats(2), bias=_floats(260)),
    "gelu": _slope(130, 70, "gelu"),
    "contiguous": _decode((4, 2), 2, (3, 700), 64),
    "paged": _decode((4, 2), 1, (512, 77), 128, page=64),
}
_REST = {
    "both-transposed": _matmul(300, 300, 300, transpose_a=True, transpose_b=True),
    "batched": _matmul(1, 1, 1, a=_floats(5, 90, 70), b=_floats(5, 110, 70), transpose_b=True),
    "compute-dtype": _matmul(200, 300, 400, "float32", compute_dtype="bfloat16"),
    "tfloat32": _matmul(200, 300, 400, "float32", compute_dtype="tfloat32"),
    "row-scale": _matmul(200, 300, 400, scale=_floats(200, 1), activation="silu"),
    "fp8-stored-nk": _matmul(130, 300, 200, "float8_e5m2", transpose_b=True),
    "4096-cube": _matmul(4096, 4096, 4096),
    "llama-16-tokens": _matmul(16, 4096, 14336, transpose_b=True),
    "deep-k": _matmul(128, 65536, 128),
    "gpt2-mlp": _chain(1024, 768, 3072, 768, activation="gelu_tanh"),
    "longer-than-sbuf": _softmax(130, 70000, "float32"),
    "float32-dim-256": _forward((1, 1), 150, 390, 256, dtype="float32"),
    "transposed-v": _forward(
        (1, 1), 130, 197, 64, v=Spec((1, 1, 80, 197), "bfloat16"), transpose_v=True
    ),
    "4096-causal": _forward((4, 1), 4096, 4096, 128, causal=True),
    "all-options": _backward((2, 1), 200, 200, 48, dtype="float32", **_ALL_MASKS),
    "2048-causal": _backward((2, 1), 2048, 2048, 128, causal=True),
    "silu": _slope(1000, 515, "silu"),
    "window-sinks": _decode((2, 1), 4, (1024, 9), 64, window=300, softcap=20.0, sinks=_floats(2)),
    "four-splits": _decode((2, 2), 1, (2048, 3, 0), 64, dtype="float32", splits=4),
    "llama-8192-keys": _decode((32, 8), 1, (8192,) * 4, 128),
}

CASES = [
    Case(op, title, arguments, quick=table is _QUICK)
    for table in (_QUICK, _REST)
    for title, (op, arguments) in table.items()
]


def select(quick: bool, only: Sequence[str] | None) -> list[Case]:
    """All cases or the quick ones; with `only`, those whose name contains one of its strings."""
    cases = [case for case in CASES if case.quick or not quick]
    for text in only or ():
        if not any(text in case.name for case in cases):
            families = ", ".join(dict.fromkeys(case.op for case in cases))
            raise ValueError(f"--only {text!r} matches no case: the families are {families}")
    return [case for case in cases if not only or any(text in case.name for text in only)]
