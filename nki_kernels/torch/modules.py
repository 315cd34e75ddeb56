"""Switching a model to the kernels, and saying what is left to PyTorch."""

import importlib
import sys
import warnings
from typing import TypeVar

from torch import nn

from nki_kernels import checks
from nki_kernels.torch.layers import Linear
from nki_kernels.torch.multihead import MultiheadAttention
from nki_kernels.torch.wrappers import switch_class

Model = TypeVar("Model", bound=nn.Module)
Replacements = dict[type, type[nn.Module]]


def replace_linears(model: Model) -> Model:
    """Make every `nn.Linear` of the model, and every `Conv1D` of transformers, run our kernel.

    Each layer changes only its class, so parameters, tied weights, hooks and the state dict stay
    as they are. A layer that would go on using PyTorch's matmul is named in a warning.
    """
    check_model(model)
    _replace(model, _linears())
    _warn_of_the_rest(model)
    return model


def use_kernels(
    model: Model, *, pad_prompts: bool | None = None, keep_logits: bool | None = None
) -> Model:
    """Run the model on the kernels: fused ones in the families that we know, else plain ones.

    With `pad_prompts`, a language model pads its input to one of a few lengths, so that few kernels
    are compiled. With `keep_logits=False`, a call with labels gives the loss and no logits. An
    option that is left out stays as an earlier call has set it.
    """
    check_model(model)
    given = {"pad_prompts": pad_prompts, "keep_logits": keep_logits}
    options = [x if x is None else checks.flag(name, x) for name, x in given.items()]
    hub = sys.modules.get("transformers") and importlib.import_module(_HUGGING_FACE)
    if pad_prompts and not (hub and hub.can_pad(model)):
        raise ValueError("pad_prompts=True needs a causal language model of transformers")
    if hub:
        hub.switch_attention(model)
    _replace(model, _linears() | {nn.MultiheadAttention: MultiheadAttention})
    if hub:
        hub.switch_modules(model, *options)
    _warn_of_the_rest(model)
    return model


_HUGGING_FACE = "nki_kernels.torch.huggingface"


def register_attention() -> None:
    """Make "nki" known to transformers, as `attn_implementation` and `experts_implementation`."""
    importlib.import_module(_HUGGING_FACE)


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass a torch.nn.Module")


def _linears() -> Replacements:
    others = importlib.import_module(_HUGGING_FACE).LAYERS if "transformers" in sys.modules else {}
    return {nn.Linear: Linear, **others}


def _replace(model: nn.Module, replacements: Replacements) -> None:
    for module in model.modules():
        kind = _replacement(type(module), replacements)
        if kind and not hasattr(module, "activation"):
            switch_class(module, kind)
        _leave_fast_path(module)


def _replacement(kind: type, replacements: Replacements) -> type[nn.Module] | None:
    """`fully_shard` gives a module a class of two bases: its own, and the one that was there."""
    first, last = kind.__bases__[0], kind.__bases__[-1]
    if first.__module__.startswith("torch.distributed.") and last in replacements:
        return type(kind.__name__, (first, replacements[last]), dict(vars(kind)))
    return replacements.get(kind)


def _leave_fast_path(module: nn.Module) -> None:
    """For inference, PyTorch's encoder reads its linear layers' weights and never calls them."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0  # only the fast path reads it
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def multiplying_in_pytorch(model: nn.Module) -> dict[str, nn.Module]:
    """The layers whose matrix products are PyTorch's, by name."""
    replacements = _linears() | {nn.MultiheadAttention: MultiheadAttention}
    read = {x.out_proj for x in model.modules() if isinstance(x, MultiheadAttention)}

    def is_left(module: nn.Module) -> bool:
        if isinstance(module, tuple(replacements.values())) or module in read:
            return False
        if type(module).__name__.endswith(("Experts", "Router")):  # as transformers names them
            chosen = getattr(getattr(module, "config", None), "_experts_implementation", None)
            is_ours = chosen == "nki" or hasattr(module, "nki_role")
            return not is_ours and any(x.ndim > 1 for x in module.parameters(recurse=False))
        return isinstance(module, tuple(replacements))

    return {name: module for name, module in model.named_modules() if is_left(module)}


def _warn_of_the_rest(model: nn.Module) -> None:
    left = multiplying_in_pytorch(model).items()
    if names := ", ".join(f"{name or 'the model'} ({type(x).__name__})" for name, x in left):
        warnings.warn(
            f"these layers have code of their own and still run on PyTorch: {names}. "
            "Call nki_kernels.torch.linear, scaled_dot_product_attention or moe in that code.",
            stacklevel=3,
        )
