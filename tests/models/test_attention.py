"""Small transformers models give the same results with attn_implementation="nki"."""

import copy

import pytest
import torch
import transformers

import nki_kernels.torch as nkt
from nki_kernels.torch.models import masks
from nki_kernels.torch.models.deferred import Deferred
from tests.models.helpers import assert_same_gradients, batch, generate, twins
from tests.torch.helpers import (
    assert_close,
    assert_only_kernels,
    assert_same_function,
    assert_succeeded,
    plain_attention,
    python,
    random_tensors,
)


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss"])
def test_cached_generation(kind, padding):
    model, stock = twins(kind)
    assert_close(generate(model, batch(padding=padding)), generate(stock, batch(padding=padding)))


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_static_cache(kind, padding):
    model, stock = twins(kind)
    inputs = batch(4, padding // 2)
    assert_close(generate(model, inputs, cache_implementation="static"), generate(stock, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2", "t5"])
def test_beam_search(kind, cache, side):
    family = "AutoModelForSeq2SeqLM" if kind == "t5" else "AutoModelForCausalLM"
    inputs = {name: x if side == "left" else x.flip(1) for name, x in batch().items()}
    options = {"num_beams": 2, "cache_implementation": cache, "decoder_start_token_id": 0}
    with torch.inference_mode():
        models = twins(kind, getattr(transformers, family))
        assert_close(*(generate(model, inputs, **options) for model in models))


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("step", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_growing_cache_needs_one_kernel_for_each_bucket(step, padding):
    inputs, logits = batch(121 + 5 * step + 6, padding), []
    for model in twins("llama")[::-1]:
        cache = transformers.DynamicCache()
        stops = range(121, inputs["input_ids"].shape[1] + 1, step)
        with torch.no_grad(), nkt.profile() as launches:
            for start, stop in zip([0, *stops], stops, strict=False):
                tokens, real = (
                    inputs["input_ids"][:, start:stop],
                    inputs["attention_mask"][:, :stop],
                )
                out = model(tokens, attention_mask=real, past_key_values=cache)
        logits.append(out.logits)
    assert_close(logits[1], logits[0])
    # One for the prompt, one for up to 128 keys and one for up to 256.
    assert len([row for row in launches.rows if "attention" in row.op]) == 3


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "gpt_oss", "bert"])
def test_padded_batches_in_values_and_gradients(kind):
    assert_same_gradients(*twins(kind, transformers.AutoModel), batch())


def test_position_bias_and_cross_attention():
    inputs = batch()
    inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_same_gradients(*twins("t5", transformers.AutoModel), inputs)


@pytest.mark.slow
def test_images():
    (pixels,) = random_tensors((2, 3, 16, 16))
    assert_same_gradients(*twins("vit", transformers.AutoModel), {"pixel_values": pixels})


def test_kernels_add_a_position_bias_to_an_additive_mask_and_share_learned_queries():
    nkt.register_attention()
    forward = transformers.AttentionInterface()["nki"]

    def attend(q, k, v, mask, bias):
        return forward(None, q, k, v, mask, is_causal=False, position_bias=bias)[0].transpose(1, 2)

    tensors = random_tensors((1, 3, 5, 8), *[(2, 3, 6, 8)] * 2, (2, 1, 1, 6), (1, 3, 5, 6))
    assert_same_function(attend, lambda *x: plain_attention(*x[:3], bias=x[3] + x[4])[0], tensors)
    assert_only_kernels(attend, tensors)


def test_packed_sequences_do_not_see_each_other():
    positions = torch.tensor([[*range(5), *range(7)]])
    inputs = {"input_ids": batch()["input_ids"], "position_ids": positions, "use_cache": False}
    assert_same_gradients(*twins("llama"), inputs)


@pytest.mark.parametrize(
    ("length", "kept", "static"),
    [
        (3, 2, False),
        (3, 1, True),
        pytest.param(3, 2, True, marks=pytest.mark.slow),
        pytest.param(3, 1, False, marks=pytest.mark.slow),
        pytest.param(9, 4, False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_layers_that_keep_only_the_last_queries(length, kept, static):
    logits = []
    for model in twins("gemma4_text"):
        cache = transformers.StaticCache(model.config, max_cache_len=4) if static else None
        with torch.no_grad():
            out = model(batch(length)["input_ids"], past_key_values=cache, logits_to_keep=kept)
        logits.append(out.logits)
    assert_close(*logits)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "llama"])
def test_prompt_lookup(kind):
    inputs = {"input_ids": torch.tensor([[5, 6, 5]])}
    assert_close(*(generate(model, inputs, prompt_lookup_num_tokens=1) for model in twins(kind)))


SAMPLES = [[5, 6], [7, 8, 9, 10, 11, 12], [13], [14, 15]]
PACKINGS = {
    "bounds": {"return_flash_attn_kwargs": True},
    "positions": {},
    "ids": {"return_seq_idx": True},
}


def packed(how="bounds", samples=SAMPLES):
    collate = transformers.DataCollatorWithFlattening(**PACKINGS[how])
    inputs = collate([{"input_ids": sample} for sample in samples])
    return {name: value for name, value in inputs.items() if name != "labels"}


def one_by_one(model, samples=SAMPLES):
    return torch.cat([model(torch.tensor([sample]))[0] for sample in samples], dim=1)


@pytest.mark.parametrize(
    ("kind", "how"),
    [("llama", how) for how in PACKINGS]
    + [("mistral", "positions"), ("bert", "bounds")]
    + [pytest.param(kind, "bounds", marks=pytest.mark.slow) for kind in ("gpt2", "gpt_oss")],
)
def test_a_collators_samples_come_out_as_they_do_alone(kind, how):
    model, stock = twins(kind, transformers.AutoModel)
    found, expected = model(**packed(how))[0], one_by_one(stock)
    assert_close(found, expected)
    weights = [each.get_input_embeddings().weight for each in (model, stock)]
    assert_close(*torch.autograd.grad([found.sin().sum(), expected.sin().sum()], weights))


@pytest.mark.slow
@pytest.mark.parametrize("how", PACKINGS)
@pytest.mark.parametrize("kept", [0, 1, 4])
@pytest.mark.parametrize("samples", [SAMPLES, [[5, 6], [7, 8]]], ids=["windowed", "short"])
def test_packed_samples_in_layers_that_keep_only_the_last_queries(how, kept, samples):
    model, stock = twins("gemma4_text")
    with torch.inference_mode():
        found = model(**packed(how, samples), logits_to_keep=kept).logits
    assert_close(found, one_by_one(stock, samples)[:, -kept:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "use_cache"), [("bounds", True), ("positions", True), ("positions", False)]
)
def test_packed_samples_compile_as_one_graph(how, use_cache, compile_whole):
    model, stock = twins("llama")
    compiled, inputs = compile_whole(model), packed(how) | {"use_cache": use_cache}
    assert_close(compiled(**inputs).logits, one_by_one(stock))
    if how == "positions":
        inputs["position_ids"] = torch.arange(11)[None]
        assert_close(compiled(**inputs).logits, stock(**inputs).logits)


def test_chunked_attention_packs_only_without_a_cache():
    model, stock = twins("llama4_text")
    assert_close(model(**packed(), use_cache=False).logits, one_by_one(stock))
    with pytest.raises(ValueError, match="use_cache=False"):
        model(**packed())


def test_bounds_count_through_the_rows_of_a_batch():
    model, stock = twins("llama")
    samples = [[5, 6], [7], [8, 9, 10]]
    inputs = packed(samples=samples)
    inputs |= {name: inputs[name].view(2, 3) for name in ("input_ids", "position_ids")}
    assert_close(model(**inputs).logits.view(1, 6, -1), one_by_one(stock, samples))


@pytest.mark.parametrize(
    ("of_queries", "of_keys"),
    [([0, 3, 5], None), ([0, 2, 6], None), ([0, 4, 3, 6], None), ([0, 3, 6], [0, 2, 6])],
)
def test_bounds_that_do_not_divide_the_rows_are_refused(of_queries, of_keys):
    bounds = {"cu_seq_lens_q": of_queries, "cu_seq_lens_k": of_keys or of_queries}
    with pytest.raises(ValueError, match="2 x 3 keys into whole samples"):
        twins("llama")[0](batch(3)["input_ids"], **{n: torch.tensor(x) for n, x in bounds.items()})


def test_positions_that_restart_under_a_mask_or_that_skip_are_no_packing():
    model, stock = twins("llama")
    tokens = batch(4)["input_ids"][:1]
    for positions, mask in [
        ([0, 1, 0, 2], torch.tensor([[1, 1, 0, 1]])),
        ([0, 1, 0, 1], torch.zeros(1, 1, 4, 4)),
        ([0, 1, 7, 8], None),
    ]:
        inputs = {"position_ids": torch.tensor([positions]), "attention_mask": mask}
        assert_close(model(tokens, **inputs).logits, stock(tokens, **inputs).logits)


def test_the_callers_own_additive_mask():
    model, stock = twins("llama")
    inputs = {**batch(), "attention_mask": torch.randn(2, 1, 12, 12)}
    assert_close(model(**inputs).logits, stock(**inputs).logits)


@pytest.mark.slow
def test_a_model_that_is_written_for_eager_attention_gets_its_masks():
    """This decoder doesn't say that it is causal: only its mask does."""
    model, stock = twins("bigbird_pegasus")
    assert_close(model(**batch(padding=0)).logits, stock(**batch(padding=0)).logits)


def test_a_padded_window_reaches_the_kernel_as_a_band_and_a_row():
    model, _ = twins("mistral")
    with nkt.profile() as launches:
        model(**batch())
    (row,) = (row for row in launches.rows if row.op == "attention")
    assert row.shapes[-1] == (2, 1, 1, 12)


def test_registering_makes_the_name_known(tmp_path):
    _, stock = twins("llama")
    stock.save_pretrained(tmp_path)
    nkt.register_attention()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="nki")
    with nkt.profile() as launches:
        assert_close(model(**batch(padding=0)).logits, stock(**batch(padding=0)).logits)
    assert [row.op for row in launches.rows] == ["attention"]


@pytest.mark.slow
def test_a_whole_model_compiles_as_one_graph(compile_whole):
    model, _ = twins("gemma2")
    compiled = compile_whole(model)
    assert_close(compiled(**batch(), use_cache=False).logits, model(**batch()).logits)


def masks_in(launches, length):
    """How many calls of attention took an element for each query and key."""
    rows = [row for row in launches.rows if row.op.startswith("attention")]
    assert rows
    return sum(shape[-2:] == (length, length) for row in rows for shape in row.shapes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_a_compiled_model_passes_no_whole_mask(kind, compile_whole):
    model, stock = twins(kind)
    ids = batch()["input_ids"]
    with torch.no_grad(), nkt.profile() as launches:
        assert_close(compile_whole(model)(ids, use_cache=False).logits, stock(ids).logits)
    assert not masks_in(launches, 12)


def test_a_large_mask_is_built_only_if_it_is_read(monkeypatch):
    monkeypatch.setattr(masks, "LARGE_MASK", 1)
    model, stock = twins("gpt2", transformers.AutoModel)
    given = []

    def move(layer, args):
        given.extend(x for x in args if isinstance(x, Deferred))
        return tuple(x.to("cpu") if isinstance(x, torch.Tensor) else x for x in args)

    model.h[0].register_forward_pre_hook(move)
    with torch.no_grad(), nkt.profile() as launches:
        assert_close(model(**batch(padding=0))[0], stock(**batch(padding=0))[0])
    assert not masks_in(launches, 12)
    assert given[0]._value is None
    assert torch.equal(given[0][1, 0], torch.ones(12, 12, dtype=torch.bool).tril())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_large_mask_enters_a_compiled_layer(kind, compile_whole, monkeypatch):
    monkeypatch.setattr(masks, "LARGE_MASK", 1)
    model, stock = twins(kind, transformers.AutoModel)
    layers = model.h if kind == "gpt2" else model.layers
    layers[0] = compile_whole(layers[0])
    inputs = batch() | {"use_cache": False}
    real = inputs["attention_mask"].bool()
    with torch.no_grad(), nkt.profile() as launches:
        assert_close(model(**inputs)[0][real], stock(**inputs)[0][real])
    assert not masks_in(launches, 12)


def test_attention_weights_are_refused():
    for kind in ("llama", "gpt2"):
        with pytest.raises(ValueError, match="output_attentions"):
            twins(kind)[0](**batch(), output_attentions=True)


def test_a_model_drops_attention_weights_only_in_training():
    model = twins("gpt2")[0]
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    plain = model.eval()(**batch()).logits
    assert_close(model.train()(**batch()).logits, plain)
    model.transformer.h[0].attn.attn_dropout.p = 0.5
    assert not torch.allclose(model(**batch()).logits, plain)
    assert_close(model.eval()(**batch()).logits, plain)


@pytest.mark.parametrize("name", ["head_mask", "block_indices", "block_table", "sinks"])
def test_an_option_that_would_change_the_result_is_refused(name):
    nkt.register_attention()
    x = torch.ones(1, 1, 2, 8)
    with pytest.raises(ValueError, match=f"passes {name} to its attention"):
        transformers.AttentionInterface()["nki"](None, x, x, x, None, **{name: x})


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.BloomModel(config)
    with pytest.raises(ValueError, match="BloomModel computes attention in code of its own"):
        nkt.use_kernels(model)
    assert not any(isinstance(layer, nkt.Linear) for layer in model.modules())
    with pytest.raises(ValueError, match="Bloom computes attention in code of its own"):
        transformers.AutoModel.from_config(config, attn_implementation="nki")(**batch())


def test_experts_that_stay_on_pytorch_are_named():
    with pytest.warns(UserWarning, match=r"mlp\.router \(\w+\), .*mlp\.experts"):
        nkt.replace_linears(twins("gpt_oss")[1])


@pytest.mark.slow
def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    torch.save(copy.deepcopy(twins("llama")[0]), tmp_path / "model.pt")
    script = (
        "import sys, torch; torch.load(sys.argv[1], weights_only=False)(torch.tensor([[1, 2]]))"
    )
    assert_succeeded(python("-c", script, tmp_path / "model.pt"))
