"""The known families run their layers in four launches, and give what stock gives."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import nki_kernels.torch as nkt
from tests.models.helpers import (
    assert_same_training_step,
    batch,
    generate,
    labelled,
    launched,
    stock_model,
    twins,
)
from tests.torch.helpers import assert_close, random_tensors

slow = pytest.mark.slow
FAMILIES = ["llama", "qwen3", "gemma2", "qwen3_moe"]
OTHERS = ["mistral", "qwen2", "gemma", "gemma3_text", "mixtral", "qwen2_moe", "gpt_oss"]
ALL = FAMILIES + [pytest.param(kind, marks=slow) for kind in (*OTHERS, "deepseek_v3")]


@pytest.mark.parametrize("kind", ALL)
def test_a_training_step(kind):
    model, stock = twins(kind)
    with nkt.profile() as launches:
        assert_same_training_step(model, stock, labelled(padding=3))
    fused = {"linear_cross_entropy"} | ({"moe"} if kind == "deepseek_v3" else {"qkv_projection"})
    assert fused <= launched(launches).keys()


@pytest.mark.parametrize("kind", ALL)
def test_generation(kind):
    assert_close(*(generate(each, batch(), count=2) for each in twins(kind)))


def layer_profile(model, trains):
    """Of the one layer alone, on a chip's terms."""
    x = torch.empty(2, 6, 32, device="meta", requires_grad=trains)
    inner = model.to("meta").model
    angles = inner.rotary_emb(x, torch.zeros(1, 6, device="meta"))
    with nkt.profile() as launches, torch.set_grad_enabled(trains):
        out = inner.layers[0](x, position_embeddings=angles)
        if trains:
            torch.autograd.grad(out, [x, *inner.layers[0].parameters()], torch.empty_like(out))
    return launches


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_layer_is_four_launches_and_nothing_else(kind):
    launches = layer_profile(twins(kind)[0], trains=False)
    assert [row.op for row in launches.rows] == [
        "qkv_projection",
        "attention",
        "matmul",
        "gated_mlp",
    ]
    assert (launches.count, launches.pytorch) == (4, [])


@pytest.mark.parametrize("kind", ["llama", "qwen3", pytest.param("qwen3_moe", marks=slow)])
def test_pytorch_does_no_arithmetic_in_a_layers_backward_pass(kind):
    launches = layer_profile(twins(kind)[0], trains=True)
    assert [each for each in launches.pytorch if each.kind == "arithmetic"] == []


PARTS = ["input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.q_norm", "self_attn.o_proj"]
PARTS += ["post_attention_layernorm", "mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"]


@pytest.mark.parametrize("kind", ["qwen3", pytest.param("gemma3_text", marks=slow)])
@pytest.mark.parametrize("part", PARTS)
def test_a_hook_sees_and_changes_what_it_does_in_stock(kind, part):
    models, seen = twins(kind), []

    def hook(module, args, out):
        seen.append(out[0] if isinstance(out, tuple) else out)
        return (2 * out[0], None) if isinstance(out, tuple) else 2 * out

    for model in models:
        model.model.layers[0].get_submodule(part).register_forward_hook(hook)
    with torch.no_grad():
        assert_close(*(model(batch(4)["input_ids"]).logits for model in models))
    assert_close(*seen)


def test_a_hook_on_all_modules_sees_every_one():
    models, seen = twins("llama"), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        for model in models:
            model(batch(4)["input_ids"])
    names = [sorted(n for n, x in model.named_modules() if x in seen) for model in models]
    assert names[0] == names[1]


def test_state_dicts_copies_and_pickles():
    model, stock = twins("qwen3")
    assert list(model.state_dict()) == list(stock.state_dict())
    stored = io.BytesIO()
    torch.save(nkt.use_kernels(model), stored)
    stored.seek(0)
    for each in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        with nkt.profile() as launches:
            assert_close(each(batch(4)["input_ids"]).logits, stock(batch(4)["input_ids"]).logits)
        assert launched(launches)["gated_mlp"] == 1


@pytest.mark.parametrize("first", ["patch", "kernels"])
@pytest.mark.parametrize("part", ["mlp", "rope"])
def test_a_patch_of_transformers_is_called(part, first, monkeypatch):
    models = twins("llama") if first == "kernels" else None
    if part == "mlp":
        stock = modeling_llama.LlamaMLP.forward
        doubled = functools.wraps(stock)(lambda mlp, x: 2 * stock(mlp, x))
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", doubled)
    else:
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert_close(*(each(batch(4)["input_ids"]).logits for each in models or twins("llama")))


def test_a_second_switch_keeps_the_options():
    model = nkt.use_kernels(twins("llama", switch={"keep_logits": False})[0])
    assert model(**labelled(6)).logits is None
    assert nkt.use_kernels(model, keep_logits=True)(**labelled(6)).logits is not None


@pytest.mark.parametrize("kind", ["llama", "gemma", "gpt_oss"])
def test_a_norm_with_a_float32_weight_gives_stocks_dtype(kind):
    (x,) = random_tensors((3, 32), dtype=torch.bfloat16)
    found, expected = (each.model.norm(x) for each in twins(kind))
    assert found.dtype == expected.dtype
    assert_close(found, expected, torch.bfloat16)


def test_the_class_of_a_switched_model_builds_another():
    model, stock = twins("llama")
    other = type(model)(model.config)
    other.load_state_dict(stock.state_dict())
    assert_close(other(**labelled(4)).loss, stock(**labelled(4)).loss)


def test_saving_gives_a_stock_checkpoint(tmp_path):
    model, stock = twins("llama")
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded(**batch(padding=0)).logits, stock(**batch(padding=0)).logits)


def test_hidden_states_tuples_and_positional_arguments():
    inputs = batch(4, 0)
    outs = [
        each(*inputs.values(), output_hidden_states=True, return_dict=False)
        for each in twins("llama")
    ]
    assert len(outs[0]) == len(outs[1])
    assert_close(*(torch.stack(out[-1]) for out in outs))


def test_eager_attention_can_be_chosen_again():
    model, stock = twins("llama")
    model.set_attn_implementation("eager")
    assert_close(*(x(**batch(4, 0), output_attentions=True).attentions[0] for x in (model, stock)))


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_gradient_checkpointing(reentrant):
    model, stock = (each.train() for each in twins("llama"))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with nkt.profile() as launches:
        assert_same_training_step(model, stock, labelled(6))
    assert launched(launches)["qkv_projection"] == 2


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma2", marks=slow)])
def test_autocast_keeps_the_residual_stream_in_float32(kind):
    with torch.autocast("cpu", torch.bfloat16):
        outs = [each(**labelled(6), output_hidden_states=True) for each in twins(kind)]
    assert [x.dtype for x in outs[0].hidden_states] == [x.dtype for x in outs[1].hidden_states]
    assert_close(outs[0].logits, outs[1].logits, torch.bfloat16)
    outs[0].loss.backward()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_flops_are_counted_as_in_stock(kind):
    counts = []
    for model in twins(kind):
        with FlopCounterMode(display=False) as counter:
            model(batch(6)["input_ids"]).logits.sum().backward()
        counts.append(counter.get_total_flops())
    # We sum a bias's gradient as a product with ones.
    biases = sum(x.numel() for n, x in model.named_parameters() if "c_" in n and "bias" in n)
    assert counts[0] == counts[1] + 2 * 12 * biases


def test_explain_names_what_is_left_and_why():
    model, _ = twins("llama", num_hidden_layers=2)
    assert [each.modules for each in nkt.explain(model)] == [
        "model.embed_tokens",
        "model.rotary_emb",
    ]
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)
    model.lm_head = nn.Linear(32, 50)
    text = str(nkt.explain(model))
    assert "model.layers.*.mlp (2 x LlamaMLP): up_proj has a hook, so it runs unfused" in text
    assert "lm_head (Linear): it hasn't been switched" in text
    assert "so PyTorch computes the loss" in text


def test_explain_on_other_models():
    text = str(nkt.explain(twins("gpt2")[0]))
    assert "no fused layers" in text
    assert "transformer.h.*.ln_1 (LayerNorm): there is no kernel" in text
    assert "resid_dropout" in text
    assert "attn_dropout" not in text
    assert "act_fn" not in str(nkt.explain(twins("qwen3_moe")[0]))
    text = str(nkt.explain(stock_model("llama")))
    assert 'its attention is "eager"' in text
    assert "model.norm (LlamaRMSNorm): it hasn't been switched" in text
    assert not nkt.explain(nkt.use_kernels(nn.Sequential(nn.Linear(2, 2))))
    assert "experts" not in str(nkt.explain(twins("gpt_oss")[0]))
    assert "PyTorch applies the softcap" in str(nkt.explain(twins("gemma2")[0]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_left_to_pytorch():
    model = nkt.use_kernels(nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.Tanh())))
    assert "it is TorchScript" in str(nkt.explain(model))


def test_explain_names_code_of_your_own_around_the_layers():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model = nkt.use_kernels(Residual(nn.Linear(2, 2)))
    assert "(Residual): PyTorch computes what lies between" in str(nkt.explain(model))
    model.mixing = nn.Parameter(torch.eye(2))
    assert "(Residual): it has weights of its own" in str(nkt.explain(model))
    assert nkt.explain(torch.compile(model, backend="eager"))[0].kind == "Residual"
    model[0].forward = lambda x: x @ model[0].weight
    assert "(Linear): its forward was replaced" in str(nkt.explain(model))
