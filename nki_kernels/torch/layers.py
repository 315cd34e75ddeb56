"""A linear layer that runs the matmul kernel."""

import torch
from torch import Tensor, nn

from nki_kernels import checks
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels.torch.functional import linear

torch.fx.wrap("linear")  # one node in a symbolic trace, as F.linear is


class Linear(nn.Linear):
    """`torch.nn.Linear`, and in the same kernel an optional activation: see `linear`."""

    activation: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        if activation is not None:
            checks.choice("activation", activation, ACTIVATIONS)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}, kernel=nki"
