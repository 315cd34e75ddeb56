"""`rms_norm` and `rope` on tensors."""

import importlib

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    assert_only_kernels,
    assert_same_function,
    plain_rope,
    random_tensors,
    value_and_gradients,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "offset"), [((7,), 0), ((3, 50, 130), 1), ((0, 4), 0)])
def test_rms_norm_and_its_gradients_are_pytorchs(shape, offset, dtype):
    assert_same_function(
        lambda x, weight: nkt.rms_norm(x, weight, eps=0.01, offset=offset),
        lambda x, weight: torch.nn.functional.rms_norm(x, shape[-1:], offset + weight, 0.01),
        random_tensors(shape, shape[-1:], dtype=dtype),
    )


def test_a_residual_is_added_after_the_norm():
    assert_same_function(
        lambda x, weight, residual: nkt.rms_norm(x, weight, residual=residual),
        lambda x, weight, residual: torch.nn.functional.rms_norm(x, (9,), weight, 1e-6) + residual,
        random_tensors((3, 9), (9,), (3, 9)),
    )


@pytest.mark.parametrize("tables", [(2, 5, 8), (1, 5, 4)])
def test_rope_and_its_gradient_are_pytorchs(tables):
    x, cos, sin = random_tensors((2, 5, 3, 8), tables, tables)
    pair = (lambda x, f=f: f(x.transpose(1, 2), cos, sin) for f in (nkt.rope, plain_rope))
    assert_same_function(*pair, [x])


@pytest.mark.parametrize(
    ("model", "interleaved", "dtype"),
    [("llama", False, torch.bfloat16), ("cohere", True, torch.float32)],
)
def test_rope_gives_the_bits_of_transformers(model, interleaved, dtype):
    pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    q, cos, sin = random_tensors((2, 3, 5, 16), (2, 5, 16), (2, 5, 16), dtype=dtype)
    expected, _ = module.apply_rotary_pos_emb(q, q, cos, sin)
    assert torch.equal(nkt.rope(q, cos, sin, interleaved=interleaved), expected)


def test_tables_that_require_a_gradient_are_refused():
    x, table = random_tensors((1, 1, 2, 4), (2, 4))
    with pytest.raises(ValueError, match="detach them"):
        nkt.rope(x, table.requires_grad_(), table)


def head(x, weight):
    table = torch.ones(x.shape[2], 4)
    return nkt.rope(nkt.rms_norm(x, weight, offset=1.0), table, table, interleaved=True)


def test_kernels_compute_the_gradients():
    assert_only_kernels(head, random_tensors((2, 3, 5, 8), (8,)))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_they_compile_and_the_weight_keeps_its_dtype(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for tokens in (5, 9)[: 1 + dynamic]:
        x, weight = random_tensors((2, 3, tokens, 8), (8,))
        found, expected = (value_and_gradients(f, [x.half(), weight]) for f in (compiled, head))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert [each.dtype for each in found] == [torch.half, torch.half, torch.float32]


@pytest.mark.slow
def test_opcheck():
    x, weight, table = random_tensors((2, 3, 5, 8), (8,), (5, 4))
    ops, x = torch.ops.nki_kernels, x.bfloat16().requires_grad_()
    calls = {ops.rms_norm: (x, weight.requires_grad_()), ops.rope: (x, table, table, True)}
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
