"""The gated MLP on inputs that have broken such kernels. tests/checks draws the ordinary ones."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from nki_kernels.chips import CHIPS
from nki_kernels.core.split import typical_launch
from nki_kernels.kernels.mlp.schedule import Blocking
from nki_kernels.ops.mlp.plan import MlpPlan
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.run import call_of
from nki_kernels.tuning.lookup import choosing
from tests.checks.cases import Random
from tests.checks.helpers import checked
from tests.checks.strategies.common import MACHINES

BF16 = as_dtype("bfloat16")
on_each_chip = pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])


def shapes(tokens, hidden, inner):
    return (tokens, hidden), (inner, hidden), (inner, hidden), (hidden, inner)


def operands(*sizes, dtype="bfloat16"):
    each = enumerate(shapes(*sizes))
    return [Random(shape, dtype, size=0.1 if i else 1).make(i).copy() for i, shape in each]


def specs(*sizes, dtype="bfloat16"):
    return [nk.Spec(shape, dtype) for shape in shapes(*sizes)]


def under(plan):
    return choosing(lambda choice: plan if choice.op == "gated_mlp" else choice.planned)


def test_squares_that_overflow_float16_are_normed_to_ones():
    x, eye = np.full((2, 130), 8000, np.float16), np.eye(130, dtype=np.float16)
    norm = {"norm_weight": np.zeros(130, np.float16), "norm_offset": 1}
    assert (nk.gated_mlp(x, eye, eye, eye, activation="relu", **norm) == 1).all()


def test_a_middle_past_float16_is_infinite_and_spoils_only_its_token():
    x, ones = np.array([[300], [1]], np.float16), np.ones((2, 1), np.float16)
    w_down = np.array([[0.01, 0.01], [0.01, -0.01]], np.float16)
    out, gate, up = checked(nk.gated_mlp, x, ones, ones, w_down, save=True)
    assert np.isfinite(out).tolist() == [[False, False], [True, True]]
    checked(nk.gated_mlp_backward, x, ones, ones, w_down, gate, up, np.full_like(out, 2e4))


@pytest.mark.parametrize(
    ("gate", "up", "middle"), [(9, 9, 49), (9, -9, -49), (3, -2, -6), (-9, 9, 0)]
)
def test_the_limit_caps_the_gate_above_and_up_on_both_sides(gate, up, middle):
    x, w_gate, w_up = (np.full((1, 1), value, "f4") for value in (1, gate, up))
    assert nk.gated_mlp(x, w_gate, w_up, x, activation="relu", limit=7) == middle


@on_each_chip
def test_a_token_that_is_not_finite_spoils_no_other(target, lnc):
    x, *weights = operands(5, 140, 260)
    spoiled, norm_weight = x.copy(), np.ones(140, BF16)
    spoiled[1, 3], spoiled[3, 139] = np.inf, np.nan
    with nk.using(target=target, lnc=lnc):
        right, found = (nk.gated_mlp(t, *weights, norm_weight=norm_weight) for t in (x, spoiled))
    assert np.array_equal(found[::2], right[::2])
    assert np.isnan(found[1::2].astype("f4")).all()


@pytest.mark.parametrize("mesh", [None, nk.Mesh(inner=3)])
def test_partial_sums_are_not_rounded_and_terms_are_added_once(mesh):
    """257 - 256 leaves 1 only in float32."""
    one, w_in, w_down = np.ones((1, 1), BF16), np.ones((384, 1), BF16), np.zeros((1, 384), BF16)
    w_down[0, [0, 1, -1]] = 256, 1, -256
    terms = {"residual": 10 * one, "down_bias": 100 * one[0]}
    assert nk.gated_mlp(one, w_in, w_in, w_down, activation="relu", mesh=mesh, **terms) == 111


def test_a_vector_on_a_mesh():
    (x,), *weights = operands(1, 5, 7)
    _, gate, up = checked(nk.gated_mlp, x, *weights, residual=x, save=True, mesh=2)
    checked(nk.gated_mlp_backward, x, *weights, gate, up, x, mesh=nk.Mesh(m=2, inner=2))


@pytest.mark.parametrize("hidden", [100, 260])
@pytest.mark.parametrize(("on_chip", "swaps"), [(True, True), (True, False), (False, False)])
def test_each_way_for_two_cores_to_finish(hidden, on_chip, swaps):
    """Their halves are unequal, and in a narrow result the second core has no columns."""
    x, *weights = operands(19, hidden, 300, dtype="float32")
    plan = MlpPlan(Blocking(8, 1, True), on_chip, swaps, panel=256, chunk=512, prefetch=2)
    with nk.using(target="trn2", lnc=2), under(plan):
        checked(nk.gated_mlp, x, *weights, residual=x)


@pytest.mark.parametrize("sizes", [(0, 5, 7), (3, 0, 7), (3, 5, 0)])
def test_empty_axes(sizes):
    x, *weights = operands(*sizes)
    terms = {"residual": x, "norm_weight": np.ones(sizes[1], "f4")}
    biases = dict.fromkeys(("gate_bias", "up_bias"), np.ones(sizes[2], "f4"))
    _, gate, up = checked(nk.gated_mlp, x, *weights, save=True, **terms, **biases)
    checked(nk.gated_mlp_backward, x, *weights, gate, up, x, **biases)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w_up": np.ones((6, 5), BF16)}, ValueError, r"w_up has shape \(6, 5\).* \(7, 5\)"),
        ({"w_down": np.ones((7, 5), BF16)}, ValueError, r"w_down has.*\(5, 7\), as \(out, in\)"),
        ({"w_gate": np.ones((7, 5), "f4")}, TypeError, "w_gate has dtype float32 but x"),
        ({"norm_weight": np.ones(7, BF16)}, ValueError, r"norm_weight has shape \(7,\)"),
        ({"residual": np.ones(5, BF16)}, ValueError, r"residual has shape \(5,\).* \(3, 5\)"),
        ({"x": np.ones((), BF16)}, ValueError, r"x has shape \(\)"),
        ({"x": nk.Spec((1, 2**16 + 1), BF16)}, ValueError, "at most 65536: use nk.matmul"),
        ({"activation": None}, ValueError, "activation=None is unknown"),
        ({"limit": 0}, ValueError, "not positive"),
        ({"alpha": 0}, ValueError, "out of range"),
        ({"eps": -1}, ValueError, "is negative"),
        ({"mesh": nk.Mesh(k=2)}, ValueError, "use batch, m, inner"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = dict(zip(("x", "w_gate", "w_up", "w_down"), operands(3, 5, 7), strict=True))
    with pytest.raises(error, match=message):
        nk.gated_mlp(**arguments | change)


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn3", 2)])
def test_the_largest_published_layers_are_cut_into_launches(target, lnc):
    """Llama 3.1 405B's, on its whole context."""
    with nk.using(target=target, lnc=lnc):
        _, launches = typical_launch(call_of(nk.gated_mlp, *specs(2**17, 16384, 53248)))
        assert 1 < launches <= current().max_launches


def test_too_many_launches_are_refused():
    x, *weights = specs(10**11, 512, 512)
    saved = nk.Spec((512, 10**11), BF16)
    with pytest.raises(ValueError, match="more than 4,096 launches"):
        nk.profile(nk.gated_mlp, x, *weights)
    with pytest.raises(ValueError, match="more than 4,096 launches"):
        nk.profile(nk.gated_mlp_backward, x, *weights, saved, saved, x)


@pytest.mark.slow
@pytest.mark.simulator_only
@settings(max_examples=2 * settings.default.max_examples)
@given(
    st.tuples(st.integers(1, 1300), st.integers(1, 5000), st.integers(1, 2000)),
    st.sampled_from(["bfloat16", "float32", "fp8", "int8"]),
    st.sampled_from([None, 128]),
    st.sampled_from(MACHINES),
    st.integers(0, 1000),
)
def test_a_listed_plan_fits_the_chip_and_its_estimate(sizes, dtype, block, machine, pick):
    chip, lnc = CHIPS[machine[0]], machine[1]
    with nk.using(target=chip.name, lnc=lnc):
        x, *weights = specs(*sizes, dtype="bfloat16" if "8" in dtype else dtype)
        weights = [nk.quantize(w, dtype, block=block) if "8" in dtype else w for w in weights]
        hidden, inner = (nk.Spec((size,), "float32") for size in sizes[1:])
        options = {"norm_weight": hidden, "norm_offset": 1, "down_bias": hidden, "residual": x}
        options |= {"gate_bias": inner, "up_bias": inner, "limit": 7, "up_offset": 1, "save": True}
        call = call_of(nk.gated_mlp, x, *weights, **options)
        plans = call.op.plans.plans(call.problem, chip, lnc, None)
        plans = [each for each in plans if each.instructions < 20_000]
        assume(plans)
        plan, _, instructions = plans[pick % len(plans)]
        with under(plan):
            report = nk.profile(nk.gated_mlp, x, *weights, **options)
    assert report.instructions <= instructions or not plan.on_chip
    assert report.peak_sbuf_bytes <= chip.sbuf_bytes


@pytest.mark.slow
@on_each_chip
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_widest_tokens_fit(target, lnc, dtype):
    x, *weights = operands(9, 2**16, 3, dtype=dtype)
    with nk.using(target=target, lnc=lnc):
        _, gate, up = checked(nk.gated_mlp, x, *weights, norm_weight=x[0], save=True)
        checked(nk.gated_mlp_backward, x, *weights, gate, up, x)
