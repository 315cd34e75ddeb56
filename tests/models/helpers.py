"""Tiny models of transformers, each on the kernels and on PyTorch's eager attention."""

import copy
from collections import Counter

import torch
import transformers

import nki_kernels.torch as nkt
from tests.torch.helpers import assert_close

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 4, "initializer_range": 0.2}
DECODER = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ALTERNATING = {"num_hidden_layers": 2, "sliding_window": 5}
ALTERNATING["layer_types"] = ["sliding_attention", "full_attention"]
OPTIONS = {
    "gpt2": {**SIZES, "bos_token_id": 0, "eos_token_id": 0},
    "llama": DECODER,
    "qwen2": DECODER,
    "olmo2": {**DECODER, "eos_token_id": 0},
    "phimoe": {**DECODER, "num_local_experts": 3, "sliding_window": 5},
    "qwen3": DECODER,
    "gemma": DECODER,
    "gemma3_text": {**DECODER, **ALTERNATING, "final_logit_softcapping": 2.0},
    "mixtral": {**DECODER, "num_local_experts": 3, "num_experts_per_tok": 2},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "deepseek_v3": {
        **SIZES,
        **{"intermediate_size": 24, "moe_intermediate_size": 16, "num_key_value_heads": 4},
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
        **{"kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 0},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    },
    "mistral": {**DECODER, "sliding_window": 5},
    "gemma2": {
        **DECODER,
        "sliding_window": 5,
        "attn_logit_softcapping": 0.1,
        "num_hidden_layers": 2,
    },
    "gpt_oss": {**DECODER, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gemma4_text": {
        **DECODER,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 50,
        "hidden_size_per_layer_input": 4,
    },
    "llama4_text": {
        **DECODER,
        "attention_chunk_size": 4,
        "intermediate_size_mlp": 24,
        "moe_layers": [],
    },
    "bert": {**SIZES, "intermediate_size": 24},
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 24, "num_heads": 4, "num_layers": 1},
    "bigbird_pegasus": {"vocab_size": 50, "d_model": 32, "decoder_layers": 1, "init_std": 0.2},
    "vit": {**SIZES, "intermediate_size": 24, "image_size": 16, "patch_size": 4},
}


def stock_model(kind, family=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    options = {"num_hidden_layers": 1, **OPTIONS[kind], **changes}
    config = transformers.AutoConfig.for_model(kind, **options)
    return perturbed(family.from_config(config, attn_implementation="eager").eval())


def perturbed(model):
    """Norms and biases start as ones and zeros, which would hide their absence."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def twins(kind, family=transformers.AutoModelForCausalLM, switch=None, **changes):
    stock = stock_model(kind, family, **changes)
    return nkt.use_kernels(copy.deepcopy(stock), **switch or {}), stock


def batch(length=12, padding=4):
    tokens = torch.randint(3, 50, (2, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) >= torch.tensor([[0], [padding]])
    return {"input_ids": tokens, "attention_mask": real.long()}


def generate(model, inputs, count=4, **options):
    """The logits of each new token."""
    options |= {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    out = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(out.logits)


def assert_same_gradients(model, stock, inputs):
    real = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    found, expected = (each(**inputs)[0][real] for each in (model, stock))
    assert_close(found, expected)
    for out in (found, expected):
        out.sin().sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-3)


def launched(launches):
    """How often each op ran."""
    counts = Counter()
    for row in launches.rows:
        counts[row.op] += row.count
    return counts


def assert_same_training_step(model, stock, inputs):
    losses = [each(**inputs).loss for each in (model, stock)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_grads(model, stock)


def assert_same_grads(model, stock):
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-4)


def labelled(length=12, padding=0):
    inputs = batch(length, padding)
    real = inputs["attention_mask"].bool()
    return inputs | {"labels": inputs["input_ids"].where(real & real.roll(1, 1), -100)}
