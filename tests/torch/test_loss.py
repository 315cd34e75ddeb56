"""`linear_cross_entropy` on tensors."""

from functools import partial

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    assert_close,
    plain_cross_entropy,
    random_tensors,
    value_and_gradients,
)

LABELS = torch.tensor([[3, -100, 0, 29], [7, 7, -100, 1]])
SHAPES = (2, 4, 9), (30, 9), (30,)


def loss(x, weight, bias=None, labels=LABELS, function=nkt.linear_cross_entropy, **options):
    return function(x, weight, labels, bias=bias, **options)


def assert_as_pytorch(ours, stock, tensors):
    found = value_and_gradients(ours, tensors)
    expected = value_and_gradients(stock, [x.double() for x in tensors])
    assert [each.dtype for each in found] == [torch.float32, *(x.dtype for x in tensors)]
    for result, wanted in zip(found, expected, strict=True):
        assert_close(result, wanted, tensors[0].dtype)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"reduction": "none", "label_smoothing": 0.2, "softcap": 2.0}),
        (torch.bfloat16, {"reduction": "sum", "divisor": torch.tensor(11)}),
        (torch.float16, {"labels": LABELS.abs() % 30, "ignore_index": 7}),
        (torch.float32, {"reduction": "sum", "divisor": 2.5}),
    ],
)
def test_the_loss_and_its_gradients_are_pytorchs(dtype, options):
    stock = partial(loss, function=plain_cross_entropy, **options)
    assert_as_pytorch(partial(loss, **options), stock, random_tensors(*SHAPES, dtype=dtype))


def test_the_lse_has_a_gradient():
    assert_as_pytorch(
        lambda x, weight: sum(loss(x, weight, reduction="none", return_lse=True)),
        lambda x, w: plain_cross_entropy(x, w, LABELS, reduction="none") + (x @ w.T).logsumexp(-1),
        random_tensors(*SHAPES[:2]),
    )


def test_a_mean_over_no_labels_is_nan_with_gradients_of_zero():
    ignored = partial(loss, labels=torch.full_like(LABELS, -100))
    out, *gradients = value_and_gradients(ignored, random_tensors(*SHAPES))
    assert out.isnan()
    assert not any(each.any() for each in gradients)


def test_a_quantized_weight_passes_on_the_gradient():
    x, weight = random_tensors(*SHAPES[:2], dtype=torch.bfloat16)
    weight = nkt.quantize(weight, "fp8")
    stock = partial(loss, weight=weight.float().dequantize().double(), function=plain_cross_entropy)
    assert_as_pytorch(partial(loss, weight=weight), stock, [x])


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_compiles_and_follows_autocast(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with torch.autocast("cpu"):
        found, expected = (
            value_and_gradients(f, random_tensors(*SHAPES)) for f in (compiled, loss)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found[0] == loss(
        *random_tensors(*SHAPES[:2], dtype=torch.bfloat16), random_tensors(*SHAPES)[2]
    )


def test_on_a_device_the_mean_takes_three_launches_and_no_pass_over_a_gradient():
    tensors, d_out = [x.requires_grad_() for x in random_tensors(*SHAPES[:2])], torch.ones(())
    with nkt.profile() as launches:
        torch.autograd.grad(loss(*tensors), tensors, d_out)
    assert launches.count == 3
    # All that is left to PyTorch is to count the labels, and to fill a number for each token.
    assert all(
        each.nbytes <= 4 * LABELS.numel() for each in launches.pytorch if each.kind != "indices"
    )


def test_bad_input_is_named_also_on_meta_tensors():
    x, weight = random_tensors(*SHAPES[:2])
    with pytest.raises(ValueError, match=r"labels\[0, 3\] is 29, outside the vocabulary"):
        loss(x, weight[:20])
    with pytest.raises(ValueError, match="reduction='max' is unknown"):
        loss(x, weight, reduction="max")
    x, weight, labels = (each.to("meta") for each in (x, weight, LABELS))
    assert loss(x, weight, labels=labels, reduction="none").shape == (2, 4)
    with pytest.raises(ValueError, match="a class for each token"):
        loss(x, weight, labels=labels.flatten())
    with pytest.raises(TypeError, match="labels has dtype"):
        loss(x, weight, labels=labels.float())


@pytest.mark.slow
def test_opcheck():
    x, weight, bias = (each.requires_grad_() for each in random_tensors(*SHAPES))
    ops = torch.ops.nki_kernels
    calls = {ops.linear_cross_entropy: (x, weight, LABELS, bias), ops.total: (x,)}
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("ignore_index", [-100, 256])
def test_narrow_labels_are_counted_as_wide_ones(ignore_index):
    x, weight = random_tensors((4, 8), (256, 8))
    labels = torch.tensor([156, 0, 156, 7])
    mean = partial(loss, x, weight, ignore_index=ignore_index)
    assert mean(labels=labels.to(torch.uint8)) == mean(labels=labels)


def test_the_mean_of_no_tokens_is_nan_and_moves_no_weight():
    x, weight = random_tensors((0, 8), (30, 8))
    mean, _, d_weight = value_and_gradients(partial(loss, labels=LABELS[0, :0]), [x, weight])
    assert mean.isnan()
    assert not d_weight.any()
