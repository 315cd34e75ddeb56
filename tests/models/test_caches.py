"""Caches are written in place, and hold and give what stock's do."""

import copy

import pytest
import torch
import transformers

import nki_kernels.torch as nkt
from nki_kernels.torch.models import buckets, caches
from nki_kernels.torch.models.attention import attention_forward
from nki_kernels.torch.models.estimate import Estimate
from tests.models.helpers import batch, generate, launched, stock_model, twins
from tests.torch.helpers import assert_close, plain_attention, random_tensors

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
slow = pytest.mark.slow


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "SMALLEST_BUCKET", 4)


def new_cache(model, static):
    if static:
        return transformers.StaticCache(model.config, max_cache_len=24)
    return transformers.DynamicCache(config=model.config)


@torch.no_grad()
def in_steps(model, cache, inputs, stops):
    logits = []
    for start, stop in zip([0, *stops], stops, strict=False):
        tokens, real = inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop]
        logits.append(model(tokens, attention_mask=real, past_key_values=cache).logits)
    return torch.cat(logits, dim=1)[inputs["attention_mask"][:, : stops[-1]].bool()]


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("holes", [pytest.param(False, marks=slow), True])
@pytest.mark.parametrize("kind", ["mistral", "gpt2", pytest.param("llama", marks=slow)])
def test_prompts_chunks_drafts_and_single_tokens(kind, holes, static):
    inputs = batch(24, 2)
    inputs["attention_mask"][0, 4] = not holes
    stops = [3, 4, 5, 6, 7, 9]
    assert_close(*(in_steps(x, new_cache(x, static), inputs, stops) for x in twins(kind)))


@slow
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_a_long_chunk_after_a_prompt(kind, static):
    inputs = batch(24, 2)
    assert_close(*(in_steps(x, new_cache(x, static), inputs, [5, 23, 24]) for x in twins(kind)))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_a_step_copies_no_cache(kind, static):
    model = twins(kind, **{"sliding_window": 200} if kind == "mistral" else {})[0].to("meta")
    with torch.no_grad(), nkt.profile():
        cache = transformers.StaticCache(model.config, 500) if static else new_cache(model, False)
        ids = torch.ones(1, 300, dtype=torch.int64, device="meta")
        for _ in range(2):
            model(ids[:, : 1 if cache.is_initialized else None], past_key_values=cache)
        with nkt.profile() as step:
            model(ids[:, :1], past_key_values=cache)
    assert launched(step)["decode_attention"] == 1
    copies = [x for x in step.pytorch if x.kind == "copy" and x.nbytes / x.count > 2000]
    assert copies == []


@torch.no_grad()
def test_a_cache_can_be_copied_cropped_and_handed_to_stock():
    model, stock = twins("llama")
    ids, both = batch(8)["input_ids"], [new_cache(model, False) for _ in range(2)]
    for each, cache in zip((model, stock), both, strict=True):
        each(ids[:, :6], past_key_values=cache)
    saved = copy.deepcopy(both)
    for each, cache in zip((model, stock), both, strict=True):
        cache.crop(-2)
        each(ids[:, 6:], past_key_values=cache)
        cache.batch_select_indices(torch.tensor([1, 1]))
    for pair in (both, saved):
        assert_close(*(cache.layers[0].values for cache in pair))
        assert_close(*(stock(ids[:, :1], past_key_values=cache).logits for cache in pair))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tokens_after_a_crop_overwrite_only_what_nobody_holds(mode):
    (model, _), ids = twins("llama"), batch(4)["input_ids"]
    with mode():
        cache = model(ids).past_key_values
        address = cache.layers[0].keys.data_ptr()
        cache.crop(-2)
        model(ids[:, :1], past_key_values=cache)
        assert cache.layers[0].keys.data_ptr() == address

        held = cache.layers[0].keys[:, :, 1:]
        before = held.clone()
        cache.crop(-1)
        model(ids[:, 1:2], past_key_values=cache)
    assert torch.equal(held, before)


@torch.no_grad()
def test_saved_keys_load_as_plain_tensors(tmp_path):
    model, _ = twins("llama")
    keys = model(batch(4)["input_ids"]).past_key_values.layers[0].keys
    torch.save(keys, tmp_path / "keys.pt")
    assert torch.equal(torch.load(tmp_path / "keys.pt", weights_only=True), keys)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_a_cache_of_mixed_dtypes(kind):
    """Under autocast, RoPE leaves the keys in float32. And a cache may be from before it."""
    logits, ids = [], batch(6)["input_ids"]
    for model in twins(kind):
        cache = new_cache(model, False)
        with torch.autocast("cpu", torch.bfloat16, enabled=kind != "llama"):
            model(ids[:, :4], past_key_values=cache)
        with torch.autocast("cpu", torch.bfloat16):
            logits.append(model(ids[:, 4:5], past_key_values=cache).logits)
    assert_close(*logits)


@torch.no_grad()
def test_values_that_a_model_has_worked_on_stay_beside_their_keys():
    """As DiffLlama's are. The window has left dropped keys at the start of the store."""
    cache = transformers.DynamicCache(config=stock_model("mistral").config)
    caches.adopt(cache)
    q, k, v = random_tensors((1, 1, 1, 8), (1, 1, 9, 8), (1, 1, 9, 8))
    cache.update(k[:, :, :8], v[:, :, :8], 0)
    keys, values = cache.update(k[:, :, 8:], v[:, :, 8:], 0)
    out, _ = attention_forward(None, q, keys, 2 * values, None)
    assert_close(out, plain_attention(q, k[:, :, 4:], 2 * v[:, :, 4:])[0])


def test_gradients_reach_back_through_a_cache():
    grads, ids = [], batch(5)["input_ids"]
    for model in twins("llama"):
        cache = model(ids[:, :4]).past_key_values
        model(ids[:, 4:], past_key_values=cache).logits.sin().sum().backward()
        grads.append(model.model.embed_tokens.weight.grad)
    assert_close(*grads)


def test_a_full_static_cache_is_an_error_and_keeps_its_length():
    model, _ = twins("llama")
    cache = transformers.StaticCache(model.config, max_cache_len=4)
    with torch.no_grad():
        model(batch(3)["input_ids"], past_key_values=cache)
        with pytest.raises(ValueError, match="positions"):
            model(batch(2)["input_ids"], past_key_values=cache)
    assert cache.get_seq_length() == 3


@slow
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_compiled_steps_on_a_static_cache(kind, compile_whole):
    model, stock = twins(kind)
    inputs, stops = batch(24, 2), [3, 4, 22, 23]
    inputs["attention_mask"][0, 1] = 0
    compiled = compile_whole(model)
    cache = new_cache(model, True)
    cache.early_initialization(2, 2 if kind != "gpt2" else 4, 8, torch.float32, "cpu")
    expected = in_steps(stock, new_cache(stock, True), inputs, stops)
    assert_close(in_steps(compiled, cache, inputs, stops), expected)


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(x, marks=slow) for x in ("gemma2", "gpt2", "phimoe"))]
)
def test_generate_batch(kind):
    """PhiMoE has a window, and doesn't pass it to its attention."""
    model, stock = twins(kind)
    prompts = [[5, 6, 7], [*range(8, 17)], [9, 10]]
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=16, max_batch_tokens=8)
    with nkt.profile() as launches:
        results = model.generate_batch(prompts, settings, sizes, progress_bar=False)
    assert launched(launches)["varlen_attention"]
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = generate(stock, {"input_ids": torch.tensor([prompt])}, count=3).argmax(-1)
        assert result.generated_tokens == expected.flatten().tolist()


def test_the_states_of_recurrent_layers_count_as_cache():
    config = transformers.Qwen3NextConfig(num_hidden_layers=4, num_experts=4, num_experts_per_tok=2)
    state = 4 * config.linear_num_value_heads * config.linear_key_head_dim**2
    assert Estimate(config).cache_bytes(5, 1) > 5 * 3 * state
