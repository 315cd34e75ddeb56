"""`route` and `moe` on tensors."""

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    assert_only_kernels,
    assert_same_function,
    plain_moe,
    random_tensors,
    value_and_gradients,
)

IDS = torch.tensor([[0, 2], [2, -1], [3, 0], [2, 2], [0, 4]])
GPT_OSS = {"limit": 0.5, "alpha": 1.702, "up_offset": 1.0}


def layer_tensors(*more, dtype=torch.float32):
    shapes = (5, 8), (4, 12, 8), (4, 8, 6), (5, 2), *more
    return [x / 2 for x in random_tensors(*shapes, dtype=dtype)]


def layer(x, w_gate_up, w_down, weights, moe=nkt.moe, **options):
    return moe(x, w_gate_up, w_down, IDS.to(x.device), weights, **options)


def test_the_gradients_are_pytorchs():
    assert_same_function(
        lambda *tensors: layer(*tensors[:4], residual=tensors[4]),
        lambda *tensors: layer(*tensors[:4], plain_moe) + tensors[4],
        layer_tensors((5, 8), dtype=torch.bfloat16),
    )


def test_gpt_oss_has_gradients_in_its_stored_layout():
    def ours(x, w_gate_up, w_down, weights, gate_up_bias, down_bias):
        w_gate_up = w_gate_up.unflatten(1, (2, 6)).permute(0, 3, 2, 1).flatten(2)
        gate_up_bias = gate_up_bias.unflatten(1, (2, 6)).mT.flatten(1)
        stored = {"gate_up_bias": gate_up_bias, "transposed": True, "interleaved": True}
        return layer(x, w_gate_up, w_down.mT, weights, down_bias=down_bias, **stored, **GPT_OSS)

    def stock(*tensors):
        return layer(*tensors[:4], plain_moe, biases=tensors[4:], **GPT_OSS)

    assert_same_function(ours, stock, layer_tensors((4, 12), (4, 8)))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
def test_the_routers_gradient_is_pytorchs(scoring, normalize):
    def stock(logits):
        best = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).topk(3).values
        return 2 * (best / best.sum(-1, keepdim=True) if normalize else best)

    options = {"scoring": scoring, "normalize": normalize, "scale": 2}
    assert_same_function(lambda x: nkt.route(x, 3, **options)[0], stock, random_tensors((5, 9)))


def test_quantized_experts_pass_on_the_gradients():
    x, *experts, weights = layer_tensors(dtype=torch.bfloat16)
    experts = [nkt.quantize(each, "int8") for each in experts]
    exact = [each.dequantize().double() for each in experts]
    assert_same_function(
        lambda x, weights: layer(x, *experts, weights),
        lambda x, weights: layer(x, *exact, weights, plain_moe),
        [x, weights],
    )


def routed(x, w_gate_up, w_down, _, logits):
    weights, ids = nkt.route(logits, 2)
    return nkt.moe(x, w_gate_up, w_down, ids, weights)


def test_it_compiles_and_follows_autocast():
    tensors = layer_tensors((5, 4))
    compiled = torch.compile(routed, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        found, expected = (value_and_gradients(f, tensors) for f in (compiled, routed))
    assert found[0].dtype == torch.bfloat16
    assert all(map(torch.equal, found, expected))


@pytest.mark.slow
def test_it_compiles_for_any_sizes_and_with_x_as_the_residual():
    def with_residual(x, w_gate_up, w_down, _, logits):
        weights, ids = nkt.route(logits, 2)
        return nkt.moe(x, w_gate_up, w_down, ids, weights, residual=x)

    compiled = torch.compile(with_residual, fullgraph=True, dynamic=True, backend="aot_eager")
    found = value_and_gradients(compiled, layer_tensors((5, 4)))
    expected = value_and_gradients(lambda x, *rest: routed(x, *rest) + x, layer_tensors((5, 4)))
    torch.testing.assert_close(found, expected)


def test_pytorch_computes_and_copies_nothing():
    assert_only_kernels(layer, layer_tensors())
    leaves = [x.requires_grad_() for x in layer_tensors((5, 4))]
    d_out = torch.ones(5, 8)
    with nkt.profile() as profile:
        routed(*leaves).backward(d_out)
    assert not [each for each in profile.pytorch if each.kind != "indices"]


def test_meta_tensors_get_shapes_and_dtypes():
    tensors = [x.to("meta") for x in layer_tensors((5, 4), dtype=torch.bfloat16)]
    weights, ids = nkt.route(tensors[4], 2)
    assert (weights.dtype, ids.dtype, ids.shape) == (torch.float32, torch.int32, (5, 2))
    found = value_and_gradients(routed, tensors)
    assert [(x.shape, x.dtype) for x in found[1:]] == [(x.shape, x.dtype) for x in tensors]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_mistakes_are_named(device):
    x, w_gate_up, w_down, weights = (each.to(device) for each in layer_tensors())
    with pytest.raises(ValueError, match="w_gate_up has shape"):
        layer(x, w_gate_up.mT, w_down, weights)
    with pytest.raises(TypeError, match="expert_ids has dtype"):
        nkt.moe(x, w_gate_up, w_down, weights, weights)
    with pytest.raises(TypeError, match="dtypes"):
        layer(x.half(), w_gate_up, w_down, weights)
    with pytest.raises(ValueError, match="top_k=9"):
        nkt.route(x, 9)
