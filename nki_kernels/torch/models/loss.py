"""A language model's loss without its logits, which are computed only if somebody reads them."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.loss.loss_utils import ForCausalLMLoss

from nki_kernels.torch.functional import linear
from nki_kernels.torch.library import autocast_dtype
from nki_kernels.torch.loss_ops import linear_cross_entropy
from nki_kernels.torch.models.deferred import Deferred, deferred
from nki_kernels.torch.models.parallel import split_of
from nki_kernels.torch.models.plain import is_plain_linear, obstacle
from nki_kernels.torch.quantized import Quantized

_UNREAD: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
"""Logits that somebody still holds, and that are lost once their weights change."""


def obstacle_to_fusing(model: Any) -> str | None:
    head = model.lm_head
    if model.loss_function is not ForCausalLMLoss:
        return "the model has a loss function of its own"
    if not is_plain_linear(head) or split_of(head):
        return f"lm_head {obstacle(head) or 'is no plain linear layer'}"
    return None


def fuses(model: Any, arguments: dict[str, Any]) -> bool:
    kept = arguments.get("logits_to_keep", 0)
    if arguments.get("labels") is None or not isinstance(kept, int) or kept:
        return False
    # A graph has to compute all that it returns, and an evaluation usually reads its logits.
    may_wait = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return (may_wait or not model.nki_keeps_logits) and obstacle_to_fusing(model) is None


def with_fused_loss(model: Any, **arguments: Any) -> Any:
    """The stock forward pass, which also adds the routers' loss, run on a model without a head."""
    headless = _Headless(model)
    out = model.nki_stock.forward(headless, **arguments)
    if not model.nki_keeps_logits:
        return type(out)(**{name: x for name, x in out.items() if name != "logits"})
    out["logits"] = _logits(model, headless.hidden)
    return out


class _Headless:
    hidden: Tensor

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty(0)

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Any:
        if shift_labels is None:
            shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        head, hidden = self._model.lm_head, self.hidden
        return linear_cross_entropy(
            *(hidden, head.weight, shift_labels.reshape(hidden.shape[:-1]).to(hidden.device)),
            bias=head.bias,
            ignore_index=ignore_index,
            softcap=softcap_of(self._model),
            reduction="mean" if num_items_in_batch is None else "sum",
            divisor=num_items_in_batch,
        )


def softcap_of(model: Any) -> float | None:
    return model.config.final_logit_softcapping if model.nki_caps_logits else None


def _logits(model: Any, hidden: Tensor) -> Tensor:
    head, cap, dtype = model.lm_head, softcap_of(model), autocast_dtype(hidden)
    inputs = hidden, head.weight, head.bias

    def make(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast(hidden.device.type, dtype, enabled=dtype != hidden.dtype):
            logits = linear(hidden, weight, bias)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    if getattr(head, "_is_fsdp_managed_module", False):  # Its weight is about to be freed.
        return make(*inputs)
    watches = [_watched(x) for x in (head.weight, head.bias) if x is not None]

    def make_later(*inputs: Any) -> Tensor:
        if not all(is_unchanged() for is_unchanged in watches):
            raise RuntimeError(
                "these logits were left for later, but lm_head has changed since: "
                "read them before it does"
            )
        return make(*inputs)

    logits = deferred(make_later, inputs, (*hidden.shape[:-1], len(head.weight)), dtype)
    _UNREAD[id(logits)] = logits
    _watch_optimizers()
    return logits


def _watched(weight: Tensor) -> Callable[[], bool]:
    """Tells if it is as it was. A step on `.data` changes no version, but shows at its edges."""
    state = weight._version, weight.dtype, weight.device
    has_floats = not (weight.is_meta or isinstance(weight, Quantized))
    edges = _edges(weight) if has_floats else None

    def is_unchanged() -> bool:
        if (weight._version, weight.dtype, weight.device) != state:
            return False
        if type(weight) is torch.nn.Parameter and not weight.untyped_storage().nbytes():
            return False
        return edges is None or edges.allclose(_edges(weight), 0, 0, equal_nan=True)

    return is_unchanged


def _edges(weight: Tensor) -> Tensor:
    """A copy of the first row and column. Reading a whole head would slow every step."""
    rows = torch.atleast_2d(weight.detach())
    return torch.cat([rows[:1].flatten(), rows[:, :1].flatten()])


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_compute_unread)


def _compute_unread(*step: Any) -> None:
    while _UNREAD:
        _, logits = _UNREAD.popitem()
        with contextlib.suppress(RuntimeError):  # Those that are lost say so when they are read.
            logits.computed()
