"""The check passes a right result and notices a wrong one, even where it allows a chip's errors."""

import functools

import numpy as np
import pytest

from nki_kernels.cli import jobs
from nki_kernels.cli.catalogue import CASES
from nki_kernels.cli.checking import check
from nki_kernels.ops.registry import OPS
from nki_kernels.sim.inexact import chip_errors
from tests.attention.helpers import BF16
from tests.checks.corruptions import CORRUPTIONS
from tests.checks.corruptions.common import exact, normal
from tests.checks.helpers import assert_agrees, result_dtypes
from tests.cli.running import run


def stored(op, arguments, results):
    with np.errstate(over="ignore"):
        pairs = zip(results, result_dtypes(op, arguments), strict=True)
        return tuple(result.astype(dtype) for result, dtype in pairs)


@functools.cache
def solved(op, make):
    arguments = make()
    return arguments, exact(op, arguments)


@pytest.mark.parametrize(
    ("op", "make"), [pytest.param(op, make, id=f"{op}, {name}") for op, name, make in CORRUPTIONS]
)
def test_the_right_result_passes(op, make):
    arguments, right = solved(op, make)
    assert_agrees(op, arguments, stored(op, arguments, right))


@pytest.mark.parametrize(
    ("op", "make", "corrupt"),
    [
        pytest.param(op, make, corrupt, id=f"{op}, {name}, {fault}")
        for (op, name, make), faults in CORRUPTIONS.items()
        for fault, corrupt in faults.items()
    ],
)
def test_a_wrong_result_is_noticed(op, make, corrupt):
    arguments, right = solved(op, make)
    wrong = stored(op, arguments, corrupt(op, arguments, [result.copy() for result in right]))
    with chip_errors(), pytest.raises(AssertionError, match="MISMATCH"):
        assert_agrees(op, arguments, wrong)


@pytest.mark.parametrize(("name", "slot"), [("k_cache", (3, 0, 14)), ("v_cache", (2, 1, 5))])
def test_verify_notices_a_wrong_write_or_a_stray_one_in_a_projections_cache(name, slot):
    (case,) = (case for case in CASES if case.name == "qkv_projection/into-pages")
    values = case.values()
    results = case.function(**values)
    assert case.check(values, results).wrong == 0
    values[name][(*slot, 0)] += BF16(1)
    assert case.check(values, results).wrong == 1


def test_every_op_has_corruptions():
    assert {op for op, _, _ in CORRUPTIONS} == set(OPS)


def test_a_result_of_another_dtype_or_shape_is_noticed():
    x = normal(2, 5)
    (right,) = exact("softmax", {"x": x})
    with pytest.raises(AssertionError, match="dtypes"):
        assert_agrees("softmax", {"x": x}, right.astype("f4"))
    with pytest.raises(RuntimeError, match="shape"):
        assert_agrees("softmax", {"x": x}, right.astype(BF16)[:1])


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("attention --shape 1x2x256x64 --causal", np.s_[0, 1, -1]),
        ("softmax --shape 3x500", np.s_[-1]),
    ],
)
def test_the_commands_notice_too(monkeypatch, command, fault):
    def spoil(op, arguments, results, *rest):
        out = results[0].copy()
        out[fault] *= out.dtype.type(1.1)
        return check(op, arguments, [out, *results[1:]], *rest)

    monkeypatch.setattr(jobs, "check", spoil)
    finished = run(command)
    assert finished.status == 1
    assert "MISMATCH" in finished.out
