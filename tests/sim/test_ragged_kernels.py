"""Whole kernels whose work follows their data, on two cores: they run, and they profile."""

import numpy as np
import pytest

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

# Each block of 16 rows gathers its tokens, multiplies them by one expert and adds to the result.
EXPERTS = """
    x, weights, (tokens, experts, count) = a, b, c
    result = shared(2, *x.shape)
    result[core] = nl.zeros(x.shape, float32)
    def block(turn):
        mine = turn * 2 + core
        rows = nl.load(tokens[mine])
        expert = nisa.scalar_load(experts[nl.ds(mine, 1)])
        gathered, turned = nl.zeros((16, 8), float32), ps(8, 16)
        nisa.dma_copy(gathered, x.vector_select(0, rows), oob_mode=oob_mode.skip)
        nisa.nc_transpose(turned, gathered)
        update = nl.copy(nl.matmul(nl.copy(turned), nl.load(weights[expert]), True))
        target = result[core].vector_select(0, rows)
        nisa.dma_compute(target, [target, update], nl.add, oob_mode=oob_mode.skip)
    nl.fori_loop(0, nisa.scalar_load(count), block)
    return result
"""

# Rows whose sum of exponentials overflows are computed again, as often as the busier core needs.
GUARDED = """
    result = shared(*a.shape)
    scores, weights, sums = nl.load(a[core]), sb(*a.shape[1:]), sb(a.shape[1], 1)
    nisa.activation_reduce(weights, nl.exp, scores, nl.add, sums)
    result[core] = weights
    found, most = sb(1, a.shape[1] + 1, dtype=int32), sb(1, 1, dtype=int32)
    nisa.nonzero_with_count(found, nl.transpose(nl.greater(sums, 1e30)))
    nisa.sendrecv_compute(found[:, -1:], most, 1 - core, 1 - core, nl.maximum)
    def again(turn):
        index, row = nl.copy(found[:, nl.ds(turn, 1)]), nl.zeros((1, a.shape[2]), float32)
        nisa.dma_copy(row, a[core][nl.ds(index, 1)], oob_mode=oob_mode.skip)
        nisa.activation(row, nl.exp, row, nl.negative(nl.max(row, 1)))
        nisa.dma_copy(result[core][nl.ds(index, 1)], row, oob_mode=oob_mode.skip)
    nl.fori_loop(0, nisa.scalar_load(most), again)
    return result
"""

HASHED = """
    result, words = shared(2, 8, 16, dtype=uint32), sb(8, 16, dtype=uint32)
    nisa.iota(words, [[1, 16]], core * 128, 16)
    nisa.tensor_scalar(words, words, nl.bitwise_xor, nl.load(a.broadcast(0, 8)))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = nl.bitwise_xor(words, nl.right_shift(words, shift))
        nisa.tensor_tensor(words, mixed, nl.full((8, 16), factor, uint32), nl.multiply)
    result[core] = words
    return result
"""


@pytest.fixture(autouse=True)
def two_cores():
    with nk.using(mode="simulator", target="trn2", lnc=2):
        yield


def routed(turns):
    """Operands for six blocks of 5 to 10 tokens, of which each core takes `turns`."""
    rng = np.random.default_rng(0)
    tokens = np.full((6, 16, 1), -1, np.int32)
    for size, block in enumerate(tokens, 5):
        block[:size, 0] = rng.permutation(20)[:size]
    x, weights = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((20, 8), (3, 8, 8)))
    return x, weights, (tokens, np.int32([2, 0, 1, 1, 0, 2]), np.int32([turns]))


@pytest.mark.parametrize("turns", [0, 1, 3])
def test_experts(load, turns):
    x, weights, (tokens, experts, _) = operands = routed(turns)
    expected = np.zeros_like(x)
    for block, expert in zip(tokens[: 2 * turns], experts, strict=False):
        expected[block[block >= 0]] += x[block[block >= 0]] @ weights[expert]
    np.testing.assert_array_equal(load(EXPERTS)(*operands).sum(0), expected)


def test_the_profile_of_experts_follows_the_routing(load):
    kernel, (x, weights, tables) = load(EXPERTS), routed(3)
    reports = [nk.profile(kernel, *routed(turns)) for turns in (0, 1, 3)]
    worst = nk.profile(kernel, x, weights, tuple(map(nk.Spec.of, tables)))
    assert reports[0].latency_us < reports[1].latency_us < reports[2].latency_us <= worst.latency_us
    assert reports[2].hbm_bytes < worst.hbm_bytes
    assert (reports[2].assumptions, reports[2].iterations) == ((), worst.iterations)


@pytest.mark.parametrize("large", [[], [(0, 1), (0, 3), (1, 2)]])
def test_a_guard_computes_again_what_overflowed(load, large):
    scores = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)
    expected = np.exp(scores)
    for row in large:
        expected[row] /= expected[row].max()
        scores[row] += 80
    np.testing.assert_allclose(load(GUARDED)(scores), expected, rtol=1e-4)


def test_the_profile_of_a_guard_says_that_it_took_the_worst_case(load):
    report = nk.profile(load(GUARDED), nk.Spec((2, 4, 8), "float32"))
    assert any("5 iterations, the most" in each for each in report.assumptions)


def test_a_hash_is_exact(load):
    seed = np.uint32([[0xDEADBEEF]])
    words = np.arange(256, dtype=np.uint32) ^ seed
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ words >> shift) * np.uint32(factor)
    np.testing.assert_array_equal(load(HASHED)(seed), words.reshape(2, 8, 16))
