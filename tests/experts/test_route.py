"""The order in which `route` ranks, and its refusals."""

import numpy as np
import pytest

import nki_kernels as nk


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_go_to_the_lower_id(scoring):
    logits = np.zeros((2, 40), np.float32)
    logits[1, [30, 7]] = 1
    _, ids = nk.route(logits, 10, scoring=scoring)
    assert ids.tolist() == [list(range(10)), [7, 30, 0, 1, 2, 3, 4, 5, 6, 8]]


def test_a_hidden_expert_is_chosen_last_and_only_once():
    weights, ids = nk.route(np.float32([[-np.inf, 300, -np.inf, 300]]), 4)
    assert ids.tolist() == [[1, 3, 0, 2]]
    assert weights.tolist() == [[0.5, 0.5, 0, 0]]


def test_nan_shows_in_its_own_tokens_weights():
    weights, ids = nk.route(np.float32([[0, np.nan, 1], [0, 2, 1]]), 2)
    assert ids.tolist() == [[1, 2], [1, 2]]
    assert np.isnan(weights).any(1).tolist() == [True, False]


def test_the_bias_ranks_and_does_not_weigh():
    options = {"scoring": "sigmoid", "normalize": False, "groups": 2, "top_groups": 1, "scale": 4}
    weights, ids = nk.route(np.float32([[5, 5, 0, 0]]), 1, bias=np.float32([0, 0, 0, 2]), **options)
    assert (weights.item(), ids.item()) == (pytest.approx(2), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "too small"),
        ({"top_k": 7}, "6 experts to choose from"),
        ({"groups": 2}, "scoring='sigmoid'"),
        ({"scoring": "sigmoid", "groups": 4}, "doesn't divide"),
        ({"scoring": "sigmoid", "groups": 2, "top_groups": 3}, "more than groups"),
        ({"scoring": "sigmoid", "groups": 3, "top_groups": 1, "top_k": 3}, "2 experts to choose"),
        ({"scoring": "sigmoid", "bias": np.zeros(5, "f4")}, "one number an expert"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nk.route(np.zeros((2, 6), np.float32), **{"top_k": 2} | options)


@pytest.mark.parametrize("stray", [-1, 6])
def test_the_gradient_takes_only_ids_of_experts(stray):
    with pytest.raises(ValueError, match=f"ids has {stray}, which is none of the 6"):
        nk.route_backward(np.zeros((1, 6), "f4"), [[2, stray]], np.ones((1, 2), "f4"))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_gradients_of_a_repeated_id_are_added_in_float32(scoring):
    logits, d_weights = np.float32([[0.5, -1, 2]]), np.float32([[-3.01, 0.02, 2.98]])
    options = {"scoring": scoring, "normalize": False}
    repeated = nk.route_backward(logits, [[1, 1, 1]], d_weights, **options)
    once = nk.route_backward(logits, [[1]], d_weights.cumsum(1)[:, -1:], **options)
    assert repeated[0, 1] < 0
    assert np.array_equal(repeated, once)
