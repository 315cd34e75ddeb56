"""Every plan that is listed for a chain or a softmax fits the chip and its own estimate."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import CHIPS
from nki_kernels.sharding.run import call_of
from nki_kernels.tuning.lookup import choosing
from tests.matmul.helpers import MACHINES

pytestmark = pytest.mark.simulator_only
dtypes, machines = st.sampled_from(["bfloat16", "float32"]), st.sampled_from(MACHINES)


def check_a_plan(function, operands, machine, pick):
    chip, lnc = CHIPS[machine[0]], machine[1]
    with nk.using(target=chip.name, lnc=lnc):
        call = call_of(function, *operands)
        call = call.op.simplified(call)
        plans = call.op.plans.plans(call.problem, chip, lnc, None)
        plan, _, instructions = plans[pick % len(plans)]
        with choosing(lambda _: plan):
            report = nk.profile(function, *operands)
    assert report.instructions <= instructions
    assert report.peak_sbuf_bytes <= chip.sbuf_bytes


@given(st.integers(1, 2), st.tuples(*[st.integers(1, 900)] * 4), dtypes, machines, st.integers(0))
def test_a_chain(items, sizes, dtype, machine, pick):
    operands = [nk.Spec((items, *sizes[first : first + 2]), dtype) for first in range(3)]
    check_a_plan(nk.matmul_chain, operands, machine, pick)


@given(st.integers(1, 300), st.integers(1, 40_000), dtypes, machines, st.integers(0))
def test_a_softmax(rows, columns, dtype, machine, pick):
    check_a_plan(nk.softmax, [nk.Spec((rows, columns), dtype)], machine, pick)
