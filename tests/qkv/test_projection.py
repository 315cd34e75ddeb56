"""`nk.qkv_projection`: its edges, its launches and its errors."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.core.split import estimate
from nki_kernels.ops.qkv.projection import QKV_PROJECTION
from nki_kernels.sharding.run import call_of
from tests.checks.helpers import checked
from tests.qkv.helpers import EVERY_TERM, qkv_arguments

MACHINES = [("trn1", 1), ("trn2", 2)]


@pytest.mark.parametrize(
    ("shape", "heads", "dim"),
    [
        ((3, 50, 130), (3, 1), 24),  # A tile holds the ends of sequences, and a whole one.
        ((70, 3, 20), (2, 2), 8),
        ((1, 140, 40), (1, 1), 576),  # A head is wider than a bank of PSUM.
        ((2, 0, 16), (2, 1), 8),
        ((2, 3, 0), (2, 1), 8),
    ],
)
@pytest.mark.parametrize("out_layout", ["HND", "NHD"])
def test_every_step_together(shape, heads, dim, out_layout):
    arguments = qkv_arguments(shape, *heads, dim, *EVERY_TERM, rotary=dim // 2)
    checked(nk.qkv_projection, **arguments, out_layout=out_layout, norm_offset=1.0, save=True)


@pytest.mark.slow
def test_tokens_too_long_to_stay_on_chip_count_once_in_the_norm():
    arguments = qkv_arguments((1, 512, 13_000), 1, 1, 16, "norm_weight", dtype="float32")
    with nk.using(target="trn2", lnc=1):
        checked(nk.qkv_projection, **arguments)


def test_float16_rows_whose_squares_and_weighted_values_overflow():
    x, weight = np.full((1, 2, 64), 8000, np.float16), np.eye(64, dtype=np.float16)
    norm_weight = np.full(64, 10, np.float16)
    for result in nk.qkv_projection(x, *[weight] * 3, head_dim=64, norm_weight=norm_weight):
        assert (result == 10).all()


def test_an_infinity_spoils_only_its_token():
    arguments = qkv_arguments((1, 4, 130), 2, 1, 16, "norm_weight", rotary=16)
    x = arguments["x"].copy()
    x[0, 2, 7] = np.inf
    for target, lnc in MACHINES:
        with nk.using(target=target, lnc=lnc):
            for result in nk.qkv_projection(**arguments | {"x": x}):
                assert np.isnan(result).any(axis=(0, 1, 3)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("mesh", [nk.Mesh(heads=2), nk.Mesh(heads=4, m=2), 3])
def test_a_mesh_keeps_each_key_head_with_its_queries(mesh):
    arguments = qkv_arguments((1, 5, 16), 6, 3, 8, *EVERY_TERM, rotary=8)
    checked(nk.qkv_projection, **arguments, mesh=mesh)


def test_blocks_of_scales_may_hold_several_heads():
    arguments = qkv_arguments((1, 3, 256), 6, 3, 64, "norm_weight", rotary=64)
    weights = {name: nk.quantize(arguments[name], "fp8", block=128) for name in ("wq", "wk", "wv")}
    checked(nk.qkv_projection, **arguments | weights, mesh=nk.Mesh(heads=3))


@pytest.mark.parametrize("case", QKV_PROJECTION.cases)
@pytest.mark.parametrize(("target", "lnc"), MACHINES)
def test_it_is_one_launch_within_its_count_of_instructions(case, target, lnc):
    arguments = QKV_PROJECTION.cases[case].arguments
    with nk.using(target=target, lnc=lnc):
        report = nk.profile(nk.qkv_projection, **arguments)
        planned = estimate(call_of(nk.qkv_projection, **arguments))
    assert report.launches == 1
    assert report.instructions <= planned.instructions


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((4, 16), "f4")}, r"reshape it to \(batch, tokens, hidden\)"),
        ({"wq": np.zeros((16, 32), "f4")}, r"wq has shape \(16, 32\).*\(heads \* 8, 16\)"),
        ({"wk": np.zeros((16, 16), "f2")}, "wk has dtype float16 but x has float32"),
        ({"wq": np.zeros((24, 16), "f4")}, "3, 2 and 2 heads of 8"),
        ({"wv": np.zeros((8, 16), "f4")}, "4, 2 and 1 heads of 8"),
        ({"head_dim": 5}, "head_dim=5"),
        ({"head_dim": 4096}, "at most 2048"),
        ({"k_bias": np.zeros(32, "f4")}, r"k_bias has shape \(32,\): it must be \(16,\)"),
        ({"q_norm_weight": np.zeros(32, "f4")}, r"it must be \(8,\)"),
        ({"sin": None}, "only one of cos and sin"),
        (dict.fromkeys(("cos", "sin"), np.zeros((4, 10), "f4")), "rotary dim of 10"),
        (dict.fromkeys(("cos", "sin"), np.zeros((5, 8), "f4")), r"\(1, 4, rotary dim\)"),
        ({"out_layout": "BSD"}, "use HND or NHD"),
        ({"eps": -1}, "negative"),
    ],
)
def test_errors_name_their_cause(change, message):
    arguments = qkv_arguments((1, 4, 16), 4, 2, 8, rotary=8, dtype="float32")
    with pytest.raises((TypeError, ValueError), match=message):
        nk.qkv_projection(**arguments | change)
