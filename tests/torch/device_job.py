"""The ops give the simulator's results on the double's device. test_device.py runs this."""

import sys

import pytest
import torch
from torch._functorch.aot_autograd import aot_export_module
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import nki_kernels.torch as nkt
from tests.torch import neuron_double
from tests.torch.helpers import assert_close, random_tensors
from tests.torch.neuron_double import DeviceTensor

OPS = torch.ops.nki_kernels


def layers(x, weight, bias, noise, keep, lengths):
    """Every op, with strided, boolean and int64 inputs."""
    hidden = nkt.linear(x, weight, bias, activation="gelu")
    q, k, v = hidden.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
    out, lse = nkt.attention(q, k, v, causal=True, bias=noise, mask=keep, return_lse=True)
    shares, ids = nkt.route(x[0, :, :3], 2)
    experts = weight[:24].view(3, 8, 12), weight[24:36].view(3, 12, 4)
    return (
        nkt.moe(x[0], *experts, ids, shares),
        out,
        nkt.matmul(x, weight.T),
        nkt.decode_attention(q[:, :, :1], k, v, lengths),
        OPS.attention_backward(q, k, v, out, lse, v, None, noise, keep, high=0, bias_grad=True)[:4],
        OPS.decode_attention_backward(
            q, k, v, lengths, lengths[:, None] * 0, None, out, lse, v, None, 3, None, None
        )[:3],
        nkt.append_kv(k.contiguous(), v.contiguous(), q[:, :, :1], v[:, :, :1], lengths - 1),
        nkt.rms_norm(hidden, bias),
        OPS.rms_norm_backward(hidden, bias, hidden),
        nkt.rope(q, noise[:, :4], noise[:, 4:8]),
        nkt.grouped_matmul(x[0], weight.view(2, 24, 12), lengths // 2, transpose_b=True),
        nkt.grouped_outer(x[0], x[1], lengths // 2),
        nkt.linear_cross_entropy(x[:, 0], weight, lengths, bias=bias),
        OPS.linear_cross_entropy_backward(
            x[:, 0], weight, lengths, lse[:, 0, 0], lse[:, 1, 0], None, bias
        ),
        OPS.add(lse, v[..., 0], torch.float32),
        OPS.activation_backward(hidden, hidden, torch.float32, "silu"),
        OPS.epilogue(lse, noise[0], torch.bfloat16, "relu"),
    )


class Layers(torch.nn.Module):
    def forward(self, *tensors):
        return tuple(tree_leaves(layers(*tensors)))


def inputs():
    floats = random_tensors((2, 9, 12), (48, 12), (48,), (9, 9), dtype=torch.bfloat16)
    return [*floats, floats[-1].T > -1, torch.tensor([9, 4])]


def assert_runs_on(device, function):
    neuron_double.LAUNCHED.clear()
    found = function(*(DeviceTensor(x, device) for x in inputs()))
    with nkt.profile() as launches:
        expected = Layers()(*inputs())
    assert len(neuron_double.LAUNCHED) == launches.count
    for tensor, wanted in zip(found, expected, strict=True):
        assert (tensor.device, tensor.dtype) == (torch.device(device), wanted.dtype)
        assert_close(tensor.held, wanted)


def in_place():
    """Keys and values share their pages, and the host reads what it is given on the CPU."""
    pool, k = torch.zeros(3, 2, 2, 4, 8), torch.ones(1, 2, 1, 8)
    caches, new = (
        DeviceTensor(pool, "neuron:0").unbind(1),
        [DeviceTensor(x, "neuron:0") for x in (k, 2 * k)],
    )
    nkt.append_kv(*caches, *new, [5], block_table=[[0, 2]])
    assert pool[2, :, 0, 1, 0].tolist() == [1, 2]
    assert pool.sum() == 3 * k.sum()
    out = nkt.decode_attention(new[0], *caches, [6], starts=[5], block_table=[[0, 2]])
    assert (out.held == 2).all()
    with pytest.raises(ValueError, match="full at 8 slots"):
        nkt.append_kv(*caches, *new, [8], block_table=[[0, 2]])


def fused_layer():
    """A layer of Qwen3: a prompt into a cache, one more token, and then without a cache."""
    from transformers import DynamicCache

    from tests.models.helpers import twins

    layer, stock = (each.model.layers[0] for each in twins("qwen3"))
    x, cos, sin = random_tensors((2, 6, 32), (1, 6, 8), (1, 6, 8))
    hidden = torch.full((1, 1, 6, 6), -torch.inf).triu(1)
    expected = stock(x, hidden, position_embeddings=(cos, sin))

    weights = {name: DeviceTensor(w.detach(), "neuron:0") for name, w in layer.named_parameters()}
    cache = DynamicCache()
    neuron_double.LAUNCHED.clear()
    for span, held in ((slice(5), cache), (slice(5, 6), cache), (slice(6), None)):
        tokens, *angles = (
            DeviceTensor(each[:, span].clone(), "neuron:0") for each in (x, cos, sin)
        )
        options = {"position_embeddings": angles, "cache": held}
        with torch.no_grad():
            found = torch.func.functional_call(layer, weights, tokens, options)
        assert_close(found.held, expected[:, span])
    assert len(neuron_double.LAUNCHED) == 3 * 4


def without_the_packages():
    x = DeviceTensor(torch.ones(2, 2), "neuron:0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_neuronx", None)
        with pytest.raises(RuntimeError, match="torch-neuronx"):
            nkt.matmul(x, x)


def with_the_old_parser():
    x = DeviceTensor(torch.ones(2, 2), "neuron:0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NKI_COMPILER_FRONTEND", "custom")
        with pytest.raises(RuntimeError, match="unset NKI_COMPILER_FRONTEND"):
            nkt.matmul(x, x)
        patch.setattr(sys.modules["nki"], "__version__", "0.7.0b1", raising=False)
        with pytest.raises(RuntimeError, match=r"is a beta.*pip install"):
            nkt.matmul(x, x)


def inlined():
    real = inputs()
    with FakeTensorMode():
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="neuron:0") for x in real
        ]
    graph, _ = aot_export_module(Layers(), fakes, trace_joint=False)
    assert "torch.ops.neuron_double.launch" in graph.code
    assert "torch.ops.nki_kernels" not in graph.code
    assert_runs_on("neuron:0", graph)


if __name__ == "__main__":
    neuron_double.add_device()
    without_the_packages()
    neuron_double.add_packages()
    with_the_old_parser()
    if "inlined" in sys.argv:
        inlined()
    elif "layer" in sys.argv:
        fused_layer()
    else:
        assert_runs_on("neuron:0", Layers())
        in_place()
