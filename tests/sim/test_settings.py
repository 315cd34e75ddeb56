"""What a user can ask of the simulator: levels of rules, a chip's errors, and a list of uses."""

import pickle
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import float8_e4m3

import nki_kernels as nk
from nki_kernels.sim.rules import DEFAULTS, FATAL
from nki_kernels.sim.uses import recorded_uses

pytestmark = pytest.mark.simulator_only

TWO_IN_PSUM = "return out(nl.add(product(), product()))"
UNWRITTEN = "nl.copy(nl.ndarray((8, 8), float32))"
EXP = "return out(nl.exp(nl.load(a)))"


def test_an_error_names_its_rule_also_after_pickling(run):
    with pytest.raises(nk.KernelError, match=r"be in PSUM \[both-in-psum\]$") as caught:
        run(TWO_IN_PSUM)
    again = pickle.loads(pickle.dumps(caught.value))
    assert (again.rule, str(again)) == ("both-in-psum", str(caught.value))


def test_an_error_becomes_a_warning_within_the_block(run):
    with nk.rules(warn="both-in-psum"), pytest.warns(nk.KernelWarning) as caught:
        assert (run(TWO_IN_PSUM) == 16).all()
    assert [each.message.rule for each in caught] == ["both-in-psum"]
    with pytest.raises(nk.KernelError):
        run(TWO_IN_PSUM)


def test_a_warning_becomes_an_error_or_nothing(run):
    with nk.rules(error=["unwritten-read"]):
        with pytest.raises(nk.KernelError, match="unwritten-read"):
            run(UNWRITTEN)
        with nk.rules(ignore="unwritten-read"):
            run(UNWRITTEN)


def test_the_environment_sets_levels_and_the_block_wins(run, monkeypatch):
    monkeypatch.setenv("NKI_KERNELS_RULES", "both-in-psum=ignore, unwritten-read=error")
    run(TWO_IN_PSUM)
    with pytest.raises(nk.KernelError):
        run(UNWRITTEN)
    with nk.rules(error="both-in-psum"), pytest.raises(nk.KernelError):
        run(TWO_IN_PSUM)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("races=warn", "no rule 'races': did you mean race"),
        ("zzz=warn", "use one of .*both-in-psum"),
        ("race", "write race=warn"),
        ("deadlock=warn", "always an error"),
    ],
)
def test_a_bad_setting_says_what_to_write(run, monkeypatch, setting, message):
    monkeypatch.setenv("NKI_KERNELS_RULES", setting)
    with pytest.raises(ValueError, match=f"NKI_KERNELS_RULES: .*{message}"):
        run("pass")


def test_every_rule_is_checked_somewhere_and_every_check_has_a_rule():
    files = (Path(nk.__file__).parent / "sim").rglob("*.py")
    text = "".join(file.read_text("utf-8") for file in files if file.name != "rules.py")
    assert [name for name in (*DEFAULTS, *FATAL) if f'"{name}"' not in text] == []
    assert set(re.findall(r'breach\(\s*"([^"]+)"', text)) <= set(DEFAULTS)


def test_the_manual_has_every_rule_at_its_level():
    page = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `([a-z-]+)` \| (fatal|error|warn) \|", page, re.M))
    assert listed == DEFAULTS | dict.fromkeys(FATAL, "fatal")


def test_exp_errs_by_up_to_1e_5_on_request(run):
    x = np.linspace(-30, 30, 128 * 64, dtype=np.float32).reshape(128, 64)
    x[0, :2] = 0, -np.inf
    exact = run(EXP, x)
    with nk.chip_errors():
        first, second = run(EXP, x), run(EXP, x)
        assert (run("return out(nl.relu(nl.load(a)))", x) == np.maximum(x, 0)).all()
    np.testing.assert_array_equal(first, second)
    assert first[0, :2].tolist() == [1, 0]
    assert 0.9e-5 < np.abs(first[1:] / exact[1:] - 1).max() < 1.03e-5


@pytest.mark.parametrize(("target", "expected"), [("trn2", 4097), ("trn3", 4096)])
def test_trn3_rounds_the_sum_of_an_fp8_pair(run, monkeypatch, target, expected):
    body = """
        t, x = ps(1, 1), nl.load(a)
        nisa.nc_matmul(t, x, x, perf_mode=DOUBLE_ROW)
        return out(t)
    """
    pair = np.array([[[64], [1]]], float8_e4m3)
    assert run(body, pair, target=target).item() == 4097
    monkeypatch.setenv("NKI_KERNELS_CHIP_ERRORS", "1")
    assert run(body, pair, target=target).item() == expected


def test_chip_errors_reach_a_meshs_threads_and_no_others():
    q = np.random.default_rng(0).normal(size=(1, 2, 16, 16)).astype(np.float32)
    results = {}

    def attend(key, **options):
        with nk.using(mode="simulator", lnc=1):
            results[key] = nk.attention(q, q, q, **options)

    attend("exact")
    with nk.chip_errors():
        attend("inexact")
        attend("mesh", mesh=nk.Mesh(heads=2))
        thread = threading.Thread(target=attend, args=("thread",))
        thread.start()
        thread.join()
    assert (results["inexact"] != results["exact"]).any()
    np.testing.assert_array_equal(results["mesh"], results["inexact"])
    np.testing.assert_array_equal(results["thread"], results["exact"])


def test_uses_are_told_apart_by_kind_and_not_by_size_or_number(run):
    body = """
        for size in (4, 8):
            nisa.tensor_scalar(sb(size, 8, dtype=bfloat16), product(size), nl.add, size)
        nisa.activation_reduce(sb(8, 8), nl.exp, sb(8, 8), nl.add, sb(8, 1))
    """
    with recorded_uses() as uses:
        run(body)
    assert [str(use) for use in uses if use.name not in ("memset", "nc_matmul")] == [
        "tensor_scalar(dst=bfloat16 sbuf, data=float32 psum, op0=add, operand0=number) on vector",
        "activation_reduce(dst=float32 sbuf, data=float32 sbuf, reduce_res=float32 sbuf, "
        "op=exp, reduce_op=add) on scalar",
    ]
