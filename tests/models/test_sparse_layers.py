"""The experts and routers of transformers on the kernels."""

import copy

import pytest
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
