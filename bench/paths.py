"""Small calls that take every option of every op, with every dtype, down each of its paths."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import nki_kernels as nk
from nki_kernels import Spec
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS, activation_backward
from nki_kernels.ops.rows.softmax_backward import softmax_backward

from .layer_paths import FLOATS, Path, layer_paths


def paths(target: str) -> Iterator[Path]:
    yield from _products(target)
    yield from _epilogues()
    for dtype in FLOATS:
        yield from _simple_ops(dtype)
        yield from _attentions(dtype)
        yield from _decodes(dtype)
        yield from _ragged(dtype)
        yield from _caches(dtype)
    yield from _whole_rows()
    yield from layer_paths()


def _products(target: str) -> Iterator[Path]:
    fp8 = ("float8_e4m3", "float8_e5m2", *("float8_e4m3fn",) * (target == "trn3"))
    pairs: list[tuple[str, str, Any]] = [(dtype, dtype, None) for dtype in (*FLOATS, *fp8, "int8")]
    pairs += [(narrow, wide, None) for narrow in (*fp8, "float16") for wide in FLOATS[:2]]
    pairs += [("float32", "float32", dtype) for dtype in (*FLOATS[:2], "tfloat32")]
    plans: Any = ({}, {"block_k": 256}, {"split_k": 2}, {"transpose_engine": "vector"})
    for (a, b, compute), k_last, k, plan in itertools.product(pairs, (0, 1), (512, 300), plans):
        shape = (40, k) if k_last else (k, 40)
        options = {"transpose_a": not k_last, "transpose_b": bool(k_last), "plan": plan}
        yield partial(nk.matmul, Spec(shape, a), Spec(shape, b), compute_dtype=compute, **options)


def _epilogues() -> Iterator[Path]:
    shapes = ((40, 1), (1, 50), (40, 50))
    terms: list[dict[str, Any]] = [{}, {"scale": 0.5}]
    for shape, dtype in itertools.product(shapes, (*FLOATS, "int32", "int8")):
        term = Spec(shape, dtype)
        terms += [{"bias": term}, {"residual": term}]
        terms += [{"scale": term}, {"scale": term, "bias": term}] * (1 in shape)
    ways: Any = ({}, {"plan": {"block_k": 128}}, {"mesh": nk.Mesh(k=2)})
    for dtype, way in itertools.product(("bfloat16", "int8"), ways):
        product = partial(nk.matmul, Spec((40, 256), dtype), Spec((256, 50), dtype), **way)
        for options, activation in itertools.product(terms, (None, "relu")):
            yield partial(product, activation=activation, **options)
        for activation, out_dtype in itertools.product((None, *ACTIVATIONS), FLOATS):
            yield partial(product, activation=activation, out_dtype=out_dtype)


def _simple_ops(dtype: str) -> Iterator[Path]:
    x, square = Spec((8, 256), dtype), Spec((256, 256), dtype)
    for activation in ACTIVATIONS:
        yield partial(activation_backward, x, x, activation)
    for chosen in (None, *ACTIVATIONS):
        yield partial(nk.matmul_chain, x, square, square, activation=chosen)
    for shape in ((1024, 8), (2048, 600), (2, 5001), (1, 3_000_000)):
        yield partial(nk.softmax, Spec(shape, dtype))
        yield partial(softmax_backward, Spec(shape, dtype), Spec(shape, dtype))


def _attentions(dtype: str) -> Iterator[Path]:
    for queries, keys in ((200, 200), (130, 2200)):
        q, k = Spec((1, 2, queries, 64), dtype), Spec((1, 1, keys, 64), dtype)
        options: list[dict[str, Any]] = [
            *({}, {"causal": True}, {"window": (50, 10)}, {"softcap": 20.0}),
            {"dropout": 0.1, "seed": 1},
            {"mask": Spec((queries, keys), "bool")},
            {"segment_ids": (np.zeros(queries, np.int32), np.zeros(keys, np.int32))},
            *({"sinks": Spec((2,), each)} for each in FLOATS),
            *({"bias": Spec(s, each)} for s in ((keys,), (queries, keys)) for each in FLOATS),
        ]
        options.append({name: value for each in options for name, value in each.items()})
        lse = Spec(q.shape[:3], "float32")
        for each in (*options, {"mesh": nk.Mesh(keys=2)}):
            yield partial(nk.attention, q, k, k, return_lse=True, **each)
            yield partial(nk.attention, q, k, k, return_lse=True, plan={"exact": False}, **each)
            backward = partial(nk.attention_backward, q, k, k, q, lse, q, **each)
            yield backward
            if "bias" in each:
                yield partial(backward, bias_grad=True)


def _decodes(dtype: str) -> Iterator[Path]:
    lengths = np.array([700, 3], np.int32)
    table = {"block_table": np.arange(24, dtype=np.int32).reshape(2, 12)}
    caches = [(Spec((2, 2, 768, 128), dtype), {}), (Spec((24, 2, 64, 128), dtype), table)]
    options: list[dict[str, Any]] = [{}, {"window": 100}, {"softcap": 20.0}, {"splits": 3}]
    options += [{"sinks": Spec((4,), each)} for each in FLOATS] + [{"mesh": nk.Mesh(keys=2)}]
    for (cache, paging), tokens, each in itertools.product(caches, (1, 3), options):
        q = Spec((2, 4, tokens, 128), dtype)
        decode = partial(nk.decode_attention, q, cache, cache, lengths, return_lse=True)
        yield partial(decode, **paging, **each)


def _ints(*shape: int) -> Spec:
    """Lengths on a device, from which a kernel builds its own table of work."""
    return Spec(shape, "int32")


def _ragged(dtype: str) -> Iterator[Path]:
    x, bounds, lse = Spec((200, 2, 64), dtype), (_ints(3), _ints(3)), Spec((2, 200), "float32")
    scoring = {"window": (50, 10), "softcap": 20.0, "sinks": Spec((2,), dtype)}
    options: list[dict[str, Any]] = [{"causal": True}, scoring | {"dropout": 0.1, "seed": 1}]
    for each in options:
        yield partial(nk.varlen_attention, x, x, x, *bounds, return_lse=True, **each)
        yield partial(nk.varlen_attention_backward, x, x, x, x, lse, x, *bounds, d_lse=lse, **each)
    rows, lse = Spec((1, 1, 200, 64), dtype), Spec((1, 1, 200), "float32")
    padded: dict[str, Any] = {"key_spans": _ints(1, 2), "query_offset": _ints(1), "causal": True}
    packed = {"segment_ids": _ints(1, 200), "sorted_segments": True, "mask": Spec((200,), "bool")}
    for each in (padded, padded | packed):
        yield partial(nk.attention, rows, rows, rows, **each)
        yield partial(nk.attention_backward, rows, rows, rows, rows, lse, rows, **each)


def _whole_rows() -> Iterator[Path]:
    x = Spec((1, 1, 1100, 64), "bfloat16")
    yield partial(nk.attention, x, x, x, key_spans=_ints(1, 2), causal=True)


def _caches(dtype: str) -> Iterator[Path]:
    q, new, lengths = Spec((2, 4, 3, 128), dtype), Spec((2, 2, 3, 128), dtype), _ints(2)
    hidden: dict[str, Any] = {"starts": lengths, "mask": Spec((2, 256), "bool")}
    for stored, layout in itertools.product((dtype, "float8_e4m3"), ("HND", "NHD")):
        pool = Spec((32, 2, 16, 128) if layout == "HND" else (32, 16, 2, 128), stored)
        cache: dict[str, Any] = {"block_table": _ints(2, 16), "cache_layout": layout}
        cache |= {} if stored == dtype else {"k_scale": 0.25, "v_scale": Spec((2,), "float32")}
        yield partial(nk.append_kv, pool, pool, new, new, lengths, **cache)
        yield partial(nk.decode_attention, q, pool, pool, lengths, **cache, **hidden)
        packed = Spec((6, 4, 128), dtype)
        yield partial(nk.varlen_attention, packed, pool, pool, _ints(3), _ints(3), **cache)
