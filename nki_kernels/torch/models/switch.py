"""Giving the modules of known families our forward passes, by changing only their classes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from nki_kernels.torch import experts
from nki_kernels.torch.models import buckets, caches, decoder, loss, parallel
from nki_kernels.torch.wrappers import switch_class

_ROLES = dict.fromkeys(("MoeBlock", "MoE", "GptOssMLP"), "sparse") | {"Router": "router"}
_ROLES |= {"RMSNorm": "norm", "MLP": "mlp", "Attention": "attention", "DecoderLayer": "layer"}
_ROLES |= {"ForCausalLM": "language model"}
_GEMMA = {"nki_offset": 1.0, "nki_caps_logits": True}
_LLAMA = {"nki_offset": 0.0, "nki_caps_logits": False}
_LLAMA |= {"nki_has_window": True, "nki_has_softcap": False}
FAMILIES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "qwen2_moe", "deepseek_v3"), _LLAMA | {"nki_has_window": False}),
    **dict.fromkeys(("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"), _LLAMA),
    "gemma": _LLAMA | {"nki_offset": 1.0, "nki_has_window": False},
    "gemma2": _LLAMA | _GEMMA | {"nki_has_softcap": True},
    "gemma3": _LLAMA | _GEMMA,
}
"""How each differs. The rest shows in the parts that its modules have."""
_UNLIKE = {"DeepseekV3Attention"}


def switch_modules(model: nn.Module, pad_prompts: bool, keep_logits: bool) -> None:
    experts.switch_experts(model)
    module: Any
    for module in model.modules():
        parallel.note_split(module)
        is_model = isinstance(module, PreTrainedModel)
        generates = isinstance(module, GenerationMixin)
        if not hasattr(module, "nki_stock") and (_family(module) or (generates and pad_prompts)):
            switch_class(module, _subclass(module.__class__))
        if generates and hasattr(module, "nki_stock"):
            module.nki_pads_prompts, module.nki_keeps_logits = pad_prompts, keep_logits
        if is_model and _adopt_cache not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_adopt_cache, with_kwargs=True)


def _adopt_cache(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    caches.adopt(buckets.cache_among(kwargs))


def _family(module: nn.Module | type[nn.Module]) -> tuple[str, str] | None:
    """Its family and role, by whose `forward` it runs: a subclass may have its own."""
    forward = inspect.unwrap((module if isinstance(module, type) else type(module)).forward)
    path, name = forward.__module__.split("."), forward.__qualname__.split(".")[0]
    if path[:2] != ["transformers", "models"] or path[2] not in FAMILIES or name in _UNLIKE:
        return None
    return next(((path[2], role) for end, role in _ROLES.items() if name.endswith(end)), None)


@functools.cache
def _subclass(stock: Any) -> type[nn.Module]:
    """It keeps the stock name, by which transformers, PEFT and FSDP know their modules."""
    family, role = _family(stock) or ("", "other language model")
    forward = {
        "norm": decoder.norm_forward,
        "mlp": decoder.mlp_forward,
        "attention": decoder.attention_module_forward,
        "layer": decoder.layer_forward,
        "router": experts.router_forward,
        "sparse": experts.sparse_forward,
    }.get(role) or _language_model_forward(stock)
    members = {"forward": forward, "nki_role": role, "nki_stock": stock, "__reduce_ex__": _reduced}
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock.__name__, (stock,), names | members | FAMILIES.get(family, {}))


def _reduced(module: Any, protocol: int) -> tuple:
    """For pickling and copying. A pickle names the stock class, and a function that changes it."""
    return _blank, (module.nki_stock,), module.__getstate__()


def _blank(stock: Any) -> nn.Module:
    return object.__new__(_subclass(stock))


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
    if model.nki_role == "language model":
        if arguments.get("position_ids") is None:
            arguments["nki_unpacked"] = True  # which a compiled mask can't tell
        if loss.fuses(model, arguments):
            return loss.with_fused_loss(model, **arguments)
    return model.nki_stock.forward(model, **arguments)
