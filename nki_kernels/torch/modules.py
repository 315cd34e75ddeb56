"""A linear layer that runs the matmul kernel, and the swap that puts it into a model."""

import importlib
import sys
import warnings
from typing import TypeVar

import torch
from torch import Tensor, nn

from nki_kernels import checks
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels.torch.functional import linear

torch.fx.wrap("linear")  # one node in a symbolic trace, as F.linear is

Model = TypeVar("Model", bound=nn.Module)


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


def replace_linears(model: Model) -> Model:
    """Make every `nn.Linear` of the model, and every `Conv1D` of transformers, run our kernel.

    Each layer changes only its class, so parameters, tied weights, hooks and the state dict stay
    as they are. A layer that would go on using PyTorch's matmul is named in a warning.
    """
    _check_model(model)
    replacements: dict[type, type[nn.Module]] = {nn.Linear: Linear}
    if "transformers" in sys.modules:
        from nki_kernels.torch.huggingface import LAYERS

        replacements |= LAYERS
    left = []
    for name, module in model.named_modules():
        # A forward set on the instance, as offloading hooks do, would hide the new class's.
        customised = "forward" in vars(module) or hasattr(module, "activation")
        if type(module) in replacements and not customised:
            module.__class__ = replacements[type(module)]
        elif _multiplies_in_pytorch(module, replacements):
            left.append(f"{name or 'the model'} ({type(module).__name__})")
        _leave_fast_path(module)
    if left:
        warnings.warn(
            f"these layers have code of their own and still run on PyTorch: {', '.join(left)}. "
            "Call nki_kernels.torch.linear or scaled_dot_product_attention in that code.",
            stacklevel=2,
        )
    return model


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass a torch.nn.Module")


def _leave_fast_path(module: nn.Module) -> None:
    """For inference, PyTorch's encoder reads its linear layers' weights and never calls them."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0  # only the fast path reads it
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _multiplies_in_pytorch(module: nn.Module, replacements: dict[type, type[nn.Module]]) -> bool:
    if isinstance(module, tuple(replacements.values())):
        return False
    if type(module).__name__.endswith(("Experts", "Router")):  # as transformers names them
        return any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    return isinstance(module, (*replacements, nn.MultiheadAttention))


def register_attention() -> None:
    """Make `attn_implementation="nki"` known to Hugging Face transformers."""
    importlib.import_module("nki_kernels.torch.huggingface")


def use_kernels(model: Model) -> Model:
    """`replace_linears`, and switch each transformers model within to our attention."""
    _check_model(model)
    if "transformers" in sys.modules:
        from nki_kernels.torch import huggingface

        huggingface.switch_attention(model)
    return replace_linears(model)
