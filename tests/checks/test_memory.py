"""Checking takes memory in proportion to the problem, and cutting it up changes no answer."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nki_kernels.cli.checking import as_results, check, formula
from nki_kernels_reference import (
    attention_scores,
    gated_mlp,
    linear_cross_entropy,
    matmul_chain,
    moe,
)
from nki_kernels_reference.attention import attention, attention_tolerance
from nki_kernels_reference.attention_backward import (
    attention_backward,
    attention_backward_tolerance,
)
from tests.checks.cases import Random
from tests.checks.long_run import independent_cases
from tests.checks.strategies import STRATEGIES
from tests.checks.strategies.attention import attentions, gradients

MIB = 2**20


def ones(*shape):
    return np.ones(shape, np.float32)


def forward(heads, queries, keys, dim):
    q, k = ones(1, heads, queries, dim), ones(1, 1, keys, dim)
    return {"q": q, "k": k, "v": k}, [q]


def backward(*sizes):
    arguments, (q,) = forward(*sizes)
    upstream = {"out": q, "lse": ones(*q.shape[:3]), "d_out": q, "renormalize": False}
    return arguments | upstream, [q, arguments["k"], arguments["k"]]


def decode(heads, keys, dim):
    q, cache = ones(1, heads, 1, dim), ones(1, 1, keys, dim)
    return {"q": q, "k_cache": cache, "v_cache": cache, "lengths": np.array([keys])}, [q]


def rows(*names):
    return dict.fromkeys(names, ones(2**22)), [ones(2**22)]


def chain(rows, hidden):
    return {"a": ones(rows, 1), "b0": ones(1, hidden), "b1": ones(hidden, 1)}, [ones(rows, 1)]


def packed(heads, keys, dim):
    q, k = ones(1, heads, dim), ones(keys, 1, dim)
    return {"q": q, "k": k, "v": k, "cu_seqlens_q": [0, 1], "cu_seqlens_k": [0, keys]}, [q]


def mlp(tokens, inner):
    x, weight = ones(tokens, 1), ones(inner, 1)
    return {"x": x, "w_gate": weight, "w_up": weight, "w_down": weight.T}, [x]


def mixture(tokens, inner):
    x, weights = ones(tokens, 1), {"w_gate_up": ones(1, 2 * inner, 1), "w_down": ones(1, 1, inner)}
    return {"x": x, "expert_ids": np.zeros(x.shape, int), "expert_weights": x} | weights, [x]


def loss(tokens, classes):
    arguments = {"x": ones(tokens, 1), "weight": ones(classes, 1), "labels": np.zeros(tokens, int)}
    return arguments, [ones(tokens)]


def routed(tokens, experts, top_k):
    logits, ids = ones(tokens, experts), np.tile(np.arange(top_k), (tokens, 1))
    return {"logits": logits, "ids": ids, "d_weights": ones(*ids.shape)}, [logits]


SQUARE, MLP_GRADS = ones(256, 256), [ones(256, 1)] * 3 + [ones(1, 256)]
PROBLEMS = {
    "many heads to a key head": ("attention", lambda: forward(71, 1, 4096, 64)),
    "one long row": ("attention", lambda: forward(8, 1, 2**17, 1)),
    "many heads, backward": ("attention_backward", lambda: backward(71, 1, 2048, 64)),
    "one long row, backward": ("attention_backward", lambda: backward(8, 1, 2**17, 1)),
    "many heads, decoding": ("decode_attention", lambda: decode(71, 4096, 64)),
    "a long softmax": ("softmax", lambda: rows("x")),
    "its gradient": ("softmax_backward", lambda: rows("out", "d_out")),
    "a long gate": ("gated_activation", lambda: rows("gate", "up")),
    "a long norm": ("rms_norm", lambda: rows("x", "weight")),
    "a wide middle": ("matmul_chain", lambda: chain(2048, 2048)),
    "many heads, packed": ("varlen_attention", lambda: packed(71, 4096, 64)),
    "many choices": ("route_backward", lambda: routed(512, 256, 64)),
}


def peak_bytes(op, arguments, results):
    tracemalloc.start()
    try:
        check(op, arguments, results)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_check_takes_two_float64_copies_of_the_results_and_some_blocks(name):
    op, make = PROBLEMS[name]
    arguments, results = make()
    assert peak_bytes(op, arguments, results) < 48 * MIB + 16 * sum(x.size for x in results)


@pytest.mark.parametrize(
    ("reference", "block", "make"),
    [
        (gated_mlp, "AT_ONCE", mlp),
        (moe, "AT_ONCE", mixture),
        (linear_cross_entropy, "BLOCK_LOGITS", loss),
    ],
)
def test_a_layers_middle_is_never_held_whole(monkeypatch, reference, block, make):
    monkeypatch.setattr(reference, block, 2**14)
    assert peak_bytes(reference.__name__.rpartition(".")[2], *make(2048, 256)) < 8 * 2048 * 256


@pytest.mark.parametrize(
    ("op", "operands", "others", "results"),
    [
        ("rms_norm_backward", "x d_out", {"weight": ones(256)}, [SQUARE, ones(256)]),
        ("rope", "cos sin", {"x": SQUARE[None, None]}, [SQUARE[None, None]]),
        ("route", "logits", {"top_k": 2}, [ones(256, 2)] * 2),
        ("gated_mlp_backward", "gate up", mlp(256, 256)[0] | {"d_out": ones(256, 1)}, MLP_GRADS),
    ],
)
def test_a_check_on_whole_arrays_takes_20_float64_copies_at_most(op, operands, others, results):
    arguments = dict.fromkeys(operands.split(), SQUARE) | others
    assert peak_bytes(op, arguments, results) < 20 * 8 * SQUARE.size


@settings(max_examples=settings.default.max_examples // 2)
@given((attentions(effort=0.1) | gradients(effort=0.1)), st.integers(1000, 8000))
def test_blocks_change_neither_the_answer_nor_its_bound(case, scores_at_once):
    functions = (attention, attention_tolerance)
    if case.op == "attention_backward":
        functions = (attention_backward, attention_backward_tolerance)
    arguments = case.values()
    for function, rtol in zip(functions, (1e-9, 1e-2), strict=True):
        whole = as_results(function(**arguments))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(attention_scores, "SCORES_AT_ONCE", scores_at_once)
            in_blocks = as_results(function(**arguments))
        for pair in zip(in_blocks, whole, strict=True):
            np.testing.assert_allclose(*map(np.array, pair), rtol, atol=1e-9)


@pytest.mark.parametrize("op", STRATEGIES)
def test_a_check_in_pieces_agrees_with_one_in_a_piece(op):
    for case, _ in itertools.islice(independent_cases(STRATEGIES[op](0.1), op), 5):
        arguments = case.values()
        rough = [1.01 * np.asarray(x) for x in as_results(formula(op)(**arguments))]
        size = max(1, rough[0].size // 3)
        whole, cut = (check(op, arguments, rough, piece_elements=n) for n in (2**30, size))
        for one, other in zip(whole, cut, strict=True):
            assert one.elements == other.elements
            assert one.max_error == pytest.approx(other.max_error, abs=1e-9)


def test_blocks_of_an_experts_rows_change_nothing(monkeypatch):
    shapes = (40, 3), (2, 8, 3), (2, 3, 4), (40, 2)
    *arrays, weights = (Random(shape, "float32").make(0) for shape in shapes)
    arrays += [np.arange(80).reshape(40, 2) % 3, weights]
    whole = moe.moe(*arrays, save=True)
    monkeypatch.setattr(moe, "AT_ONCE", 1)
    for pair in zip(moe.moe(*arrays, save=True), whole, strict=True):
        np.testing.assert_allclose(*pair)


def test_panels_of_the_middle_change_nothing(monkeypatch):
    arrays = [Random(shape, "float32").make(0) for shape in ((2, 5, 3), (3, 40), (2, 40, 4))]
    functions = (matmul_chain.matmul_chain, matmul_chain.matmul_chain_tolerance)
    whole = [function(*arrays, activation="silu") for function in functions]
    monkeypatch.setattr(matmul_chain, "MIDDLE_AT_ONCE", 70)
    np.testing.assert_allclose([each(*arrays, activation="silu") for each in functions], whole)
