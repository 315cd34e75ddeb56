"""`attn_implementation="nki"` for Hugging Face transformers. Importing this registers it."""

import warnings

from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationMixin,
    PreTrainedModel,
    pytorch_utils,
)

from nki_kernels.torch.matmul_ops import product
from nki_kernels.torch.models.attention import NAME, attention_forward
from nki_kernels.torch.models.buckets import check_padding
from nki_kernels.torch.models.masks import make_mask, own_attention
from nki_kernels.torch.models.paged import allow_continuous_batching
from nki_kernels.torch.models.switch import switch_modules

__all__ = ["LAYERS", "NAME", "Conv1D", "attention_forward", "make_mask", "switch_modules"]


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is stored (in, out)."""

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


LAYERS: dict[type, type[nn.Module]] = {pytorch_utils.Conv1D: Conv1D}


def switch_attention(module: nn.Module) -> None:
    """Switch the outermost transformers models under `module`, which switch their own parts."""
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            switch_attention(child)
        return
    module.set_attn_implementation(NAME)
    if module.config._attn_implementation != NAME:
        raise own_attention(type(module).__name__)
    # Unpickling a function imports its module, so the name is known in a new process too.
    module.nki_attention = switch_attention  # type: ignore[assignment]
    for name, part in module.named_modules():
        if isinstance(part, PreTrainedModel) and part.config._attn_implementation != NAME:
            warnings.warn(f"the attention of {name} still runs on PyTorch", stacklevel=3)


def can_pad(model: nn.Module) -> bool:
    """Whether it holds a language model. One whose prompts can't be padded is an error."""
    found = [module for module in model.modules() if isinstance(module, GenerationMixin)]
    for module in found:
        check_padding(module)
    return bool(found)


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
allow_continuous_batching(NAME)
