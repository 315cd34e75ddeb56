"""`pad_prompts=True` changes which kernels are compiled, and nothing that a caller sees."""

import pytest
import torch
import transformers

import nki_kernels.torch as nkt
from nki_kernels.torch.models import buckets
from tests.models.helpers import (
    assert_same_training_step,
    batch,
    generate,
    labelled,
    stock_model,
    twins,
)
from tests.torch.helpers import assert_close

PADDED, slow = {"pad_prompts": True}, pytest.mark.slow


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "SMALLEST_BUCKET", 8)


def test_buckets_add_at_most_a_half():
    assert sorted({buckets.bucket(n) for n in range(1, 1025)}) == [128, 256, 384, 512, 768, 1024]
    assert all(n <= buckets.bucket(n) <= 1.5 * n for n in range(256, 70_000, 37))


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(x, marks=slow) for x in ("gemma2", "gpt2"))]
)
def test_generation(kind, cache):
    models = twins(kind, switch=PADDED)
    options = {"cache_implementation": cache} | ({"max_cache_len": 20} if cache == "static" else {})
    with nkt.profile() as launches:
        found, expected = (generate(x, batch(11), 2, **options) for x in models)
    assert_close(found, expected)
    if (kind, cache) != ("gemma2", "static"):
        assert launches.rows[0].shapes[0] == (2, 16, 32)


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("kind", ["llama", pytest.param("mixtral", marks=slow)])
def test_training(kind):
    inputs = labelled(6) | {"output_hidden_states": True, "output_router_logits": kind != "llama"}
    model, stock = twins(kind, switch=PADDED)
    assert_same_training_step(model, stock, inputs)
    found, expected = model(**inputs), stock(**inputs)
    assert_close(found.logits, expected.logits)
    assert_close(found.hidden_states[-1], expected.hidden_states[-1])
    assert found.past_key_values.get_seq_length() == 6


@pytest.mark.usefixtures("small_buckets")
def test_packed_samples():
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}]) | {"use_cache": False}
    assert_close(*(each(**inputs).logits for each in twins("llama", switch=PADDED)))


@pytest.mark.usefixtures("small_buckets")
def test_a_call_whose_tokens_see_later_ones_is_not_padded():
    ids = batch(4)["input_ids"]
    assert_close(*(each(ids, is_causal=False).logits for each in twins("llama", switch=PADDED)))


@pytest.mark.usefixtures("small_buckets")
def test_a_hook_sees_no_padding():
    model, shapes = twins("llama", switch=PADDED)[0], []
    model.model.layers[0].register_forward_hook(lambda _, args, out: shapes.append(out.shape))
    model(batch(4)["input_ids"])
    assert shapes == [(2, 4, 32)]


def test_lengths_of_one_bucket_share_their_kernels():
    model, counts = twins("llama", switch=PADDED)[0].to("meta"), []
    for lengths in ([130], [130, 131, 200, 256]):
        with torch.no_grad(), nkt.profile() as launches:
            for length in lengths:
                model(torch.ones(1, length, dtype=torch.int64, device="meta"))
        counts.append(launches.distinct)
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "needs a causal language model"),
        (lambda: stock_model("t5", transformers.AutoModelForSeq2SeqLM), "has an encoder"),
        (
            lambda: stock_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            "depend on the length",
        ),
    ],
)
def test_a_model_that_would_notice_is_refused_and_left_alone(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        nkt.use_kernels(model, pad_prompts=True)
    assert not any(isinstance(x, nkt.Linear) for x in model.modules())


@pytest.mark.usefixtures("small_buckets")
@torch.no_grad()
def test_a_later_chunk_with_router_logits_sees_the_cache():
    def second_chunk(model):
        first, second = batch(38)["input_ids"].split([20, 18], dim=1)
        cache = model(first, use_cache=True).past_key_values
        return model(second, past_key_values=cache, output_router_logits=True).logits

    assert_close(*map(second_chunk, twins("mixtral", switch=PADDED)))


@pytest.mark.usefixtures("small_buckets")
@torch.no_grad()
def test_a_hook_on_all_modules_sees_no_padding():
    model, lengths = twins("llama", switch=PADDED)[0], set()

    def watch(module, inputs):
        if module is model.model.embed_tokens:
            lengths.add(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        model(**batch(12))
    assert lengths == {12}
