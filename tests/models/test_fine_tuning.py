"""Fine-tuning as people do it: with dropout, with adapters, and offloaded."""

import copy

import pytest
import torch
import transformers

import nki_kernels.torch as nkt
from nki_kernels.torch.attention_ops import seed_tensor
from nki_kernels_reference.dropout import dropout_mask
from tests.models.helpers import (
    assert_same_grads,
    assert_same_training_step,
    labelled,
    launched,
    stock_model,
    twins,
)
from tests.torch.helpers import assert_close

slow = pytest.mark.slow


def attention_with_our_draws(module, q, k, v, mask, dropout, scaling, position_bias=0, **_):
    """Eager attention, which takes from the generator what the kernels take."""
    scores = q @ k.mT * scaling + position_bias + (0 if mask is None else mask)
    assert dropout == 0.1
    keep = dropout_mask(scores.shape, dropout, seed_tensor(q, dropout, "dropout").numpy())
    return ((scores.softmax(-1) * torch.from_numpy(keep) / 0.9) @ v).transpose(
        1, 2
    ).contiguous(), None


@pytest.mark.parametrize(
    ("kind", "family"),
    [("gpt2", "CausalLM"), ("bert", "MaskedLM"), pytest.param("t5", "Seq2SeqLM", marks=slow)],
)
def test_steps_with_the_default_dropout(kind, family):
    transformers.AttentionInterface.register("replay", attention_with_our_draws)
    transformers.AttentionMaskInterface.register("replay", transformers.masking_utils.eager_mask)
    family = getattr(transformers, f"AutoModelFor{family}")
    models = twins(kind, family, decoder_start_token_id=0)
    models[1].set_attn_implementation("replay")
    inputs, losses = {name: x.flip(1) for name, x in labelled(6, 2).items()}, []
    for model in models:
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
        losses.append(loss)
    assert_close(*losses)
    assert_same_grads(*models)


def with_adapters(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(
        r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], pytest.param("all-linear", marks=slow)])
@pytest.mark.parametrize("first", ["adapters", "kernels"])
def test_lora(first, targets):
    stock = stock_model("llama")
    if first == "adapters":
        model = nkt.use_kernels(with_adapters(copy.deepcopy(stock), targets))
    else:
        model = with_adapters(nkt.use_kernels(copy.deepcopy(stock)), targets)
        assert "also after adding an adapter" in str(nkt.explain(model))
    stock, inputs = with_adapters(stock, targets), labelled(6)
    with nkt.profile() as launches:
        assert_same_training_step(model, stock, inputs)
    assert (launched(launches)["rope"], launched(launches)["gated_mlp"]) == (
        2,
        targets != "all-linear",
    )
    with nkt.profile() as launches:
        merged = model.merge_and_unload()(inputs["input_ids"]).logits
    assert launched(launches)["qkv_projection"] == 1
    assert_close(merged, stock(inputs["input_ids"]).logits)


def test_offloaded_weights():
    accelerate = pytest.importorskip("accelerate")
    stock, inputs = stock_model("llama"), labelled(6)
    model = nkt.use_kernels(accelerate.cpu_offload(copy.deepcopy(stock), execution_device="cpu"))
    with torch.no_grad(), nkt.profile() as launches:
        found = model(**inputs).logits
    assert launched(launches)["matmul"] == 8
    assert_close(found, stock(**inputs).logits)
