"""Many architectures, in every way of generating, give what eager attention gives.

transformers chooses masks and shortcuts by the name of the attention, each model in its own way.
"""

import copy
import functools
import itertools

import pytest
import torch

import nki_kernels.torch as nkt
from tests.models.architectures import inputs_for, tiny_model
from tests.models.helpers import launched

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:these layers have code")

MIXED = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4}
DECODERS = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "opt": {},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "falcon": {"alibi": True},
    "phi3": {},
    "cohere2": MIXED,
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": MIXED["layer_types"] * 2,
    },
    "gpt_oss": MIXED,  # sinks
    "llama4_text": {"moe_layers": []},  # chunks
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT,  # a mask of the best keys
    "diffllama": {},  # works on the values that the cache returns
    "doge": {},  # a learned mask
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
ENCODER_DECODERS = {
    "t5": {"decoder_start_token_id": 1},
    "bart": {},
    "t5gemma": {},
    "pegasus_x": {"block_size": 4, "num_global_tokens": 2},  # Only its mask says that it is causal.
}
SPEECH = {"whisper": {"max_source_positions": 6, "begin_suppress_tokens": None}}
SPEECH["speech_to_text"] = {"conv_channels": 8}
MULTIMODAL = {
    "llava": {"vision_feature_layer": -1},
    "gemma3": {"mm_tokens_per_image": 4, "text_config": MIXED},  # An image sees all of itself.
    "paligemma": {},  # and here all of the prompt
    "qwen2_vl": {
        "text_config": {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
    },
}
GENERATORS = {
    kind: (family, changes)
    for family, kinds in {
        "AutoModelForCausalLM": DECODERS,
        "AutoModelForSeq2SeqLM": ENCODER_DECODERS,
        "AutoModelForSpeechSeq2Seq": SPEECH,
        "AutoModelForImageTextToText": MULTIMODAL,
    }.items()
    for kind, changes in kinds.items()
}
ENCODERS = {
    **{kind: ("AutoModel", {}) for kind in ("bert", "vit", "dinov2", "clip", "siglip")},
    "aimv2": ("AutoModel", {}),  # Only its mask says that its text is causal.
    **{kind: ("AutoModel", {}) for kind in ("splinter", "markuplm", "layoutlm")},  # no `is_causal`
    "clap_text_model": ("ClapTextModel", {}),
    "modernbert": ("AutoModel", MIXED),  # a window on both sides
    "beit": ("AutoModel", {"use_relative_position_bias": True}),
    "wav2vec2": ("AutoModel", {"conv_dim": [8] * 7}),
}


@functools.lru_cache(1)
def twins(kind):
    family, changes = (GENERATORS | ENCODERS)[kind]
    stock = tiny_model(kind, family, **changes)
    return nkt.use_kernels(copy.deepcopy(stock)), stock


def generated(model, inputs, count=3, **options):
    torch.manual_seed(0)
    options |= {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)


def one_sample(model):
    """With repeats, for prompt lookup to find."""
    inputs = inputs_for(model, length=9, padding=0)
    if "input_ids" in inputs:
        inputs["input_ids"][:, -1] = inputs["input_ids"][:, -3]
    return {name: x[: len(x) // 2] for name, x in inputs.items()}


def assisted(model):
    """The assistant's drafts are partly wrong, so both caches are cropped."""
    assistant = copy.deepcopy(model)
    assistant.get_output_embeddings().weight.data[::2] *= 0.5
    assistant.generation_config.assistant_confidence_threshold = 0.0
    return generated(model, one_sample(model), 4, assistant_model=assistant)


def continued(model):
    """A second turn of a chat, from the first one's cache."""
    inputs = inputs_for(model)
    first = generated(model, inputs, 2)
    tokens = torch.cat([first.sequences, torch.tensor([[7, 8], [9, 10]])], dim=1)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    else:
        real = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
        inputs = {"input_ids": tokens, "attention_mask": real}
    return generated(model, inputs, 2, past_key_values=first.past_key_values)


def padded(**options):
    return lambda model: generated(model, inputs_for(model), **options)


WAYS = {
    "greedy": lambda model: generated(model, inputs_for(model, padding=0)),
    "padded": padded(),
    "sampling": padded(do_sample=True, count=2),
    "beams": padded(num_beams=2),
    "static": padded(cache_implementation="static"),
    "no cache": padded(use_cache=False, count=2),
    "chunks": padded(prefill_chunk_size=4, count=2),
    "lookup": lambda model: generated(model, one_sample(model), prompt_lookup_num_tokens=2),
    "assisted": assisted,
    "continued": continued,
}
NOT_IN_STOCK = {("falcon", "static"), ("whisper", "chunks")}
QUICK = {("phi3", "lookup"), ("bart", "padded"), ("splinter", 0)}


def cases(pairs):
    return [pytest.param(*x, marks=() if x in QUICK else pytest.mark.slow) for x in pairs]


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("kind", "way"), cases(x for x in itertools.product(GENERATORS, WAYS) if x not in NOT_IN_STOCK)
)
def test_generation(kind, way):
    model, stock = twins(kind)
    assert model.config._attn_implementation == "nki"
    expected = WAYS[way](stock)
    found = WAYS[way](model)
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_alike(torch.stack(found.logits), torch.stack(expected.logits))


@pytest.mark.parametrize(("kind", "padding"), cases(itertools.product(ENCODERS, (0, 2))))
@torch.no_grad()
def test_encoders(kind, padding):
    model, stock = twins(kind)
    inputs = inputs_for(stock, padding=padding)
    with nkt.profile() as launches:
        assert_alike(model(**inputs)[0], stock(**inputs)[0])
    assert launched(launches)["attention"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bloom", "mpt", "xglm"])
def test_attention_code_of_a_models_own_is_refused(kind):
    with pytest.raises(ValueError, match="computes attention in code of its own"):
        nkt.use_kernels(tiny_model(kind, "AutoModelForCausalLM"))
