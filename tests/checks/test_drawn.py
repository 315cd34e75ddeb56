"""Every op against its reference, on calls whose arguments are all drawn independently."""

import inspect
import itertools

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from nki_kernels.ops.registry import OPS
from tests.checks.cases import RefusedError
from tests.checks.long_run import independent_cases, run_batch
from tests.checks.strategies import STRATEGIES
from tests.checks.strategies.common import FLOATS, MACHINES


def run(case):
    try:
        case.run()
    except RefusedError:
        reject()


@pytest.mark.parametrize("op", STRATEGIES)
@settings(max_examples=settings.default.max_examples // 2)
@given(st.data())
def test_any_call_is_right(op, data):
    run(data.draw(STRATEGIES[op]()))


@pytest.mark.slow
@pytest.mark.parametrize("op", STRATEGIES)
@settings(max_examples=4 * settings.default.max_examples)
@given(st.data())
def test_any_larger_call_is_right(op, data):
    run(data.draw(STRATEGIES[op](effort=16)))


@pytest.mark.slow
@pytest.mark.parametrize("op", STRATEGIES)
def test_the_start_of_a_long_run(op):
    assert run_batch(STRATEGIES[op](), op, 6)["failures"] == {}


def drawn(op, count):
    return [case for case, _ in itertools.islice(independent_cases(STRATEGIES[op](), 0), count)]


@pytest.mark.parametrize("op", OPS)
def test_every_argument_is_drawn(op):
    """So a new op or option fails here until a strategy has it."""
    cases = drawn(op, 20)
    names = {name for case in cases for name in case.values()}
    assert names == set(inspect.signature(OPS[op].function).parameters)


@pytest.mark.slow
def test_the_dtypes_of_options_meet_every_dtype_and_machine():
    cases = drawn("attention_backward", 1000)
    for name in ("bias", "sinks"):
        met = {
            (case.arguments["q"].dtype, case.arguments[name].dtype, case.settings["target"])
            for case in cases
            if name in case.arguments
        }
        assert met == set(itertools.product(FLOATS, FLOATS, dict(MACHINES)))
