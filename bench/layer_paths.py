"""The paths of the ops that make up a layer. A call takes many options, to trace quickly."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nki_kernels as nk
from nki_kernels import Spec
from nki_kernels.ops.registry import OPS
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS

Path = Callable[[], Any]

FLOATS = ("bfloat16", "float16", "float32")
HIDDEN, INNER, EXPERTS = 256, 128, 2
TOKENS = (2, 130)
CLAMPED = {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0}


def layer_paths() -> Iterator[Path]:
    for dtype, terms in itertools.product(FLOATS[::2], FLOATS):
        yield from _rows(dtype, terms)
        for tokens in TOKENS:
            yield from _weighted(tokens, dtype, terms, partial(Spec, dtype=dtype))
    yield from _weighted(TOKENS[1], "float16", None, partial(Spec, dtype="float16"))
    for codes, block, tokens in itertools.product(("fp8", "int8"), (None, 128), TOKENS):
        yield from _weighted(tokens, "bfloat16", None, partial(_quantized, codes, block))
    for activation in ACTIVATIONS:
        yield from _gatings(activation)


def _op(name: str, *arrays: Any, **options: Any) -> Path:
    return partial(OPS[name].function, *arrays, **options)


def _quantized(codes: str, block: int | None, shape: tuple[int, ...]) -> Any:
    return nk.quantize(Spec(shape, "bfloat16"), codes, block=block)


def _terms(dtype: str | None, **shapes: tuple[int, ...]) -> dict[str, Any]:
    return {name: Spec(shape, dtype) for name, shape in shapes.items()} if dtype else {}


def _rows(dtype: str, terms: str) -> Iterator[Path]:
    for shape in ((2100, 20), (9, 4101), (130, 256)):
        x, weight, added = Spec(shape, dtype), Spec(shape[1:], terms), Spec(shape, terms)
        yield _op("rms_norm", x, weight, offset=1.0, residual=added)
        yield _op("rms_norm_backward", x, weight, x, offset=1.0, d_residual=added)
    x, table = Spec((1, 2, 130, 64), dtype), Spec((130, 32), terms)
    yield _op("swap_heads", x)
    for name, interleaved in itertools.product(("rope", "rope_backward"), (False, True)):
        yield _op(name, x, table, table, interleaved=interleaved)
    logits, choices = Spec((9, 16), dtype), (Spec((9, 2), "int32"), Spec((9, 2), terms))
    yield _op(
        "route", logits, 2, scoring="sigmoid", bias=Spec((16,), terms), groups=4, top_groups=2
    )
    for scoring, normalize in itertools.product(("softmax", "sigmoid"), (False, True)):
        options = {"scoring": scoring, "normalize": normalize, "scale": 2.5}
        yield _op("route", logits, 2, **options)
        yield _op("route_backward", logits, *choices, **options)


def _weighted(tokens: int, dtype: str, terms: str | None, weight: Any) -> Iterator[Path]:
    """`weight` makes one of a shape. Without a dtype for the `terms`, there are none."""
    x = Spec((tokens, HIDDEN), dtype)
    for family in (_projections, _mlps, _mixtures, _groups, _losses):
        yield from family(x, terms, weight)


def _projections(x: Spec, terms: str | None, weight: Any) -> Iterator[Path]:
    tokens, head, w = x.shape[0], (64,), weight((128, HIDDEN))
    options = _terms(terms, norm_weight=(HIDDEN,), q_norm_weight=head, k_norm_weight=head)
    options |= _terms(terms, q_bias=(128,), v_bias=(128,), cos=(tokens, 32), sin=(tokens, 32))
    if terms == "float16":
        options |= {"norm_offset": 1.0, "interleaved": True, "save": True}
    elif terms:
        pool = Spec((9, 2, 16, 64), "float8_e4m3" if terms == "float32" else x.dtype)
        options |= {"k_cache": pool, "v_cache": pool, "positions": Spec((1,), "int32")}
        options |= {"block_table": Spec((1, 9), "int32")}
    yield _op("qkv_projection", Spec((1, *x.shape), x.dtype), w, w, w, head_dim=64, **options)


def _mlps(x: Spec, terms: str | None, weight: Any, **gating: Any) -> Iterator[Path]:
    weights = weight((INNER, HIDDEN)), weight((INNER, HIDDEN)), weight((HIDDEN, INNER))
    options = _terms(terms, gate_bias=(INNER,), up_bias=(INNER,)) | gating
    options |= CLAMPED if terms == "float32" else {}
    added = _terms(terms, norm_weight=(HIDDEN,), residual=x.shape, down_bias=(HIDDEN,))
    yield _op("gated_mlp", x, *weights, **options, **added, out_dtype=terms, save=bool(terms))
    saved = Spec((INNER, x.shape[0]), x.dtype)
    yield _op("gated_mlp_backward", x, *weights, saved, saved, x, **options)


def _mixtures(x: Spec, terms: str | None, weight: Any, **gating: Any) -> Iterator[Path]:
    pairs, shapes = (x.shape[0], 2), [(2 * INNER, HIDDEN), (HIDDEN, INNER)]
    options = dict(gating)
    if terms == "float32":
        shapes = [shape[::-1] for shape in shapes]
        options |= CLAMPED | {"transposed": True, "interleaved": True}
        options |= _terms(x.dtype.name, gate_up_bias=(EXPERTS, 2 * INNER))
        options |= _terms(x.dtype.name, down_bias=(EXPERTS, HIDDEN))
        options |= _terms("int32", held_ids=(EXPERTS,))
    choices = Spec(pairs, "int32"), Spec(pairs, terms or "float32")
    layer = x, *(weight((EXPERTS, *shape)) for shape in shapes), *choices
    added = _terms(terms, residual=x.shape)
    yield _op("moe", *layer, **options, **added, out_dtype=terms, save=terms == "float16")
    saved = Spec((*pairs, INNER), x.dtype)
    yield _op("moe_backward", *layer, saved, saved, x, **options)


def _groups(x: Spec, terms: str | None, weight: Any) -> Iterator[Path]:
    sizes, rows = Spec((EXPERTS,), "int32"), x.shape[0]
    options = _terms(terms, scale=(rows, 1), bias=(EXPERTS, HIDDEN), residual=x.shape)
    b, flipped = weight((EXPERTS, HIDDEN, HIDDEN)), rows == TOKENS[0]
    yield _op("grouped_matmul", x, b, sizes, transpose_b=flipped, out_dtype=terms, **options)
    if terms:
        yield _op("grouped_outer", x, x, sizes, out_dtype=terms)


def _losses(x: Spec, terms: str | None, weight: Any) -> Iterator[Path]:
    arrays, rows = (x, weight((600, HIDDEN)), Spec(x.shape[:1], "int32")), x.shape[:1]
    options = _terms(terms, bias=(600,))
    if terms == "float32":
        options |= {"softcap": 30.0, "label_smoothing": 0.1, "divisor": Spec((), "float32")}
    yield _op("linear_cross_entropy", *arrays, return_lse=True, **options)
    upstream = Spec(rows, "float32"), Spec(rows, terms or "float32")
    options |= _terms(terms, d_lse=rows)
    yield _op("linear_cross_entropy_backward", *arrays, *upstream, **options)


def _gatings(activation: str) -> Iterator[Path]:
    x, weight = Spec((TOKENS[0], HIDDEN), "bfloat16"), partial(Spec, dtype="bfloat16")
    yield from _mlps(x, None, weight, activation=activation)
    yield from _mixtures(x, None, weight, activation=activation)
    for each, options in ((x, {}), (Spec(x.shape, "float32"), CLAMPED)):
        yield _op("gated_activation", each, each, activation=activation, **options)
        yield _op("gated_activation_backward", each, each, each, activation=activation, **options)
