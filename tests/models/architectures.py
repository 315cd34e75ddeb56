"""A tiny model of any architecture of transformers, and inputs for it."""

import dataclasses
import inspect

import torch
import transformers

from tests.models.helpers import batch, perturbed
from tests.torch.helpers import random_tensors

IMAGE_TOKEN = 60
_NAMES = {
    1: "num_hidden_layers n_layer num_layers encoder_layers decoder_layers num_decoder_layers depth"
    " encoder_num_hidden_layers decoder_num_hidden_layers n_group topk_group o_groups",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok",
    4: "num_attention_heads n_head num_heads encoder_attention_heads decoder_attention_heads"
    " encoder_num_attention_heads decoder_num_attention_heads num_experts num_local_experts"
    " n_routed_experts index_n_heads index_topk attention_chunk_size hidden_size_per_layer_input"
    " patch_size",
    5: "sliding_window",
    8: "head_dim global_head_dim d_kv rotary_dim kv_lora_rank q_lora_rank v_head_dim"
    " qk_nope_head_dim qk_rope_head_dim num_mel_bins local_attention image_size",
    16: "index_head_dim",
    24: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"
    " moe_intermediate_size intermediate_size_mlp",
    32: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim projection_dim",
    64: "vocab_size vocab_size_per_layer_input",
    0.2: "initializer_range init_std",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
"""By the many names that configs have for them."""
TOKENS = {"pad": 0, "bos": 1, "decoder": 1, "eos": 2, "image": IMAGE_TOKEN}


def _shrunk(kind, changes):
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    options = {name: SIZES[name] for name in defaults if name in SIZES}
    for name in defaults:
        if name.endswith(("token_id", "token_index")):
            options[name] = TOKENS.get(name.split("_")[0], 63)
    for name, part in kind.sub_configs.items():
        if (default := getattr(kind(), name)) is not None:
            named = {"model_type": default.model_type} if part is transformers.AutoConfig else {}
            options[name] = _shrunk(type(default), changes.get(name, {})) | named
    return options | {name: x for name, x in changes.items() if name not in kind.sub_configs}


def tiny_model(kind, family, **changes):
    """On eager attention. `family` is the name of the class that builds it."""
    config = transformers.CONFIG_MAPPING[kind]
    family = getattr(transformers, family)
    build = getattr(family, "from_config", None) or family._from_config
    torch.manual_seed(0)
    return perturbed(build(config(**_shrunk(config, changes)), attn_implementation="eager").eval())


def inputs_for(model, length=7, padding=2):
    """Two samples. The second has `padding` tokens less, on the side where this model has them."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    inputs = batch(length, padding)
    if config.is_encoder_decoder or not model.can_generate():
        inputs = {name: x.flip(1) for name, x in inputs.items()}
    if "input_ids" not in takes:
        return _signal(config, model.main_input_name, inputs["attention_mask"])
    if "pixel_values" in takes:
        inputs |= _images(config, takes, inputs["input_ids"])
    return inputs


def _signal(config, name, real):
    if name == "pixel_values":
        return {name: random_tensors((2, 3, 8, 8))[0]}
    if name == "input_values":
        real = real.repeat_interleave(320, 1)
        return {name: random_tensors(real.shape)[0], "attention_mask": real}
    if config.model_type == "whisper":
        return {name: random_tensors((2, 8, 2 * config.max_source_positions))[0]}
    real = real.repeat_interleave(4, 1)
    return {name: random_tensors((*real.shape, 80))[0], "attention_mask": real}


def _images(config, takes, tokens):
    """One of four patches for each sample, and its tokens in the prompt."""
    inputs = {"pixel_values": random_tensors((2, 3, 8, 8))[0]}
    if not hasattr(config, "image_token_id"):
        return inputs
    merged = "image_grid_thw" in takes
    if merged:
        inputs = {"pixel_values": random_tensors((8, 96))[0]}
        inputs["image_grid_thw"] = torch.tensor([[1, 2, 2]] * 2)
    inputs["input_ids"] = tokens.clone()
    inputs["input_ids"][:, 2 : 3 if merged else 6] = IMAGE_TOKEN
    for name in {"token_type_ids", "mm_token_type_ids"} & takes.keys():
        inputs[name] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    return inputs
