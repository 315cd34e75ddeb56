"""A gated MLP in float64, and the error allowed around it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .gating import Gating
from .quantized import scaling_error, values
from .rms_norm import rms_norm, rms_norm_tolerance
from .rounding import ROUNDOFF, sum_error, with_rounding

AT_ONCE = 2**20
"""Elements of the middle or of a weight, which are taken a panel at a time."""


def gated_mlp(
    x: np.ndarray, w_gate: np.ndarray, w_up: np.ndarray, w_down: np.ndarray, **options: Any
) -> Any:
    """`gating(h @ w_gate.T, h @ w_up.T) @ w_down.T + residual`, where h is x or its RMSNorm.

    It takes the options of `nk.gated_mlp`, and rounds nothing.
    """
    mlp = _Mlp(x, w_gate, w_up, w_down, options)
    out = sum(mlp.added)
    gates: list[np.ndarray] = []
    ups: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for panel in mlp.panels():
            gate, up = mlp.projection("gate", panel), mlp.projection("up", panel)
            out = out + mlp.gating(gate, up) @ mlp.weight("down", panel).T
            if mlp.saves:
                gates, ups = [*gates, gate], [*ups, up]
    return mlp.results(out, gates, ups)


def gated_mlp_tolerance(
    x: np.ndarray,
    w_gate: np.ndarray,
    w_up: np.ndarray,
    w_down: np.ndarray,
    *,
    chip_errors: bool = True,
    **options: Any,
) -> Any:
    """The errors of h, the first two sums and the middle, each carried on, and of the last sum."""
    mlp, terms = _Mlp(x, w_gate, w_up, w_down, options), w_gate.shape[0] + 1
    h_error = 0.0 if mlp.norm is None else rms_norm_tolerance(**mlp.norm, chip_errors=chip_errors)
    out = error = np.zeros(())
    gates, ups = [], []
    with np.errstate(all="ignore"):
        for panel in mlp.panels():
            gate, gate_error = mlp.projection_and_error("gate", panel, h_error)
            up, up_error = mlp.projection_and_error("up", panel, h_error)
            middle, down = mlp.gating(gate, up), mlp.weight("down", panel)
            off = mlp.gating.error(gate, gate_error, up, up_error, chip_errors)
            off = with_rounding(off, middle, x.dtype)
            out = out + middle @ down.T
            error = error + _spread(middle, off, terms, w_down) @ np.abs(down).T
            if mlp.saves:
                gates.append(with_rounding(gate_error, gate, x.dtype))
                ups.append(with_rounding(up_error, up, x.dtype))
        error = error + sum_error(terms, 0, out) + 4 * ROUNDOFF * sum(map(abs, [out, *mlp.added]))
        error = with_rounding(error, out + sum(mlp.added), options.get("out_dtype") or x.dtype)
    return mlp.results(error, gates, ups)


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
        self.added = [_wide(term) for term in chosen(b="down_bias", r="residual").values()]
        norm = chosen(weight="norm_weight", eps="eps", offset="norm_offset")
        self.norm = {"x": x, **norm} if "weight" in norm else None
        self.h = _wide(x) if self.norm is None else rms_norm(**self.norm)

    def panels(self) -> Iterator[slice]:
        """Of the inner dimension."""
        columns, inner = self.weights["down"].shape
        hidden = self.h.shape[-1]
        step = max(AT_ONCE // max(int(np.prod(self.h.shape[:-1])), hidden, columns, 1), 16)
        return (slice(start, start + step) for start in range(0, max(inner, 1), step))

    def weight(self, name: str, panel: slice) -> np.ndarray:
        weight = self.weights[name]
        return _wide(values(weight[:, panel] if name == "down" else weight[panel]))

    def projection(self, name: str, panel: slice) -> np.ndarray:
        return self.h @ self.weight(name, panel).T + self._bias(name, panel)

    def projection_and_error(
        self, name: str, panel: slice, h_error: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        value, bias = self.projection(name, panel), self._bias(name, panel)
        terms, weight = self.h.shape[-1] + 1, np.abs(self.weight(name, panel))
        error = _spread(self.h, h_error, terms, self.weights[name]) @ weight.T
        error += sum_error(terms, 0, value - bias)
        return value, error + 2 * ROUNDOFF * (np.abs(value) + np.abs(bias))

    def results(self, out: Any, gates: list[np.ndarray], ups: list[np.ndarray]) -> Any:
        if not self.saves:
            return out
        return out, *(np.moveaxis(np.concatenate(each, -1), -1, 0) for each in (gates, ups))

    def _bias(self, name: str, panel: slice) -> Any:
        return _wide(self.biases[name][panel]) if name in self.biases else 0.0


def _spread(factor: np.ndarray, error: Any, terms: int, weight: Any) -> np.ndarray:
    """What each product of `factor` adds to a sum's error, for each unit of the weight."""
    most = np.abs(factor) + error
    return error + sum_error(terms, most, 0) + scaling_error(weight) * most


def _wide(array: np.ndarray) -> np.ndarray:
    return np.asarray(array).astype(np.float64)
