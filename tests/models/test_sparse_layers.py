"""The experts and routers of transformers on the kernels."""

import copy

import pytest
import safetensors.torch
import torch

import nki_kernels.torch as nkt
from tests.models.helpers import (
    assert_same_training_step,
    batch,
    labelled,
    launched,
    stock_model,
    twins,
)
from tests.torch.helpers import assert_close

slow = pytest.mark.slow
OTHERS = ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3")
FAMILIES = ["gpt_oss", *(pytest.param(kind, marks=slow) for kind in OTHERS)]
CHANGES = {"gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 0.5}}


def with_biases(model):
    """These start as zeros."""
    torch.manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("proj_bias", "correction_bias")):
            tensor.normal_(std=0.2)
    return model


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_training_step_with_the_routers_loss_agrees_with_eager(kind):
    stock = with_biases(stock_model(kind, **CHANGES.get(kind, {})))
    stock.set_experts_implementation("eager")
    model = nkt.use_kernels(copy.deepcopy(stock))
    assert list(model.state_dict()) == list(stock.state_dict())
    inputs = labelled(5) | {"output_router_logits": True}
    assert_same_training_step(model, stock, inputs)
    with torch.no_grad(), nkt.profile() as launches:
        found = model(**inputs)
    expected = stock(**inputs)
    assert_close(found.logits, expected.logits)
    assert_close(found.router_logits[0], expected.router_logits[0])
    assert (launched(launches)["route"], launched(launches)["moe"]) == (1, 1)


@slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_experts_alone_can_be_chosen(kind):
    nkt.register_attention()
    stock = with_biases(stock_model(kind))
    model = copy.deepcopy(stock)
    stock.set_experts_implementation("eager")
    model.set_experts_implementation("nki")
    assert_same_training_step(model, stock, labelled(5))
    with nkt.profile() as launches:
        model(**batch(5))
    assert launched(launches) == {"moe": 1}


def test_a_sparse_layer_leaves_no_arithmetic_to_pytorch():
    model, _ = twins("qwen3_moe")
    x, d_out = torch.randn(1, 5, 32, requires_grad=True), torch.ones(1, 5, 32)
    angles = model.model.rotary_emb(x, torch.arange(5)[None])
    with nkt.profile() as launches:
        model.model.layers[0](x, position_embeddings=angles).backward(d_out)
    assert not [each for each in launches.pytorch if each.kind == "arithmetic"]


@torch.no_grad()
@pytest.mark.parametrize("part", ["mlp", "mlp.experts"])
def test_a_hook_sees_its_modules_own_result(part):
    seen = []
    for model in twins("qwen3_moe"):
        module = model.model.layers[0].get_submodule(part)
        module.register_forward_hook(lambda module, inputs, out: seen.append(out))
        seen.append(model(**batch(5, 0)).logits)
    assert_close(seen[0], seen[2])
    assert_close(seen[1], seen[3])


@torch.no_grad()
def test_eager_experts_can_be_chosen_again():
    model, stock = twins("qwen3_moe")
    model.set_experts_implementation("eager")
    assert_close(model(**batch(5, 0)).logits, stock(**batch(5, 0)).logits)


def test_experts_that_the_kernels_lack_are_named():
    model = stock_model("mixtral", hidden_act="mish")
    with pytest.warns(UserWarning, match="MixtralExperts"):
        nkt.use_kernels(model)
    model.set_experts_implementation("nki")
    with pytest.raises(ValueError, match='experts_implementation="eager"'):
        model(**batch(5, 0))


@torch.no_grad()
def test_only_a_hook_on_the_activation_itself_is_refused():
    model, stock = twins("qwen3_moe")
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, stock))
    operands = torch.randn(3, 32), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_close(ours(*operands), theirs(*operands))
    with (
        ours.act_fn.register_forward_hook(lambda *_: None),
        pytest.raises(ValueError, match="hook"),
    ):
        ours(*operands)
    del ours.act_fn
    ours.act_fn = torch.nn.functional.silu  # as some families have it
    assert_close(ours(*operands), theirs(*operands))


@slow
@torch.no_grad()
@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_quantized_experts_give_what_their_values_do(kind, block):
    model, stock = (each.bfloat16() for each in twins(kind, num_experts_per_tok=2))
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, stock))
    nkt.quantize_linears(ours, "int8", block=block)
    for name in ("gate_up_proj", "down_proj"):
        getattr(theirs, name).copy_(getattr(ours, name).dequantize())
    operands = torch.randn(3, 32).bfloat16(), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    assert_close(ours(*operands), theirs(*operands))


@slow
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_mixture_compiles_as_one_graph(compile_whole, kind):
    model, _ = twins(kind)
    inputs = labelled(5) | {"use_cache": False}
    assert_close(compile_whole(model)(**inputs).loss, model(**inputs).loss)


def by_expert(experts):
    """Their state, as a published checkpoint has it."""
    state = {}
    for key, stack in experts.state_dict().items():
        name, _, suffix = key.partition("_proj")
        for expert, matrix in enumerate(stack):
            parts = name.split("_")
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                state[f"{expert}.{part}_proj.weight{suffix}"] = rows
    return state


def quantized_experts(inner, block):
    experts = stock_model("qwen3_moe", moe_intermediate_size=inner).model.layers[0].mlp.experts
    return nkt.quantize_linears(experts.bfloat16(), "fp8", block=block)


@pytest.mark.parametrize("block", [None, 128])
def test_quantized_experts_load_from_an_entry_for_each(block):
    experts, blank = quantized_experts(128, block), quantized_experts(128, block)
    blank.load_state_dict({name: torch.zeros(x.shape) for name, x in blank.named_parameters()})
    blank.load_state_dict(state := by_expert(experts))
    for ours, theirs in zip(blank.parameters(), experts.parameters(), strict=True):
        assert torch.equal(ours.dequantize(), theirs.dequantize())
    del state["2.up_proj.weight"]
    with pytest.raises(ValueError, match=r"lacks 2\.up_proj\.weight"):
        blank.load_state_dict(state)


def test_blocks_that_would_span_the_gate_and_up_are_refused():
    experts = quantized_experts(200, 128)
    with pytest.raises(ValueError, match="no whole number of blocks"):
        experts.load_state_dict(by_expert(experts))


def test_a_quantized_mixture_loads_what_it_has_saved(tmp_path):
    saved, blank = (stock_model("qwen3_moe").bfloat16() for _ in range(2))
    blank.model.layers[0].mlp.experts.down_proj.data.zero_()
    nkt.quantize_linears(saved, "fp8", block=128).save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    nkt.quantize_linears(blank, "fp8", block=128).load_state_dict(state)
    for ours, theirs in zip(blank.state_dict().values(), saved.state_dict().values(), strict=True):
        assert torch.equal(ours.float(), theirs.float())
