"""What `moe` promises beyond its formula, which tests/checks holds it to."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.core import split
from nki_kernels.ops.experts import cases, forward_plan
from nki_kernels.runtime.launches import recording
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.sharding.run import call_of
from tests.checks.cases import Random, RandomIds
from tests.checks.helpers import checked

KERNELS = {"one token": 1, "few tokens": 9, "sorted": 130}


def layer(tokens, routing="even", count=4, hidden=24, inner=10, top_k=2, dtype="bfloat16"):
    shapes = {"x": (tokens, hidden), "w_gate_up": (count, 2 * inner, hidden)}
    shapes |= {"w_down": (count, hidden, inner), "expert_weights": (tokens, top_k)}
    arrays = {name: Random(shape, dtype).make(len(name)).copy() for name, shape in shapes.items()}
    return arrays | {"expert_ids": RandomIds((tokens, top_k), "int32", routing, count).make(0)}


def with_upstream(arguments):
    out, gate, up = nk.moe(**arguments, save=True)
    return arguments | {"gate": gate, "up": up, "d_out": np.ones_like(out)}


def test_no_token_is_dropped_when_one_expert_has_them_all():
    checked(nk.moe, **layer(700, "same", count=16))


@pytest.fixture
def in_tracks(monkeypatch):
    """Also for layers that are too small to gain by them."""
    monkeypatch.setattr(forward_plan, "tracks_pay", lambda *_: True)
    forward_plan.forward_plan.cache_clear()
    yield
    forward_plan.forward_plan.cache_clear()


def tracks_of(arguments):
    return launches_of(nk.moe, **arguments).calls[0].arguments["schedule"].mlp.tracks


@pytest.mark.parametrize(
    ("routing", "hidden", "inner", "lnc"),
    [("skewed", 24, 10, 2), ("same", 128, 128, 1), ("stray", 256, 520, 2)],
)
def test_experts_that_stay_on_chip(in_tracks, routing, hidden, inner, lnc):
    arguments = layer(400, routing, hidden=hidden, inner=inner)
    arguments["gate_up_bias"] = Random((4, 2 * inner), "bfloat16").make(1)
    arguments["down_bias"] = Random((4, hidden), "bfloat16").make(2)
    with nk.using(target="trn2", lnc=lnc):
        checked(nk.moe, **arguments, save=lnc == 1, interleaved=lnc == 1)
        assert tracks_of(arguments)


def test_an_expert_is_read_once_for_each_track():
    arguments = cases.FORWARD["tracks"].arguments
    arguments = arguments | {"expert_ids": np.ones_like(arguments["expert_ids"])}
    (tokens, hidden), one_expert = arguments["x"].shape, 1.5 * arguments["w_gate_up"].nbytes / 5
    rows = (3 * 4 + 1) * tokens * hidden * 2
    with nk.using(target="trn2", lnc=1):
        assert tracks_of(arguments) == 3
        assert nk.profile(nk.moe, **arguments).hbm_bytes < rows + 3.5 * one_expert


@pytest.mark.parametrize("tokens", KERNELS.values(), ids=KERNELS)
def test_in_float16_the_middle_may_overflow_but_not_a_term(tokens):
    arguments = {name: np.ones_like(x) for name, x in layer(tokens, dtype="float16").items()}
    arguments["w_down"] *= 100
    arguments["expert_weights"] /= 1024
    assert np.isfinite(checked(nk.moe, **arguments)).all()
    assert np.isinf(checked(nk.moe, **arguments | {"x": 20 * arguments["x"]})).all()


@pytest.mark.parametrize("tokens", KERNELS.values(), ids=KERNELS)
def test_an_expert_that_is_chosen_twice_counts_twice_and_hides_no_overflow(tokens):
    arguments = {name: np.ones_like(x) for name, x in layer(tokens, dtype="float16").items()}
    arguments["expert_weights"][:, 1] = -0.5
    assert (checked(nk.moe, **arguments) == 10 * 24**2 / 2).all()
    assert not np.isfinite(nk.moe(**arguments | {"x": 20 * arguments["x"]})).any()


def test_a_profile_takes_unknown_routing_to_be_random():
    arguments = layer(130, count=16)
    known = nk.profile(nk.moe, **arguments)
    unknown = nk.profile(nk.moe, **{name: nk.Spec.of(x) for name, x in arguments.items()})
    assert unknown.hbm_bytes == pytest.approx(known.hbm_bytes, rel=0.02)
    assert (len(known.assumptions), len(unknown.assumptions)) == (0, 1)


def test_an_idle_expert_has_gradients_of_exactly_zero():
    arguments = layer(5, "same") | {"down_bias": np.ones((4, 24), "bfloat16")}
    gradients = checked(nk.moe_backward, **with_upstream(arguments))
    for gradient in (gradients.dw_gate_up, gradients.dw_down, gradients.ddown_bias):
        assert not gradient[:3].any()
        assert gradient[3].any()


@pytest.mark.parametrize("tokens", KERNELS.values(), ids=KERNELS)
def test_nan_reaches_only_the_tokens_that_chose_it(tokens):
    arguments = layer(tokens)
    ids = arguments["expert_ids"]
    ids[0] = [1, 7]
    arguments["expert_weights"][0, 1] = np.nan  # Its choice is skipped.
    arguments["w_down"][[0, 3]] = np.nan
    out = nk.moe(**arguments)
    assert np.array_equal(np.isnan(out).any(1), np.isin(ids, (0, 3)).any(1))


@pytest.mark.parametrize("tokens", KERNELS.values(), ids=KERNELS)
def test_devices_that_hold_some_experts_add_up_to_the_layer(tokens):
    arguments = layer(tokens, dtype="float32")
    parts = [
        nk.moe(**arguments | {n: arguments[n][ids] for n in ("w_gate_up", "w_down")}, held_ids=ids)
        for ids in ([0], [1, 2, 3])
    ]
    np.testing.assert_allclose(sum(parts), nk.moe(**arguments), rtol=1e-5, atol=1e-4)


def test_a_tokens_bits_do_not_depend_on_the_others_routing():
    arguments = layer(130)
    others = arguments["expert_ids"].copy()
    others[1:] = 3 - others[1:]
    first, again = nk.moe(**arguments), nk.moe(**arguments | {"expert_ids": others})
    assert first[0].tobytes() == again[0].tobytes()
    assert first.tobytes() == nk.moe(**arguments).tobytes()


def test_one_kernel_serves_every_routing():
    launches = [launches_of(nk.moe, **layer(130, routing)) for routing in ("even", "same", "stray")]
    assert len({call.arguments["schedule"] for each in launches for call in each.calls}) == 1


@pytest.mark.parametrize("tokens", [1, 20, 130])
def test_only_the_chosen_experts_are_read(tokens):
    arguments = {name: nk.Spec.of(x) for name, x in layer(tokens).items()}
    arguments |= {"x": nk.Spec((tokens, 512), "bfloat16")}
    arguments |= {"w_gate_up": nk.Spec((16, 2048, 512), "bfloat16")}
    arguments |= {"w_down": nk.Spec((16, 512, 1024), "bfloat16")}
    arguments["expert_ids"] = np.tile(np.int32([3, 11]), (tokens, 1))
    one_expert = 3 * 512 * 1024 * 2
    assert 2 * one_expert < nk.profile(nk.moe, **arguments).hbm_bytes < 2.5 * one_expert


@pytest.mark.parametrize("empty", ["tokens", "count", "hidden", "inner", "top_k"])
@pytest.mark.parametrize("transposed_codes", [False, True])
def test_empty_shapes(empty, transposed_codes):
    arguments = layer(**{"tokens": 3, empty: 0}) | {"transposed": transposed_codes}
    for bias, name in (("gate_up_bias", "w_gate_up"), ("down_bias", "w_down")):
        arguments[bias] = np.ones(arguments[name].shape[:2], "bfloat16")
        if transposed_codes:
            arguments[name] = nk.quantize(arguments[name].swapaxes(1, 2), "fp8")
    checked(nk.moe, **arguments, residual=arguments["x"])
    checked(nk.moe_backward, **with_upstream(arguments))


def test_ids_beyond_int32_are_skipped():
    arguments = layer(2) | {"expert_ids": np.array([[2**32, 2**32 + 1], [-(2**32), 2**31]])}
    assert not nk.moe(**arguments).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((1, 3, 24), "bfloat16")}, ValueError, r"reshape it to \(tokens, hidden\)"),
        ({"w_down": np.ones((4, 10, 24), "bfloat16")}, ValueError, "transposed=True"),
        ({"transposed": True}, ValueError, "needs transposed=False"),
        ({"w_down": np.ones((4, 24, 10), "f4")}, TypeError, "w_down has dtype float32"),
        ({"expert_ids": np.ones((3, 2), "f4")}, TypeError, "expert_ids has dtype"),
        ({"expert_weights": np.ones((3, 1), "f4")}, ValueError, r"must be \(3, 2\)"),
        ({"down_bias": np.ones(24, "bfloat16")}, ValueError, r"must be \(4, 24\)"),
        ({"held_ids": [0, 1, 3, 4]}, ValueError, "consecutive"),
        ({"activation": "swish"}, ValueError, "activation='swish' is unknown"),
        ({"mesh": nk.Mesh(k=2)}, ValueError, "use m, experts, inner"),
        ({"x": nk.Spec((3, 2**20), "bfloat16")}, ValueError, "at most 16384"),
    ],
)
def test_mistakes_are_named(change, error, message):
    with pytest.raises(error, match=message):
        nk.moe(**layer(3) | change)


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "inner"),
    [(8, 2, 4096, 14336), (256, 8, 7168, 2048), (32, 4, 2880, 2880)],
    ids=["Mixtral", "DeepSeek-V3", "gpt-oss"],
)
def test_real_layers_are_not_cut_along_inner(target, tokens, count, top_k, hidden, inner):
    """That would copy their weights."""
    shapes = (tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner), (tokens, top_k)
    x, w_gate_up, w_down, weights = (nk.Spec(shape, "bfloat16") for shape in shapes)
    operands = x, w_gate_up, w_down, nk.Spec(weights.shape, "int32"), weights
    saved = nk.Spec((tokens, top_k, inner), "bfloat16")
    # The kernel for one such expert is too long for a launch.
    halved = (target, tokens, inner) == ("trn1", 4096, 14336)
    with nk.using(target=target):
        forward = call_of(nk.moe, *operands)
        backward = call_of(nk.moe_backward, *operands, saved, saved, x)
        widths = [split.typical_launch(call)[0].sizes["inner"] for call in (forward, backward)]
    assert widths == [inner, inner // 2 if halved else inner]


@pytest.mark.parametrize("tokens", [2, 130])
def test_weights_too_large_for_a_launch_are_cut_between_experts(monkeypatch, tokens):
    arguments = layer(tokens, count=5, hidden=260, inner=200)
    arguments["down_bias"] = np.ones((5, 260), "bfloat16")
    upstream = with_upstream(arguments)
    monkeypatch.setattr(split, "MAX_BYTES", arguments["w_gate_up"].nbytes // 2)
    with recording() as record:
        checked(nk.moe, **arguments, residual=arguments["x"], save=True)
        checked(nk.moe_backward, **upstream)
    shapes = {each.arguments["w_down"].shape for each in record.calls if "w_down" in each.arguments}
    assert shapes == {(2, 260, 200), (1, 260, 200)}


@pytest.mark.parametrize("tokens", [2, 130])
def test_a_wide_layer_of_narrow_experts(tokens):
    checked(nk.moe, **layer(tokens, count=2, hidden=8192, inner=2, top_k=1, dtype="float32"))
