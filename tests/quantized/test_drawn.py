"""Drawn products, every one of which has a quantized weight."""

import contextlib
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.core.split import estimate
from nki_kernels.sharding.run import call_of
from tests.checks.cases import RandomQuantized, RefusedError
from tests.checks.strategies.common import MACHINES, one
from tests.checks.strategies.matmul import MATMUL_PINS, matmuls

codes, blocks = one("fp8", "int8", "float8_e5m2"), one(None, 128)
starts = st.tuples(one(0, 0, 64, 101), one(0, 0, 64, 101))


@given(matmuls(), one("bfloat16", "float16"), codes, blocks, starts)
def test_any_product_is_within_its_bound(case, dtype, codes, block, start):
    arguments = dict(case.arguments, compute_dtype=None)
    assume(len(arguments["b"].shape) > 1 and arguments.get("out_dtype") != "int32")
    arguments["a"] = replace(arguments["a"], dtype=dtype)
    weight = {"codes": codes, "block": block, "start": start}
    arguments["b"] = RandomQuantized(**vars(arguments["b"]) | weight)
    with contextlib.suppress(RefusedError):
        replace(case, arguments=arguments).run()


@pytest.mark.slow
@given(
    st.tuples(one(1, 8, 33, 64, 100, 200, 300), st.integers(1, 3000), st.integers(1, 1500)),
    codes, blocks, starts, st.booleans(), one(*MACHINES), MATMUL_PINS,
)  # fmt: skip
def test_the_planner_bounds_the_instructions(sizes, codes, block, start, forward, machine, pins):
    (m, k, n), (top, left) = sizes, start
    rows, columns = (n, k) if forward else (k, n)
    whole = nk.quantize(nk.Spec((top + rows, left + columns), "bfloat16"), codes, block=block)
    operands = nk.Spec((m, k), "bfloat16"), whole[top:, left:]
    options = {"transpose_b": forward, "plan": pins}
    with nk.using(target=machine[0], lnc=machine[1]):
        report = nk.profile(nk.matmul, *operands, **options)
        assert (
            report.instructions <= estimate(call_of(nk.matmul, *operands, **options)).instructions
        )
