"""The functions of `nki.language` that take several instructions, against numpy."""

import numpy as np
import pytest

from tests.sim.helpers import TARGETS

pytestmark = pytest.mark.simulator_only

X, W = 3 * np.random.default_rng(0).standard_normal((2, 4, 3, 8), np.float32)
EDGES = [
    0,
    0.5,
    1,
    1.5,
    2.5,
    0.99999994,
    1e-30,
    2**23 - 0.5,
    2**23 + 1,
    2**31,
    1e30,
    np.inf,
    np.nan,
]


def rms_norm(axis):
    return X / np.sqrt((X * X).mean(axis, keepdims=True) + 0.5) * W


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("cos(x)", np.cos(X)),
        ("subtract(x, w[:, 0, :1])", X - W[:, :1, :1]),
        ("subtract(w[:, 0, :1], x)", W[:, :1, :1] - X),
        ("tan(x)", np.tan(X)),
        ("var(x, 2)", X.var(2, keepdims=True)),
        ("var(nl.add(x, 1000.0), (1, 2))", X.var((1, 2), keepdims=True)),
        ("rms_norm(x, w, 2, 8, 0.5)", rms_norm(2)),
        ("rms_norm(x, w, (1, 2), 24, 0.5)", rms_norm((1, 2))),
        ("all(nl.greater(x, -4.0), 2)", (X > -4).all(2)),
    ],
)
def test_functions(run, target, call, expected):
    result = run(f"x, w = nl.load(a), nl.load(b); return out(nl.{call})", X, W, target=target)
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc"])
def test_rounding_is_exact(run, name):
    x = np.array([EDGES, np.negative(EDGES)], np.float32)
    np.testing.assert_array_equal(
        run(f"return out(nl.{name}(nl.load(a)))", x), getattr(np, name)(x)
    )


def test_gather_flattened(run):
    indices = np.random.default_rng(0).integers(0, 24, (4, 5), np.uint32)
    result = run("return out(nl.gather_flattened(nl.load(a), nl.load(b)))", X, indices)
    np.testing.assert_array_equal(result, np.take_along_axis(X.reshape(4, -1), indices, 1))
