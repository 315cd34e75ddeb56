"""A gated activation and its gradients in float64, and what float32 may make of them."""

from dataclasses import dataclass

import numpy as np

from .activation_backward import activation_backward, activation_backward_tolerance
from .matmul import ACTIVATIONS, _activation_error
from .rounding import ROUNDOFF, function_error, underflow


@dataclass(frozen=True)
class Gating:
    """`activation(alpha * gate) / alpha * (up + up_offset)`, after a `limit` on both."""

    activation: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __call__(self, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        return self._activated(gate) * self._factor(up)

    def error(
        self,
        gate: np.ndarray,
        gate_error: np.ndarray | float,
        up: np.ndarray,
        up_error: np.ndarray | float,
        chip_errors: bool,
    ) -> np.ndarray:
        """Of the unrounded product, given the errors of `gate` and `up`."""
        activated_error = self._activated_error(gate, gate_error, chip_errors)
        factor_error = up_error + self._factor_error(up)
        return product_error(self._activated(gate), activated_error, self._factor(up), factor_error)

    def gradients(
        self, gate: np.ndarray, up: np.ndarray, d_middle: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those of `gate` and `up`. As in PyTorch, a value at the limit still has its own."""
        slope = activation_backward(self.alpha * gate, self._factor(up), self.activation)
        d_gate, d_up = d_middle * slope, d_middle * self._activated(gate)
        return d_gate * (gate <= self._cap), d_up * (np.abs(up) <= self._cap)

    def gradient_errors(
        self,
        gate: np.ndarray,
        up: np.ndarray,
        d_middle: np.ndarray,
        d_middle_error: np.ndarray | float,
        chip_errors: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the unrounded gradients, for an exact `gate` and `up`."""
        argument, factor = self.alpha * gate, self._factor(up)
        slope = activation_backward(argument, factor, self.activation)
        slope_error = activation_backward_tolerance(
            argument, factor, self.activation, out_dtype="float32", chip_errors=chip_errors
        )
        # No activation's slope exceeds 2, and x times its second derivative stays below 1.
        slope_error += 2 * self._factor_error(up) + 2 * ROUNDOFF * np.abs(factor)
        activated = self._activated(gate), self._activated_error(gate, 0, chip_errors)
        return (
            product_error(d_middle, d_middle_error, slope, slope_error) * (gate <= self._cap),
            product_error(d_middle, d_middle_error, *activated) * (np.abs(up) <= self._cap),
        )

    @property
    def _cap(self) -> float:
        return np.inf if self.limit is None else float(np.float32(self.limit))

    def _activated(self, gate: np.ndarray) -> np.ndarray:
        return ACTIVATIONS[self.activation](self.alpha * np.minimum(gate, self._cap)) / self.alpha

    def _activated_error(
        self, gate: np.ndarray, gate_error: np.ndarray | float, chip_errors: bool
    ) -> np.ndarray:
        argument = self.alpha * np.minimum(gate, self._cap)
        argument_error = self.alpha * gate_error + 2 * ROUNDOFF * np.abs(argument)
        carried = _activation_error(self.activation, argument, argument_error) / self.alpha
        own = (function_error(chip_errors) + 2 * ROUNDOFF) * np.abs(self._activated(gate))
        return carried + own

    def _factor(self, up: np.ndarray) -> np.ndarray:
        return np.clip(up, -self._cap, self._cap) + self.up_offset

    def _factor_error(self, up: np.ndarray) -> np.ndarray:
        return ROUNDOFF * (np.abs(self._factor(up)) + abs(self.up_offset))


def product_error(
    x: np.ndarray, x_error: np.ndarray | float, y: np.ndarray, y_error: np.ndarray
) -> np.ndarray:
    """Of `x * y` in float32, given the errors of both."""
    x_most, y_most = np.abs(x) + x_error, np.abs(y) + y_error
    carried = x_error * y_most + np.abs(x) * y_error
    return carried + ROUNDOFF * x_most * y_most + underflow(np.float32)
