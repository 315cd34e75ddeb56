"""A gated MLP in float64, and the error allowed around it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .gating import Gating
from .quantized import product_errors, values
from .rms_norm import rms_norm, rms_norm_tolerance
from .rounding import ROUNDOFF, once_rounded, overflowed, sum_error, wide, with_rounding

AT_ONCE = 2**20
"""Elements of the middle or of a weight, which are taken a panel at a time."""
Inexact = tuple[np.ndarray, Any]
"""A value, and how far from it a kernel's may be."""


def gated_mlp(
    x: np.ndarray, w_gate: np.ndarray, w_up: np.ndarray, w_down: np.ndarray, **options: Any
) -> Any:
    """`gating(h @ w_gate.T, h @ w_up.T) @ w_down.T + residual`, where h is x or its RMSNorm.

    It takes the options of `nk.gated_mlp`, and rounds nothing. h and the middle may overflow.
    """
    mlp = _Mlp(x, w_gate, w_up, w_down, options)
    out = sum(mlp.added)
    gates: list[np.ndarray] = []
    ups: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for panel in mlp.panels():
            gate, up = mlp.projection("gate", panel), mlp.projection("up", panel)
            out = out + overflowed(mlp.gating(gate, up), x.dtype) @ mlp.weight("down", panel).T
            if mlp.saves:
                gates, ups = [*gates, gate], [*ups, up]
    return mlp.results(out, gates, ups)


def gated_mlp_tolerance(
    x: np.ndarray,
    w_gate: np.ndarray,
    w_up: np.ndarray,
    w_down: np.ndarray,
    *,
    expected: Any = None,
    chip_errors: bool = True,
    **options: Any,
) -> Any:
    """How far the formula moves if h and the middle are rounded, and what a kernel adds to that.

    Those roundings are known, but for the few values that float32's errors may take past a tie.
    So their worst cases don't multiply, as they would if each were taken to go either way.
    """
    mlp, terms = _Mlp(x, w_gate, w_up, w_down, options), w_gate.shape[0] + 1
    out = error = np.zeros(())
    gates, ups = [], []
    with np.errstate(all="ignore"):
        h = mlp.rounded_h(chip_errors)
        for panel in mlp.panels():
            gate, up = (mlp.inexact_projection(name, panel, h) for name in ("gate", "up"))
            off = mlp.gating.error(*gate, *up, chip_errors)
            middle, off = once_rounded(mlp.gating(gate[0], up[0]), off, x.dtype)
            down = mlp.weight("down", panel)
            out = out + middle @ down.T
            error = error + product_errors(middle, off, terms, w_down) @ np.abs(down).T
            if mlp.saves:
                gates.append(_around(mlp.projection("gate", panel), *gate, x.dtype))
                ups.append(_around(mlp.projection("up", panel), *up, x.dtype))
        error = error + sum_error(terms, 0, out) + 4 * ROUNDOFF * sum(map(abs, [out, *mlp.added]))
        expected = gated_mlp(x, w_gate, w_up, w_down, **options) if expected is None else expected
        exact, dtype = expected[0] if mlp.saves else expected, options.get("out_dtype") or x.dtype
        return mlp.results(_around(exact, out + sum(mlp.added), error, dtype), gates, ups)


def _around(exact: np.ndarray, value: np.ndarray, error: np.ndarray, dtype: Any) -> np.ndarray:
    """The bound on a result that is within `error` of `value` before it is rounded."""
    return with_rounding(np.abs(value - exact) + error, exact, dtype)


class _Mlp:
    """A call's arguments, which it hands out in float64."""

    def __init__(
        self,
        x: np.ndarray,
        w_gate: np.ndarray,
        w_up: np.ndarray,
        w_down: np.ndarray,
        options: dict[str, Any],
    ) -> None:
        def chosen(**names: str) -> dict[str, Any]:
            return {new: options[old] for new, old in names.items() if options.get(old) is not None}

        self.weights = {"gate": w_gate, "up": w_up, "down": w_down}
        self.biases, self.saves = chosen(gate="gate_bias", up="up_bias"), options.get("save")
        self.gating = Gating(**chosen(**{name: name for name in Gating.__annotations__}))
        self.added = [wide(term) for term in chosen(b="down_bias", r="residual").values()]
        norm = chosen(weight="norm_weight", eps="eps", offset="norm_offset")
        self.norm = {"x": x, **norm} if "weight" in norm else None
        with np.errstate(over="ignore"):
            self.h = wide(x) if self.norm is None else overflowed(rms_norm(**self.norm), x.dtype)

    def panels(self) -> Iterator[slice]:
        """Of the inner dimension."""
        columns, inner = self.weights["down"].shape
        hidden = self.h.shape[-1]
        step = max(AT_ONCE // max(int(np.prod(self.h.shape[:-1])), hidden, columns, 1), 16)
        return (slice(start, start + step) for start in range(0, max(inner, 1), step))

    def weight(self, name: str, panel: slice) -> np.ndarray:
        weight = self.weights[name]
        return wide(values(weight[:, panel] if name == "down" else weight[panel]))

    def projection(self, name: str, panel: slice) -> np.ndarray:
        return self.h @ self.weight(name, panel).T + self._bias(name, panel)

    def rounded_h(self, chip_errors: bool) -> Inexact:
        if self.norm is None:
            return self.h, 0.0
        x = self.norm["x"]
        error = rms_norm_tolerance(**self.norm | {"x": x.astype("f4")}, chip_errors=chip_errors)
        return once_rounded(self.h, error, x.dtype)

    def inexact_projection(self, name: str, panel: slice, h: Inexact) -> Inexact:
        weight, bias, terms = self.weight(name, panel), self._bias(name, panel), h[0].shape[-1] + 1
        sums = h[0] @ weight.T
        error = product_errors(*h, terms, self.weights[name]) @ np.abs(weight).T
        error += sum_error(terms, 0, sums) + 2 * ROUNDOFF * (np.abs(sums + bias) + np.abs(bias))
        return sums + bias, error

    def results(self, out: Any, gates: list[np.ndarray], ups: list[np.ndarray]) -> Any:
        if not self.saves:
            return out
        return out, *(np.moveaxis(np.concatenate(each, -1), -1, 0) for each in (gates, ups))

    def _bias(self, name: str, panel: slice) -> Any:
        return wide(self.biases[name][panel]) if name in self.biases else 0.0
