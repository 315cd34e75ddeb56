"""Giving the modules of known families our forward passes, by changing only their classes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from nki_kernels.torch import experts
from nki_kernels.torch.models import buckets, caches, decoder, loss, parallel
from nki_kernels.torch.models.families import FAMILIES
from nki_kernels.torch.models.plain import is_patched, stock_forward
from nki_kernels.torch.wrappers import home_of, switch_class

_ROLES = dict.fromkeys(("MoeBlock", "MoE", "GptOssMLP"), "sparse") | {"Router": "router"}
_ROLES |= {"RMSNorm": "norm", "MLP": "mlp", "Attention": "attention", "DecoderLayer": "layer"}
_ROLES |= {"ForCausalLM": "language model"}
_UNLIKE = {"DeepseekV3Attention"}


def switch_modules(model: nn.Module, pad_prompts: bool | None, keep_logits: bool | None) -> None:
    experts.switch_experts(model)
    options = {"nki_pads_prompts": pad_prompts, "nki_keeps_logits": keep_logits}
    module: Any
    for module in model.modules():
        parallel.note_split(module)
        is_model = isinstance(module, PreTrainedModel)
        generates = isinstance(module, GenerationMixin)
        is_ours = hasattr(type(module), "nki_stock")
        if not is_ours and (family_of(type(module)) or (generates and pad_prompts)):
            switch_class(module, _subclass(module.__class__))
        if generates and hasattr(module, "nki_stock"):
            vars(module).update({name: x for name, x in options.items() if x is not None})
        if is_model and _adopt_cache not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_adopt_cache, with_kwargs=True)


def _adopt_cache(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    caches.adopt(buckets.cache_among(kwargs))


def family_of(kind: type[nn.Module]) -> tuple[str, str] | None:
    """Its family and role, by whose `forward` it runs: a subclass or a patch may have its own."""
    if (forward := stock_forward(kind)) is None:
        return None
    family, name = home_of(forward)[2], forward.__qualname__.split(".")[0]
    if family not in FAMILIES or name in _UNLIKE:
        return None
    return next(((family, role) for end, role in _ROLES.items() if name.endswith(end)), None)


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    """It keeps the stock name, by which transformers, PEFT and FSDP know their modules."""
    family, role = family_of(stock) or ("", "other language model")
    ours: Any = {
        "norm": decoder.norm_forward,
        "mlp": decoder.mlp_forward,
        "attention": decoder.attention_module_forward,
        "layer": decoder.layer_forward,
        "router": experts.router_forward,
        "sparse": experts.sparse_forward,
    }.get(role)
    forward = _unless_patched(ours) if ours else _language_model_forward(stock)
    members = {"forward": forward, "nki_role": role, "nki_stock": stock, "__reduce_ex__": _reduced}
    members |= {"nki_pads_prompts": False, "nki_keeps_logits": True}
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock.__name__, (stock,), names | members | FAMILIES.get(family, {}))


def _reduced(module: Any, protocol: int) -> tuple:
    """For pickling and copying. A pickle names the stock class, and a function that changes it."""
    return _blank, (module.nki_stock,), module.__getstate__()


def _blank(stock: Any) -> nn.Module:
    return object.__new__(_subclass(stock))


def _unless_patched(ours: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = module.nki_stock.forward if is_patched(type(module)) else ours
        return chosen(module, *args, **kwargs)

    return forward


def _language_model_forward(stock: type[nn.Module]) -> Callable[..., Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)  # `generate` and the trainers read its signature.
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        as_dict = arguments.get("return_dict")
        arguments["return_dict"] = True
        run = functools.partial(_run_language_model, model)
        out = (
            buckets.on_padded(model, run, arguments) if model.nki_pads_prompts else run(**arguments)
        )
        return out if (model.config.return_dict if as_dict is None else as_dict) else out.to_tuple()

    return forward


def _run_language_model(model: Any, **arguments: Any) -> Any:
    if model.nki_role == "language model" and not is_patched(type(model)):
        if arguments.get("position_ids") is None:
            arguments["nki_unpacked"] = True  # which a compiled mask can't tell
        if loss.fuses(model, arguments):
            return loss.with_fused_loss(model, **arguments)
    return model.nki_stock.forward(model, **arguments)
