"""The custom ops keep PyTorch's contracts: opcheck, torch.compile, and a lazy import."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nki_kernels.torch as nkt
from tests.torch.helpers import assert_succeeded, python, random_tensors, value_and_gradients

OPS = torch.ops.nki_kernels


def leaves(*shapes, dtype=torch.float32):
    return [x.requires_grad_() for x in random_tensors(*shapes, dtype=dtype)]


def samples():
    a, b, bias = leaves((2, 5, 7), (3, 7), (3,), dtype=torch.bfloat16)
    q, k, v, scores, sinks = leaves((2, 2, 3, 8), (2, 1, 32, 8), (2, 1, 32, 4), (3, 32), (2,))
    lengths, table = torch.tensor([9, 4], dtype=torch.int32), torch.tensor([[1], [0]])
    x, row = random_tensors((5, 3), (3,))
    return {
        "matmul": (OPS.matmul, (a, b, bias, None, False, True, "gelu")),
        "attention": (OPS.attention, (q, k, v, scores, scores > -1, None, sinks, -4, 0, 0.3, 5.0)),
        "decode": (OPS.decode_attention, (q, k, v, lengths)),
        "plain matmul": (OPS.matmul, leaves((5, 7), (7, 3))),
        "plain attention": (OPS.attention, (q, k, v)),
        "paged decode": (OPS.decode_attention, (q, k, v, lengths, table, sinks, 3)),
        "add": (OPS.add, (scores, scores.detach().half(), torch.float32)),
        "epilogue": (OPS.epilogue, (x, row, torch.float16, "relu")),
        "activation_backward": (OPS.activation_backward, (x, x, torch.bfloat16, "silu")),
    }


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(samples())],
)
def test_opcheck(name):
    op, arguments = samples()[name]
    assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def block(x, weight, bias):
    q, k, v = nkt.linear(x, weight, bias, activation="tanh").unflatten(-1, (3, 2, 8)).unbind(2)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    mixed = nkt.scaled_dot_product_attention(q, k[:1], v, is_causal=True)
    mixed = nkt.attention(mixed, k, v, causal=True, window=3, softcap=4.0)
    return nkt.matmul(mixed, nkt.decode_attention(q[:, :, :1], k, v, torch.tensor([2, 3])).mT)


@pytest.mark.parametrize(
    ("backend", "dynamic", "autocast"),
    [
        ("aot_eager", False, False),
        pytest.param("aot_eager", True, False, marks=pytest.mark.slow),
        pytest.param("aot_eager", False, True, marks=pytest.mark.slow),
        pytest.param("inductor", False, False, marks=pytest.mark.slow),
    ],
)
def test_a_whole_graph_compiles_and_gives_the_eager_results(backend, dynamic, autocast):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=backend, dynamic=dynamic)
    precision = torch.autocast("cpu", torch.bfloat16, enabled=autocast)
    for length in (5, 9)[: 1 + dynamic]:
        tensors = random_tensors((2, length, 12), (48, 12), (48,))
        found = value_and_gradients(precision(compiled), tensors)
        torch.testing.assert_close(found, value_and_gradients(precision(block), tensors))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    tensors = leaves((2, 5, 12), (48, 12), (48,))
    checkpoint(block, *tensors, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(block(*tensors).sum(), tensors)
    torch.testing.assert_close([x.grad for x in tensors], expected, rtol=0, atol=0)


def test_meta_tensors_give_shapes():
    out = nkt.Linear(8, 3, device="meta")(torch.empty(2, 5, 8, device="meta"))
    assert (out.shape, out.device.type) == ((2, 5, 3), "meta")


def test_the_numpy_ops_never_import_torch():
    script = (
        "import sys, nki_kernels as nk; nk.matmul, nk.attention; assert 'torch' not in sys.modules"
    )
    assert_succeeded(python("-c", script))


def test_without_torch_the_import_says_what_to_install():
    job = python("-c", "import sys; sys.modules['torch'] = None; import nki_kernels.torch")
    assert "pip install 'nki-kernels[torch]'" in job.stderr


def test_a_result_can_be_changed_in_place():
    x, weight = torch.ones(2, 3, 4, requires_grad=True), torch.ones(5, 4)
    with nkt.profile():
        loss = nkt.linear_cross_entropy(x, weight, torch.zeros(2, 3, dtype=torch.int64))
        loss += nkt.linear(x, weight).mul_(2).sum()
    loss.backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 10.0))
