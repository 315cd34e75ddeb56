"""What the loss and its gradients share: the checks of their arguments, and their axes."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes, row_axes
from nki_kernels.core.op import Call, Positions
from nki_kernels.core.partition import split
from nki_kernels.kernels.loss.schedule import Loss
from nki_kernels.kernels.spans import TILE
from nki_kernels.ops.matmul.weights import check_weight, stored

MAX_CLASSES = 2**24
"""Labels are compared in float32."""
SOFTCAPS = (2.0**-60, 2.0**60)
"""Between these, dividing by the cap loses nothing."""
BY_TOKEN = ("labels", "lse", "d_out", "d_lse")


def check_loss(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call. With "classes" and "first_class", the weight is part of another."""
    x = checks.array("x", given["x"])
    weight = check_weight("weight", given["weight"], x)
    labels = checks.array("labels", _as_integers(given["labels"]), checks.INTEGERS)
    bias = None if given["bias"] is None else checks.array("bias", given["bias"])
    check_shapes(x, weight, labels, bias)
    options = check_options(given, given.get("classes") or weight.shape[0])
    if isinstance(labels, np.ndarray):
        _check_labels(labels, options["classes"], options["ignore_index"])
        labels = labels.astype(np.int32)
    labels = checks.array("labels", labels, ["int32"])
    if x.ndim == 1:
        x, labels = x.reshape(1, x.shape[0]), labels.reshape(1)
    arrays = {"x": x, "weight": weight, "labels": labels, "bias": bias}
    place = {"first_class": given.get("first_class", 0)}
    return arrays | options | place | {"divisor": check_divisor(given["divisor"])}


def check_shapes(x: Array, weight: Array, labels: Array, bias: Array | None) -> None:
    checks.rank("weight", weight, "classes", "hidden")
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}: "
            "pass (..., hidden) and (classes, hidden)"
        )
    if tuple(labels.shape) != tuple(x.shape[:-1]):
        raise ValueError(
            f"labels has shape {tuple(labels.shape)} and x {tuple(x.shape)}: "
            f"pass a class for each token, {tuple(x.shape[:-1])}"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}: pass one for each class, ({weight.shape[0]},)"
        )


def check_options(given: Mapping[str, Any], classes: int) -> dict[str, Any]:
    """The fields of a `Loss`."""
    if not 0 < classes <= MAX_CLASSES:
        raise ValueError(f"weight has {classes:,} classes: pass from 1 to {MAX_CLASSES:,}")
    ignore_index = checks.integer("ignore_index", given["ignore_index"], -(2**31))
    if ignore_index >= 2**31:
        raise ValueError(f"ignore_index={ignore_index} is too large: pass one that fits int32")
    softcap, smoothing = given.get("softcap"), given["label_smoothing"]
    if softcap is not None and not SOFTCAPS[0] <= checks.number("softcap", softcap) <= SOFTCAPS[1]:
        raise ValueError(f"softcap is {softcap}: pass from 2**-60 to 2**60, or None for no cap")
    if not 0 <= checks.number("label_smoothing", smoothing) <= 1:
        raise ValueError(f"label_smoothing is {smoothing}: pass a number from 0 to 1")
    numbers = {"softcap": softcap and float(softcap), "label_smoothing": float(smoothing)}
    return {"classes": classes, "ignore_index": ignore_index} | numbers


def check_divisor(divisor: Any) -> Array | None:
    """As (1, 1). A number too is data, so that another one compiles nothing."""
    if divisor is None:
        return None
    if isinstance(divisor, np.ndarray | np.generic) and divisor.size == 1:
        divisor = divisor.item()
    if not hasattr(divisor, "shape"):
        return np.full((1, 1), checks.number("divisor", divisor), np.float32)
    if math.prod(divisor.shape) != 1:
        raise ValueError(f"divisor has shape {tuple(divisor.shape)}: pass a single number")
    return checks.array("divisor", divisor, (*checks.FLOATS, "int32")).reshape(1, 1)


def _as_integers(labels: Any) -> Any:
    return np.zeros(0, np.int32) if isinstance(labels, list | tuple) and not labels else labels


def _check_labels(labels: np.ndarray, classes: int, ignore_index: int) -> None:
    wrong = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ValueError(
            f"labels[{', '.join(map(str, place))}] is {labels[place]}, outside the vocabulary: "
            f"pass a class from 0 to {classes - 1}, or ignore_index, which is {ignore_index}"
        )


def token_axes(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    return row_axes(arguments["x"])[:-1]


def operand_axes(arguments: Mapping[str, Any]) -> Axes:
    tokens = token_axes(arguments)
    weights = {"weight": ("n", "k"), "bias": ("n",), "divisor": (1, 1)}
    return {"x": (*tokens, "k"), **weights, **dict.fromkeys(BY_TOKEN, tokens)}


def simplified(call: Call) -> Call:
    """With one axis of tokens. A kernel takes no empty tensor, so no hidden size becomes 1."""
    x, tokens = call.x, call.labels.size
    flat = {name: call.arguments[name] for name in BY_TOKEN if name in call.operands}
    call = call.given(
        x=x.reshape(tokens, x.shape[-1]), **{n: y.reshape(y.size) for n, y in flat.items()}
    )
    if x.shape[-1]:
        return call
    x, weight = (call.zeros((rows, 1), x.dtype) for rows in (tokens, call.sizes["n"]))
    dtypes = {name: dtype for name, dtype in call.dtypes.items() if name not in ("dx", "dweight")}
    return Call(call.op, call.arguments | {"x": x, "weight": weight}, dtypes)


def loss_of(arguments: Mapping[str, Any]) -> Loss:
    return Loss(*(arguments[field.name] for field in fields(Loss)))


def as_column(array: Array | None) -> Array | None:
    return None if array is None else array.reshape(array.size, 1)


def kernel_operands(call: Call) -> tuple[Array | None, ...]:
    """Those that both kernels begin with. Where a part begins is data, so parts share a kernel."""
    classes = call.sizes["n"]
    bias = None if call.bias is None else call.bias.reshape(1, classes)
    first = None if classes == call.classes else np.full((1, 1), call.first_class, np.int32)
    return call.x, *stored(call.weight), bias, as_column(call.labels), first, call.divisor


MESH = ("batch", "m", "n")
CUTS = [{"batch": 1}, {"m": TILE}, {"n": TILE}]
LONGEST = {"m": 2**17}
"""The tokens whose own numbers SBUF has room for."""
POSITIONS = Positions(
    axes=("n",),
    shifted=lambda call, spans: {"first_class": call.first_class + spans["n"].start},
    reach=lambda call, spans: call.whole["n"],
    shares=lambda call, count: [{"n": classes} for classes in split(call.whole["n"], count)],
)
