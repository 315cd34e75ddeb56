"""Random numbers: their distributions, and the states that they follow from."""

import numpy as np
import pytest

import nki_kernels as nk

pytestmark = pytest.mark.simulator_only

DRAW = """
def draw(unit=engine.vector):
    tile = sb(8, 64, dtype=uint32)
    nisa.rng(tile, unit)
    return out(tile)
"""


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
def test_every_bit_is_fair(run, dtype):
    drawn = run(f"t = sb(128, 256, dtype=nl.{dtype}); nisa.rng(t); return out(t)", target="trn1")
    bits = np.unpackbits(drawn.view(np.uint8)).reshape(128, 256, -1)
    assert np.abs(bits.mean(axis=(0, 1)) - 0.5).max() < 0.015
    assert abs((bits[1:] == bits[:-1]).mean() - 0.5) < 0.005
    assert abs((bits[:, 1:] == bits[:, :-1]).mean() - 0.5) < 0.005


def test_a_seed_repeats_its_sequence(run):
    seed = "nisa.set_rng_seed(nl.full((1, 1), {}, uint32))"
    steps = [seed.format(5), "p, q = draw(), draw()", seed.format(5), "r = draw()", seed.format(6)]
    first, second, again, other = run(DRAW + "\n".join(steps) + "\nreturn p, q, r, draw()")
    assert (first == again).all()
    assert not np.isin(first, [second, other]).any()


@pytest.mark.parametrize(("unit", "words"), [("gpsimd", 6), ("vector", 24)])
def test_a_saved_state_resumes_its_sequence(run, unit, words):
    body = f"""
unit, saved = engine.{unit}, sb(8, {words}, dtype=uint32)
draw(unit)
nisa.rand_get_state(saved, unit)
first = draw(unit)
nisa.rand_set_state(saved, unit)
again = draw(unit)
nisa.rand_set_state(sb(8, {words}, dtype=uint32), unit)
return first, again, draw(unit)
"""
    first, again, alike = run(DRAW + body, target="trn3")
    assert (first == again).all()
    assert len(np.unique(first)) == first.size
    assert (alike == alike[0]).all()


def test_rand2_fills_each_partitions_range(run):
    body = "t = sb(2, 4096); nisa.rand2(t, nl.load(a), 3.0); return out(t)"
    drawn = run(body, np.array([[-1], [2]], np.float32), target="trn3")
    quantiles = np.quantile(drawn, [0, 0.5, 1], axis=1).T
    np.testing.assert_allclose(quantiles, [[-1, 1, 3], [2, 2.5, 3]], atol=0.1)


@pytest.mark.parametrize(
    "body",
    [
        "t = sb(3, 4096); nisa.dropout(t, t, nl.load(a)); return out(t)",
        "return out(nl.dropout(sb(3, 4096), nl.load(a), bfloat16))",
    ],
)
def test_dropout_only_zeroes(run, body):
    result = run(body, np.array([[0], [0.25], [1]], np.float32)).astype(np.float32)
    assert set(result.ravel()) == {0, 1}
    assert result.mean(axis=1).tolist() == [1, pytest.approx(0.75, abs=0.03), 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rand_stays_below_one(run, dtype):
    draw = f"out(nl.rand((128, 128), nl.{dtype}))"
    seed = "nl.random_seed(sb(1, 1, dtype=int32))"
    first, again = run(f"{seed}; t = {draw}; {seed}; return t, {draw}")
    assert (first == again).all()
    assert 0 <= first.min() <= first.max() < 1
    assert first.astype(np.float32).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("target", "call", "message"),
    [
        ("trn2", "nisa.rng(sb(8, 8))", "must be int16"),
        ("trn1", "nisa.rng(sb(8, 8, dtype=int32), engine.gpsimd)", "needs trn2"),
        ("trn2", "nisa.rng(ps(8, 8, dtype=int32), engine.gpsimd)", "can't reach"),
        ("trn2", "nisa.rng(sb(8, 8, dtype=int32), engine.scalar)", "vector or gpsimd"),
        ("trn2", "nisa.rand2(sb(8, 8), 0.0, 1.0)", "needs trn3"),
        ("trn3", "nisa.rand2(sb(8, 8), 1.0, 1.0)", "less than max"),
        ("trn2", "nisa.dropout(sb(8, 8, dtype=bfloat16), sb(8, 8), 0.5)", "must be float32"),
        ("trn2", "nisa.dropout(sb(8, 8), sb(8, 8), 1.5)", "from 0 to 1"),
        ("trn2", "nisa.dropout(sb(8, 8), sb(8, 8), sb(8, 2))", r"shape \(8, 1\)"),
        ("trn2", "nl.dropout(sb(8, 8, dtype=int32), sb(8, 1, dtype=bfloat16))", "must be float32"),
        ("trn2", "nisa.set_rng_seed(sb(1, 2))", "one value of 32 bits"),
        ("trn1", "nisa.rand_get_state(sb(8, 6, dtype=uint32))", "needs trn2"),
        ("trn2", "nisa.rand_get_state(sb(8, 24, dtype=uint32), engine.vector)", "needs trn3"),
        ("trn2", "nisa.rand_set_state(sb(8, 24, dtype=uint32))", r"shape \(8, 6\)"),
        ("trn2", "nisa.rand_set_state(sb(8, 6))", "must be uint32"),
        ("trn2", "nl.rand((8, 8), int32)", "must be a float"),
    ],
)
def test_errors(run, target, call, message):
    with pytest.raises(nk.KernelError, match=rf"case\.py:\d+: .*{message}"):
        run(call, target=target)
