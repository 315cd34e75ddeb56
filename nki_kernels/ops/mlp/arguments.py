"""The checks of a gated MLP's arguments. They read only shapes, so PyTorch's fakes use them too."""

from collections.abc import Mapping, Sequence
from typing import Any

from nki_kernels import checks
from nki_kernels.core.axes import Axes, row_axes
from nki_kernels.core.op import Arrays
from nki_kernels.kernels.matmul.gating import Gating
from nki_kernels.ops.matmul.weights import check_weight
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS

MAX_HIDDEN = 2**16
"""A few whole tokens must fit on chip."""
WEIGHTS = ("w_gate", "w_up", "w_down")
GATING = ("activation", "limit", "alpha", "up_offset")
GATING_SCHEMA = 'str activation="silu", float? limit=None, float alpha=1.0, float up_offset=0.0'


def array_axes(arguments: Mapping[str, Any], *names: str) -> Axes:
    """Of these operands or results, of the forward or the backward pass."""
    tokens = row_axes(arguments["x"])[:-1]
    axes = {"x": (*tokens, "k"), "norm_weight": ("k",), "w_down": ("n", "inner")}
    axes |= dict.fromkeys(("w_gate", "w_up"), ("inner", "k"))
    axes |= dict.fromkeys(("gate_bias", "up_bias"), ("inner",)) | {"down_bias": ("n",)}
    axes |= dict.fromkeys(("gate", "up"), ("inner", *tokens))
    axes |= dict.fromkeys(("out", "residual", "d_out"), (*tokens, "n"))
    return {name: axes[name] for name in names}


def check_arrays(given: Mapping[str, Any], like_x: Sequence[str], terms: Sequence[str]) -> Arrays:
    """x, the weights, further arrays of x's dtype, and optional terms of any."""
    arrays = {name: checks.array(name, given[name]) for name in ("x", *like_x)}
    checks.same_dtype(**arrays)
    arrays |= {name: check_weight(name, given[name], arrays["x"]) for name in WEIGHTS}
    arrays |= {n: None if given[n] is None else checks.array(n, given[n]) for n in terms}
    check_shapes(arrays)
    return arrays


def check_gating(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Gating`, from among an op's arguments."""
    options: dict[str, Any] = {
        "activation": checks.choice("activation", given["activation"], ACTIVATIONS),
        "limit": None if given["limit"] is None else checks.number("limit", given["limit"]),
        "alpha": checks.number("alpha", given["alpha"]),
        "up_offset": checks.number("up_offset", given["up_offset"]),
    }
    if options["limit"] is not None and options["limit"] <= 0:
        raise ValueError(f"limit={options['limit']} is not positive: pass one such as 7.0, or None")
    if not 2**-10 <= options["alpha"] <= 2**10:
        raise ValueError(f"alpha={options['alpha']} is out of range: pass one from 1/1024 to 1024")
    return options


def gating_of(arguments: Mapping[str, Any]) -> Gating:
    return Gating(**{name: arguments[name] for name in GATING})


def check_shapes(arrays: Mapping[str, Any]) -> None:
    """Those of `gated_mlp` or its backward pass."""
    x, w_gate, w_down = arrays["x"], arrays["w_gate"], arrays["w_down"]
    if x.ndim == 0:
        raise ValueError("x has shape (): reshape it to (..., hidden)")
    checks.rank("w_gate", w_gate, "inner", "hidden")
    checks.rank("w_down", w_down, "hidden", "inner")
    hidden, inner, columns = x.shape[-1], w_gate.shape[0], w_down.shape[0]
    check_hidden("x", hidden)
    check_hidden("the result", columns)
    expected = {
        "w_gate": ((inner, hidden), "x"),
        "w_up": ((inner, hidden), "w_gate"),
        "w_down": ((columns if w_down.shape[1] == inner else hidden, inner), "w_gate"),
        "norm_weight": ((hidden,), "x"),
        "gate_bias": ((inner,), "w_gate"),
        "up_bias": ((inner,), "w_up"),
        "down_bias": ((columns,), "w_down"),
        **dict.fromkeys(("residual", "d_out"), ((*x.shape[:-1], columns), "x")),
        **dict.fromkeys(("gate", "up"), ((inner, *x.shape[:-1]), "x")),
    }
    for name, (shape, source) in expected.items():
        check_shape(arrays, name, shape, source)


def check_shape(arrays: Mapping[str, Any], name: str, shape: tuple[int, ...], source: str) -> None:
    if arrays.get(name) is not None and tuple(arrays[name].shape) != shape:
        layout = ", as (out, in)" if name.startswith("w_") else ""
        raise ValueError(
            f"{name} has shape {tuple(arrays[name].shape)}: for {source} of shape "
            f"{tuple(arrays[source].shape)} it must be {shape}{layout}"
        )


def check_hidden(name: str, size: int) -> None:
    if size > MAX_HIDDEN:
        raise ValueError(
            f"{name} has rows of {size} elements, and a gated MLP takes at most {MAX_HIDDEN}: "
            "use nk.matmul for each product instead"
        )
