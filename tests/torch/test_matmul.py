"""matmul, linear and Linear mean what PyTorch's do, in values and gradients."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from torch import nn
from torch._subclasses import FakeTensorMode

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    ACTIVATIONS,
    TOLERANCES,
    assert_close,
    assert_only_kernels,
    assert_same_function,
    random_tensors,
    value_and_gradients,
)

DTYPES = st.sampled_from(list(TOLERANCES))


@given(
    mutually_broadcastable_shapes(signature="(m?,k),(k,n?)->(m?,n?)", max_dims=2, max_side=3),
    DTYPES,
)
def test_matmul_broadcasts_as_pytorch_does(shapes, dtype):
    assert_same_function(
        nkt.matmul, torch.matmul, random_tensors(*shapes.input_shapes, dtype=dtype)
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((130, 129), (129, 513)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((5, 7), (2, 3, 7, 4)),
        ((7,), (7,)),
        ((0, 7), (7, 4)),
        ((5, 0), (0, 4)),
        ((0, 5, 7), (7, 4)),
    ],
)
def test_matmul_on_ragged_broadcast_and_empty_shapes(shapes):
    assert_same_function(nkt.matmul, torch.matmul, random_tensors(*shapes))


@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_every_layout_of_the_op_has_its_gradients(flip_a, flip_b):
    assert_same_function(
        lambda a, b: torch.ops.nki_kernels.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b),
        lambda a, b: (a.mT if flip_a else a) @ (b.mT if flip_b else b),
        random_tensors(
            (2, 1, 7, 5) if flip_a else (2, 1, 5, 7), (3, 4, 7) if flip_b else (3, 7, 4)
        ),
    )


def test_views_are_read_as_they_are_meant():
    def of_views(matmul):
        return lambda a, b: matmul(a[::2, 1:], b.T)

    assert_same_function(
        of_views(nkt.matmul), of_views(torch.matmul), random_tensors((9, 8), (6, 7))
    )


def test_matmul_fills_out_and_its_result_may_be_changed_in_place():
    a, b = random_tensors((2, 3, 4), (4, 5))
    out = torch.empty(0)
    assert nkt.matmul(a, b, out=out) is out
    assert_close(out, a @ b)
    tensors = [a.bfloat16(), b.bfloat16()]
    assert_same_function(lambda a, b: nkt.matmul(a, b).mul_(2), lambda a, b: a @ b * 2, tensors)


def test_autocast_leaves_a_call_with_out_alone():
    x = torch.tensor([[257.0]])
    with torch.autocast("cpu", torch.bfloat16):
        assert nkt.matmul(x, x, out=torch.empty(1, 1)).item() == 257**2


def test_matmul_has_second_derivatives():
    def slope(matmul):
        def of(a, b):
            return torch.autograd.grad(matmul(a, b).square().sum(), a, create_graph=True)[0]

        return of

    assert_same_function(slope(nkt.matmul), slope(torch.matmul), random_tensors((3, 4), (4, 5)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_with_a_fused_activation(activation, dtype):
    x, weight, bias = random_tensors((2, 9, 40), (33, 40), (33,), dtype=dtype)
    assert_same_function(
        lambda *tensors: nkt.linear(*tensors, activation=activation),
        lambda *tensors: ACTIVATIONS[activation](nn.functional.linear(*tensors)),
        [x, weight / 4, bias],
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((7,), (3, 7), (3,)),
        ((2, 7), (7,)),
        ((2, 7), (3, 7), ()),
        ((2, 7), (3, 7), (1, 3)),
        ((0, 7), (3, 7), (3,)),
        ((2, 7), (3, 7), (2, 3)),
        ((2, 7), (3, 7), (2, 1)),
    ],
)
def test_linear_takes_the_odd_shapes_that_pytorch_takes(shapes):
    assert_same_function(nkt.linear, nn.functional.linear, random_tensors(*shapes))
    assert_only_kernels(nkt.linear, random_tensors(*shapes))


def test_the_gradient_of_a_shared_weight_is_rounded_once():
    x = torch.tensor([256.0, 1.0, -256.0], dtype=torch.bfloat16).reshape(3, 1, 1)
    weight = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    nkt.linear(x, weight).sum().backward()
    assert weight.grad.item() == 1


def test_linear_module_starts_as_pytorchs_and_shares_its_state_dict():
    torch.manual_seed(0)
    stock = nn.Linear(12, 5)
    torch.manual_seed(0)
    ours = nkt.Linear(12, 5, activation="silu")
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    (x,) = random_tensors((3, 12))
    assert_close(ours(x), nn.functional.silu(stock(x)))


def test_replace_linears_keeps_parameters_ties_and_hooks():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Sequential(nn.Linear(6, 6, bias=False)))
    model[2][0].weight = model[0].weight
    model[0].register_forward_hook(lambda module, inputs, out: out + 1)
    stock, parameters = copy.deepcopy(model), list(model.parameters())
    assert nkt.replace_linears(model) is model
    assert nkt.replace_linears(model) is model
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    (x,) = random_tensors((3, 6))
    with nkt.profile() as launches:
        assert_close(model(x), stock(x))
    assert launches.count == 2


def test_a_replaced_layer_can_be_the_model_and_can_be_pickled():
    assert type(pickle.loads(pickle.dumps(nkt.replace_linears(nn.Linear(2, 2))))) is nkt.Linear


def test_a_replaced_model_can_be_traced_by_fx():
    traced = torch.fx.symbolic_trace(nkt.replace_linears(nn.Sequential(nn.Linear(2, 2))))
    with nkt.profile() as launches:
        traced(torch.ones(2))
    assert launches.count == 1


def test_layers_that_stay_on_pytorch_are_named():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({"own": Doubled(4, 4), "tagged": nn.Linear(4, 4)})
    model["mixer"], model["tagged"].activation = nn.MultiheadAttention(4, 2), "relu"
    names = r"own \(Doubled\), tagged \(Linear\), mixer \(MultiheadAttention\)"
    with pytest.warns(UserWarning, match=names):
        nkt.replace_linears(model)
    assert type(model["own"]) is Doubled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_the_product_and_leaves_gradients_in_float32(dtype):
    tensors = random_tensors((5, 40), (9, 40), (9,))
    found = value_and_gradients(torch.autocast("cpu", dtype)(nkt.linear), tensors)
    assert [x.dtype for x in found] == [dtype, *[torch.float32] * 3]
    for ours, stock in zip(found, value_and_gradients(nn.functional.linear, tensors), strict=True):
        assert_close(ours, stock, dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nkt.matmul(x.double(), x.double()), TypeError, "float64.*convert"),
        (lambda x: nkt.matmul(x.long(), x.long()), TypeError, "int64"),
        (lambda x: nkt.matmul(x, x.half()), TypeError, "float32 and torch.float16"),
        (lambda x: nkt.matmul(x, x.numpy()), TypeError, "other is a ndarray"),
        (lambda x: nkt.matmul(x, x.to_sparse()), TypeError, "sparse"),
        (lambda x: nkt.matmul(x, x[0, 0]), ValueError, r"other has shape \(\)"),
        (lambda x: nkt.matmul(x, x[:3]), ValueError, r"\(3, 4\)"),
        (lambda x: nkt.matmul(x, x.to("meta")), ValueError, "one device"),
        (lambda x: nkt.matmul(x, x, out=x.half()), TypeError, "out has dtype"),
        (lambda x: nkt.linear(x, x[:, :3]), ValueError, r"weight has shape \(4, 3\)"),
        (lambda x: nkt.linear(x, x, x[0, :3]), ValueError, "bias"),
        (lambda x: nkt.linear(x, x, x[0].double()), TypeError, "bias has dtype"),
        (lambda x: nkt.linear(x, x, activation="swish"), ValueError, "swish.*silu"),
        (lambda x: nkt.Linear(4, 4, activation="swish"), ValueError, "swish.*silu"),
        (lambda x: torch.func.jvp(nkt.matmul, (x, x), (x, x)), NotImplementedError, "jvp"),
        (lambda x: nkt.linear(x, x, x, activation="relu"), ValueError, r"bias has shape \(4, 4\)"),
        (lambda x: nkt.matmul(x, x, out=x.numpy()), TypeError, "out is a ndarray"),
        (lambda x: nkt.matmul(x, x, out=x.to("meta")), ValueError, "out is on meta"),
        (lambda x: nkt.matmul(x, x, out=nn.Parameter(x)), ValueError, "out= has no gradient"),
        (lambda x: nkt.matmul(x.expand(2, 4, 4), x.expand(3, 4, 4)), ValueError, "one batch"),
        (lambda x: nkt.replace_linears(x), TypeError, "model is a Tensor"),
    ],
)
def test_what_is_not_supported_is_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 4))


def test_cuda_tensors_are_refused():
    with FakeTensorMode():
        x = torch.empty(4, 4, device="cuda")
        with pytest.raises(ValueError, match=r"cuda.*move it"):
            nkt.matmul(x, x)


def test_the_op_takes_one_bias_for_all_columns():
    tensors = random_tensors((2, 5, 6), (6, 9), (1,))
    expected = value_and_gradients(lambda a, b, bias: a @ b + bias, tensors)
    torch.testing.assert_close(value_and_gradients(torch.ops.nki_kernels.matmul, tensors), expected)
