"""`nk.rope` and its gradient at their edges. Drawn calls are in tests/checks."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.checks.helpers import checked
from tests.rows.test_rms_norm import normal


def angles(positions, rotary):
    return np.asarray(positions)[..., None] * 100.0 ** -np.linspace(0, 1, rotary // 2)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("positions", [[[0, 1, 2], [7, 8, 9]], [[3], [40]]], ids=str)
def test_each_sequence_turns_by_its_own_positions(positions, interleaved):
    """A pair is a complex number, which is multiplied by exp(i * angle)."""
    x, turns = normal(2, 3, len(positions[0]), 12), angles(positions, 8)
    twice = np.repeat(turns, 2, -1) if interleaved else np.tile(turns, 2)
    cos, sin = np.cos(twice).astype("f4"), np.sin(twice).astype("f4")
    real, imaginary = np.s_[0:8:2, 1:8:2] if interleaved else np.s_[0:4, 4:8]

    out = nk.rope(x, cos, sin, interleaved=interleaved)
    expected = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * turns[:, None])
    np.testing.assert_allclose(out[..., real] + 1j * out[..., imaginary], expected, atol=1e-6)
    np.testing.assert_array_equal(out[..., 8:], x[..., 8:])
    opposite = nk.rope(x, cos, -sin, interleaved=interleaved)
    np.testing.assert_array_equal(nk.rope_backward(x, cos, sin, interleaved=interleaved), opposite)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_call_is_cut_into_launches_along_every_axis(batch):
    cos, sin = (normal(batch, 300, 256, seed=seed) for seed in (1, 2))
    with nk.using(max_instructions=12, lnc=1):
        checked(nk.rope, normal(3, 5, 300, 256), cos, sin)


@pytest.mark.simulator_only
def test_the_widest_head_fits_the_smallest_sbuf():
    x, table = nk.Spec((1, 2, 1024, 2048), "float32"), nk.Spec((1024, 2048), "float32")
    with nk.using(target="trn1", lnc=1):
        assert nk.profile(nk.rope, x, table, table).launches == 1


@pytest.mark.parametrize(
    ("x", "cos", "sin", "message"),
    [
        ((2, 5, 8), (5, 8), (5, 8), r"reshape it to \(batch, heads, tokens, dim\)"),
        ((2, 3, 5, 8), (3, 5, 8), (3, 5, 8), r"it must be \(2 or 1, 5, rotary dim\)"),
        ((2, 3, 5, 8), (2, 1, 8), (2, 1, 8), r"cos has shape \(2, 1, 8\)"),
        ((2, 3, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8), r"cos has shape \(2, 1, 5, 8\)"),
        ((2, 3, 5, 8), (2, 5, 8), (1, 5, 8), "give it the shape of cos"),
        ((2, 3, 5, 8), (5, 3), (5, 3), "rotary dim of 3.*an even number"),
        ((2, 3, 5, 8), (5, 10), (5, 10), "up to a head's dim, 8"),
        ((1, 1, 1, 2050), (1, 2), (1, 2), "heads of at most 2048"),
    ],
)
def test_mismatched_shapes_are_refused(x, cos, sin, message):
    with pytest.raises(ValueError, match=message):
        nk.rope(normal(*x), normal(*cos), normal(*sin))
