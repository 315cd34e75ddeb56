"""The attention that `verify` runs and `compile` builds: each path of the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core.op import Case
from nki_kernels.sharding.mesh import Mesh


def _forward(
    heads: tuple[int, int],
    queries: int,
    keys: int,
    dim: int,
    dtype: str = "bfloat16",
    quick: bool = False,
    **options: Any,
) -> Case:
    q, cache = Spec((1, heads[0], queries, dim), dtype), Spec((1, heads[1], keys, dim), dtype)
    return Case({"q": q, "k": cache, "v": cache, "return_lse": True} | options, quick)


def _backward(*sizes: Any, **options: Any) -> Case:
    arguments, quick = _forward(*sizes, **options)
    del arguments["return_lse"]
    q = arguments["q"]
    return Case(arguments | {"out": q, "lse": _floats(*q.shape[:3]), "d_out": q}, quick)


def _decode(
    heads: tuple[int, int],
    tokens: int,
    lengths: Sequence[int],
    dim: int,
    page: int | None = None,
    dtype: str = "bfloat16",
    quick: bool = False,
    **options: Any,
) -> Case:
    batch, capacity = len(lengths), max(lengths)
    cache = Spec((batch, heads[1], capacity, dim), dtype)
    options["return_lse"] = True
    if page is not None:
        pages = batch * capacity // page
        cache = Spec((pages, heads[1], page, dim), dtype)
        options["block_table"] = np.arange(pages, dtype=np.int32)[::-1].reshape(batch, -1)
    arrays = {"q": Spec((batch, heads[0], tokens, dim), dtype), "k_cache": cache, "v_cache": cache}
    return Case(arrays | {"lengths": np.array(lengths, "i4")} | options, quick)


def _varlen(
    heads: tuple[int, int],
    queries: Sequence[int],
    keys: Sequence[int],
    dim: int,
    dtype: str = "bfloat16",
    quick: bool = False,
    **options: Any,
) -> Case:
    """There are a few spare rows. `options` may replace k and v with pools of pages."""
    cu_q, cu_k = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (queries, keys))
    q, k = Spec((sum(queries) + 3, heads[0], dim), dtype), Spec((sum(keys), heads[1], dim), dtype)
    arrays = {"q": q, "k": k, "v": k, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    return Case(arrays | {"return_lse": True} | options, quick)


def _varlen_backward(*arguments: Any, **options: Any) -> Case:
    forward = _varlen(*arguments, **options)
    q = forward.arguments["q"]
    upstream = {"out": q, "lse": _floats(*q.shape[1::-1]), "d_out": q}
    given = {name: x for name, x in forward.arguments.items() if name != "return_lse"}
    return Case(given | upstream, forward.quick)


def _pool(dtype: str, **options: Any) -> dict[str, Any]:
    pool, table = Spec((40, 2, 16, 64), dtype), np.arange(40, dtype=np.int32)[::-1].reshape(2, 20)
    return {"k": pool, "v": pool, "block_table": table, "causal": True} | options


def _floats(*shape: int) -> Spec:
    return Spec(shape, "float32")


_IDS = np.arange(200, dtype=np.int32) // 70
_ALL_MASKS: dict[str, Any] = {
    "window": (100, 20),
    "softcap": 20.0,
    "bias": _floats(200, 200),
    "mask": Spec((200, 200), "bool"),
    "segment_ids": _IDS,
    "sinks": _floats(2),
}
_GUARDED = {"exact": False}
_PADDED: dict[str, Any] = {"causal": True, "key_spans": [150, 390], "query_offset": [100]}
_WHOLE_ROW: dict[str, Any] = _PADDED | {"key_spans": [3, 1100], "query_offset": [0]}

FORWARD = {
    "causal-gqa": _forward((4, 2), 300, 300, 64, quick=True, causal=True),
    "every-mask": _forward((2, 1), 200, 200, 48, "float16", quick=True, **_ALL_MASKS),
    "guarded-masks": _forward((2, 1), 200, 200, 48, plan=_GUARDED, **_ALL_MASKS),
    "guarded-padding": _forward(
        (2, 1), 300, 300, 64, plan=_GUARDED, causal=True, mask=np.arange(300) >= 140
    ),
    "computed-again": _forward((2, 1), 200, 200, 64, quick=True, plan=_GUARDED, scale=8.0),
    "mesh-keys": _forward((2, 2), 128, 400, 64, quick=True, mesh=Mesh(keys=2)),
    "float32-dim-256": _forward((1, 1), 150, 390, 256, "float32"),
    "transposed-v": _forward(
        (1, 1), 130, 197, 64, v=Spec((1, 1, 80, 197), "bfloat16"), transpose_v=True
    ),
    "dropout": _forward((2, 1), 200, 200, 64, dropout=0.1, seed=1),
    "skipped-padding": _forward((2, 1), 200, 400, 64, **_PADDED),
    "whole-row": _forward((2, 1), 1100, 1100, 64, **_WHOLE_ROW),
    "4096-causal": _forward((4, 1), 4096, 4096, 128, causal=True),
}
BACKWARD = {
    "causal": _backward(
        (2, 1), 260, 260, 64, quick=True, causal=True, sinks=_floats(2), bias=_floats(260)
    ),
    "all-options": _backward((2, 1), 200, 200, 48, "float32", **_ALL_MASKS),
    "d-lse": _backward(
        (2, 1), 200, 200, 48, d_lse=_floats(1, 2, 200), bias=_floats(200, 1), segment_ids=_IDS
    ),
    "dropout": _backward((2, 1), 260, 260, 128, quick=True, dropout=0.1, seed=1),
    "skipped-padding": _backward((2, 1), 200, 400, 64, **_PADDED),
    "2048-causal": _backward((2, 1), 2048, 2048, 128, causal=True),
}
VARLEN = {
    "packed": _varlen((2, 1), (130, 0, 1), (130, 5, 40), 64, quick=True, causal=True),
    "paged": _varlen((4, 2), (1, 140), (77, 300), 64, **_pool("bfloat16")),
    "paged-fp8": _varlen((4, 2), (1, 140), (77, 300), 64, **_pool("float8_e4m3", k_scale=0.25)),
    "all-options": _varlen(
        (2, 1), (200, 30), (200, 9), 48, "float32", window=(100, 20), softcap=20.0, sinks=_floats(2)
    ),
    "dropout": _varlen((2, 1), (130, 20), (130, 20), 64, dropout=0.1, seed=1),
    "computed-again": _varlen((2, 1), (200,), (200,), 64, scale=8.0),
    "mixed-lengths": _varlen((8, 2), (1500, 20, 700), (1500, 20, 700), 128, causal=True),
}
VARLEN_BACKWARD = {
    "packed": _varlen_backward((2, 1), (70, 0, 1), (70, 5, 40), 64, quick=True, causal=True),
    "all-options": _varlen_backward(
        (2, 2),
        (200, 30),
        (200, 9),
        48,
        "float32",
        window=(100, None),
        softcap=20.0,
        sinks=_floats(2),
    ),
    "dropout": _varlen_backward((2, 2), (100, 20), (100, 20), 64, dropout=0.1, seed=1),
    "mixed-lengths": _varlen_backward((4, 2), (2100, 20, 700), (2100, 20, 700), 128, causal=True),
}
_FP8_POOL = Spec((128, 16, 2, 128), "float8_e4m3")
DECODE = {
    "contiguous": _decode((4, 2), 2, (3, 700), 64, quick=True),
    "paged": _decode((4, 2), 1, (512, 77), 128, page=64, quick=True),
    "window-sinks": _decode((2, 1), 4, (1024, 9), 64, window=300, softcap=20.0, sinks=_floats(2)),
    "paged-window": _decode((2, 1), 2, (1024, 9), 192, page=16, window=300),
    "mesh-keys": _decode((2, 1), 1, (512, 300), 64, mesh=Mesh(keys=2)),
    "four-splits": _decode((2, 2), 1, (2048, 3, 0), 64, dtype="float32", splits=4),
    "ragged": _decode((32, 8), 1, (4096, *[100] * 14, 0), 128, page=16),
    "fp8-nhd": _decode(
        (4, 2),
        2,
        (1024, 9),
        128,
        page=16,
        k_cache=_FP8_POOL,
        v_cache=_FP8_POOL,
        cache_layout="NHD",
        k_scale=0.25,
        v_scale=0.5,
    ),
    "drafts-mask": _decode(
        (8, 2), 16, (512, 300), 64, starts=np.array([0, 200], "i4"), mask=Spec((2, 512), "bool")
    ),
    "llama-8192-keys": _decode((32, 8), 1, (8192,) * 4, 128),
}
