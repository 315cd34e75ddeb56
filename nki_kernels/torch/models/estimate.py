"""Modelled times and memory of a whole language model, from its config alone."""

import copy
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
)

from nki_kernels.runtime.settings import current
from nki_kernels.sharding.transfers import all_reduce_us
from nki_kernels.torch.models.buckets import cache_argument
from nki_kernels.torch.models.families import FAMILIES
from nki_kernels.torch.modules import use_kernels
from nki_kernels.torch.profiling import ModelProfile, profile
from nki_kernels.torch.quantized import Quantized
from nki_kernels.torch.quantizing import quantize_linears

MOST_LAYERS = 1024
FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FP8_METHODS = ("fp8", "fbgemm_fp8")
ADAM_BYTES = 8
"""Its two moments in float32, for each weight."""
_SIZES = ["hidden_size", "intermediate_size", "vocab_size", "head_dim"]
_SIZES += ["num_attention_heads", "num_key_value_heads"]
_SHARED = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_SPLITS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "columns")
_SPLITS |= {"o_proj": "rows", "down_proj": "rows"}


@dataclass(frozen=True)
class Step:
    """One forward pass, or one forward and backward, on one logical core."""

    tokens: int
    launches: ModelProfile
    collectives_us: float
    """Between the cores that share the model. They are not hidden behind the kernels."""
    kept_bytes: int
    """The cache after it, or what a forward pass saves for the backward pass."""

    @property
    def us(self) -> float:
        return self.launches.total_us + self.collectives_us

    @property
    def peak_share(self) -> float:
        """Of the tensor engines' time. A product that is computed twice counts twice."""
        chip, lnc, rows = current().chip, current().lnc, self.launches.rows
        busy = (x.count * x.report.flops / chip.peak_flops(x.report.dtype) for x in rows)
        return 1e6 * sum(busy) / lnc / self.us


def read_config(name: str) -> Any:
    """That of a causal language model: from a folder, a config.json, or Hugging Face's hub."""
    path = Path(name).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if path.is_file():
        config = _parsed(path)
    elif path.is_absolute() or name.startswith(".") or path.suffix == ".json":
        raise FileNotFoundError(f"{path} doesn't exist: give a model's folder, or its name")
    else:
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{name} is no folder, and its config didn't come from Hugging Face: "
                f"{str(error).splitlines()[0]}"
            ) from None
    text = config.get_text_config()
    decodes = getattr(text, "is_decoder", True) and not config.is_encoder_decoder
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or not decodes:
        raise ValueError(f"{name} is a {config.model_type} model: give a causal language model")
    if not 0 < text.num_hidden_layers <= MOST_LAYERS:
        raise ValueError(f"{name} has {text.num_hidden_layers} layers: give 1 to {MOST_LAYERS}")
    _check_sizes(name, text.to_dict())
    if stored := getattr(config, "quantization_config", None):
        text.quantization_config = stored
    return text


def most_positions(config: Any) -> int | None:
    """None where nothing ends them: a rotary model may be run past its training, as with YaRN."""
    if getattr(config, "rope_parameters", None):
        return None
    return getattr(config, "max_position_embeddings", None)


def _check_sizes(name: Any, fields: dict[str, Any]) -> None:
    for field in _SIZES:
        if isinstance(size := fields.get(field), int) and size < 1:
            raise ValueError(f"{name} has {field}={size}: it must be at least 1")
    heads, key_heads = (fields.get(f"num_{kind}_heads") for kind in ("attention", "key_value"))
    if isinstance(heads, int) and isinstance(key_heads, int) and heads % key_heads:
        raise ValueError(
            f"{name} has num_attention_heads={heads}, which is no multiple of its "
            f"num_key_value_heads={key_heads}"
        )


def _parsed(path: Path) -> Any:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if kind is None:
        raise ValueError(f"{path} has no model_type: give the config.json of a model")
    _check_sizes(path, fields)
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise ValueError(f"{path} has the model_type {kind!r}, which transformers doesn't know")
    try:
        return CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:  # Its checks raise classes of several libraries.
        raise ValueError(f"{path} is no {kind} config: {' '.join(str(error).split())}") from None


class Estimate:
    """One core's part of a model, on the meta device and switched by `use_kernels`."""

    def __init__(self, config: Any, weights: str = "bfloat16", ways: int = 1) -> None:
        self.ways, self.trains = ways, weights in FLOATS
        dtype = FLOATS.get(weights, torch.bfloat16)
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "these layers have code of their own")
            self.model: Any = _switched(_part_of(config, ways), dtype)
        if not self.trains:
            quantize_linears(self.model, weights, **_as_stored(config, weights, self.model))
        for name, module in self.model.named_modules() if ways > 1 else ():
            module.nki_split = _SPLITS.get(name.rpartition(".")[2])

    @property
    def weight_bytes(self) -> int:
        return sum(map(_nbytes, self.model.parameters()))

    @property
    def optimizer_bytes(self) -> int:
        """The gradients, and Adam's state."""
        return self.weight_bytes + ADAM_BYTES * sum(x.numel() for x in self.model.parameters())

    def cache_bytes(self, batch: int, tokens: int) -> int:
        """Of the keys, values and states of so many tokens, without the room a cache leaves."""
        total = 0
        for layer in self._filled(1, 1).layers:
            kept = min(tokens, getattr(layer, "sliding_window", tokens))
            held = (getattr(layer, name, None) for name in ("keys", "values"))
            total += batch * kept * sum(x.nbytes for x in held if x is not None)
            states = [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
            total += batch * sum(x.nbytes for x in tree_leaves(states) if x is not None)
        return total

    @torch.no_grad()
    def prefill(self, batch: int, tokens: int) -> Step:
        """A prompt into an empty cache, and the logits of its last token."""
        return self._step(batch, tokens, self._filled(batch, 0), self.cache_bytes(batch, tokens))

    @torch.no_grad()
    def decode(self, batch: int, length: int) -> Step:
        """The token that brings each sequence to this length."""
        cache = self._filled(batch, length - 1)
        return self._step(batch, 1, cache, self.cache_bytes(batch, length))

    def train(self, batch: int, tokens: int) -> Step:
        """The loss and all gradients, without an optimizer's step."""
        ids = _ids(batch, tokens)
        self.model.train()
        with profile() as launches:
            loss, saved = self._saving(lambda: self.model(ids, labels=ids, use_cache=False).loss)
            loss.backward()
        self.model.eval().zero_grad()
        return Step(batch * tokens, launches, 2 * self._collectives_us(batch * tokens), saved)

    def _step(self, batch: int, tokens: int, cache: Any, kept: int) -> Step:
        with profile() as launches:
            self._call(batch, tokens, cache)
        return Step(batch * tokens, launches, self._collectives_us(batch * tokens), kept)

    def _call(self, batch: int, tokens: int, cache: Any) -> None:
        last = {"logits_to_keep": 1} if self.model._supports_logits_to_keep() else {}
        options = last | cache_argument(self.model, cache)
        self.model.eval()(_ids(batch, tokens), use_cache=True, **options)

    @torch.no_grad()
    def _filled(self, batch: int, tokens: int) -> Any:
        cache = DynamicCache(config=self.model.config)
        if tokens:
            self._call(batch, tokens, cache)
        return cache

    def _saving(self, forward: Callable[[], Tensor]) -> tuple[Tensor, int]:
        storages = {}

        def note(x: Tensor) -> Tensor:
            storages[x.untyped_storage()._cdata] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = forward()
        for weight in self.model.parameters():
            storages.pop(weight.untyped_storage()._cdata, None)
        return loss, sum(storage.nbytes() for storage in storages.values())

    def _collectives_us(self, tokens: int) -> float:
        """Two all-reduces of the hidden states in each layer."""
        config, settings = self.model.config, current()
        nbytes = tokens * config.hidden_size * self.model.dtype.itemsize
        each = all_reduce_us(nbytes, self.ways, settings.chip, settings.lnc)
        return 2 * config.num_hidden_layers * each


def _switched(config: Any, dtype: torch.dtype) -> Any:
    try:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    except Exception as error:  # Whatever a model's own code makes of a wrong field.
        why = f"it knows no {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"transformers can't build this {config.model_type}: {why}") from None
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"a {config.model_type} model computes attention in code of its own, "
            "which doesn't run on the kernels"
        )
    for module in model.modules():  # Such angles read their positions, and no kernel makes them.
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"
    return use_kernels(model)


def _as_stored(config: Any, weights: str, model: Any) -> dict[str, Any]:
    """A checkpoint in fp8 may have scales of blocks, and keeps its last layer in 16 bits."""
    stored = getattr(config, "quantization_config", None)
    is_fp8 = isinstance(stored, dict) and stored.get("quant_method") in FP8_METHODS
    if not stored or not is_fp8 or weights == "int8":
        return {}
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module is head]
    return {"block": stored.get("weight_block_size"), "skip": names}


def _part_of(config: Any, ways: int) -> Any:
    """The config of one core's heads, inner columns and words."""
    part = copy.deepcopy(config)
    part.pad_token_id, part.return_dict = None, True
    vars(part).pop("quantization_config", None)
    if ways == 1:
        return part
    if config.model_type.removesuffix("_text") not in FAMILIES:
        raise ValueError(f"only these families are modelled in parts: {', '.join(FAMILIES)}")
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % ways or (key_heads % ways and ways % key_heads):
        raise ValueError(f"{heads} heads with {key_heads} key heads can't be split {ways} ways")
    part.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    part.num_attention_heads, part.num_key_value_heads = heads // ways, max(key_heads // ways, 1)
    for name in ("vocab_size", *_SHARED):
        if getattr(config, name, None):
            setattr(part, name, -(-getattr(config, name) // ways))
    return part


def _ids(batch: int, tokens: int) -> Tensor:
    return torch.empty((batch, tokens), dtype=torch.int64, device="meta")


def _nbytes(weight: nn.Parameter) -> int:
    parts = (weight.codes, weight.scales) if isinstance(weight, Quantized) else (weight,)
    return sum(x.nbytes for x in parts)
