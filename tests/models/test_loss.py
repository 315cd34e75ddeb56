"""The fused loss, and the logits that it leaves for later."""

import pytest
import torch
from torch import Tensor

import nki_kernels.torch as nkt
from tests.models.helpers import (
    assert_same_grads,
    assert_same_training_step,
    labelled,
    launched,
    twins,
)
from tests.torch.helpers import assert_close


def products_with_the_head(launches):
    return sum(row.count for row in launches.rows if row.op == "matmul" and (50, 32) in row.shapes)


@pytest.mark.parametrize(
    "options",
    [{"num_items_in_batch": torch.tensor(7)}, {"shift_labels": torch.arange(12).view(2, 6)}],
    ids=lambda options: next(iter(options)),
)
def test_the_trainers_options(options):
    assert_same_training_step(*twins("llama"), labelled(6) | options)


@pytest.mark.slow
def test_the_routers_loss_is_added():
    assert_same_training_step(*twins("mixtral"), labelled(6, 2) | {"output_router_logits": True})


@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma3_text", marks=pytest.mark.slow)])
def test_logits_are_computed_when_they_are_read_and_have_gradients(kind):
    model, stock = twins(kind)
    with nkt.profile() as launches:
        out = model(**labelled(6))
        assert (out.logits.float().shape, out.logits.dtype) == ((2, 6, 50), torch.float32)
    assert products_with_the_head(launches) == 0
    expected = stock(**labelled(6))
    assert_close(out.logits, expected.logits)
    for each in (out, expected):
        (each.loss + each.logits.square().mean()).backward()
    assert_same_grads(model, stock)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, d_out):
        return 2 * ctx.saved_tensors[0] * d_out


def test_a_custom_autograd_function_of_the_logits_has_its_gradient():
    models = twins("llama", tie_word_embeddings=True)
    for model in models:
        out = model(**labelled(6))
        (out.loss + Squared.apply(out.logits.float()).mean()).backward()
    assert_same_grads(*models)


def test_logits_that_are_still_held_outlive_an_optimizers_step():
    logits = []
    for model in twins("llama"):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        out = model(**labelled(6))
        out.loss.backward()
        optimizer.step()
        logits.append(out.logits)
    assert_close(*logits)


def test_logits_that_nobody_holds_are_never_computed():
    model, _ = twins("llama")
    with nkt.profile() as launches:
        model(**labelled(6)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert products_with_the_head(launches) == 0


@pytest.mark.parametrize("view", [Tensor.detach, lambda x: x.data], ids=["detach", "data"])
def test_logits_whose_weights_were_changed_by_hand_are_refused(view):
    model, _ = twins("llama")
    out = model(**labelled(6))
    view(model.lm_head.weight).mul_(2)
    with pytest.raises(RuntimeError, match="has changed since"):
        out.logits.sum()


def test_so_are_those_of_a_frozen_head_with_a_pruned_column_or_another_bias():
    model, _ = twins("llama")
    model.lm_head = nkt.Linear(32, 50).requires_grad_(False)
    for part in (model.lm_head.weight.data[:, 5], model.lm_head.bias.data[5:]):
        out = model(**labelled(2))
        part.zero_()
        with pytest.raises(RuntimeError, match="has changed since"):
            out.logits.sum()


def test_asking_for_the_gradient_of_the_logits_is_warned_of():
    with pytest.warns(UserWarning, match="get none of its gradient"):
        twins("llama")[0](**labelled(6)).logits.retain_grad()


def test_without_logits_an_evaluation_is_fused_too():
    model, stock = twins("llama", switch={"keep_logits": False})
    with torch.no_grad(), nkt.profile() as launches:
        out = model(**labelled(6))
    assert out.logits is None
    assert launched(launches)["linear_cross_entropy"] == 1
    assert_close(out.loss, stock(**labelled(6)).loss)


def test_a_loss_function_of_the_users_own_gets_the_logits():
    models = twins("llama")
    for model in models:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert_close(*(model(**labelled(6)).loss for model in models))


@pytest.mark.slow
@pytest.mark.parametrize("keep_logits", [False, True])
def test_a_compiled_training_step(keep_logits, compile_whole):
    model, stock = twins("llama", switch={"keep_logits": keep_logits})
    compiled = compile_whole(model)
    with nkt.profile() as launches:
        assert_same_training_step(compiled, stock, labelled(6, 2) | {"use_cache": False})
    assert launched(launches)["linear_cross_entropy"] == (not keep_logits)
