"""Problems past the limits of one launch. The limits are lowered, to keep the problems small."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.chips import MAX_INSTRUCTIONS
from nki_kernels.core.plans import cheapest
from nki_kernels.core.split import typical_launch
from nki_kernels.runtime.launches import recording
from nki_kernels.sharding.run import call_of
from tests.matmul.helpers import LAYOUTS, checked_matmul, operands, random

LIMIT = 60


@pytest.fixture
def low_limit():
    with nk.using(target="trn2", lnc=1, max_instructions=LIMIT):
        yield


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("m", "n", "batches"),
    [(700, 1100, ((), ())), (130, 70, ((5, 1), (3,))), (64, 64, ((37,), (37,)))],
)
def test_launches_share_one_shape(low_limit, m, n, batches, layout):
    a, b, options = operands(m, 200, n, "bfloat16", layout, batches)
    options |= {"scale": random((m, 1)), "bias": random((n,)), "residual": random((m, n))}
    with recording() as record:
        checked_matmul(a, b, activation="relu", **options)
    assert len(record.calls) > 1
    assert len({call.key for call in record.calls}) == 1
    assert nk.profile(nk.matmul, a, b, activation="relu", **options).instructions <= LIMIT


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_k_too_deep_for_a_launch_is_summed_on_the_device(low_limit, dtype):
    a, b, _ = operands(3, 20_001, 5, dtype)
    bias = random((5,), "int32" if dtype == "int8" else dtype)
    with recording() as record:
        checked_matmul(a, b, bias=bias, activation="relu")
    assert len(record.calls) > 2


def test_rows_that_span_4_gib_are_cut():
    a, b = nk.Spec((96, 128), "float32"), nk.Spec((128, 8_389_632), "float32")
    launch, _ = typical_launch(call_of(nk.matmul, a, b))
    assert launch.b.nbytes < 2**32 <= b.nbytes


@pytest.mark.slow
def test_rows_that_span_4_gib_are_profiled():
    a, b = nk.Spec((96, 128), "float32"), nk.Spec((128, 8_389_632), "float32")
    report = nk.profile(nk.matmul, a, b)
    assert report.launches > 1
    assert report.flops == 2 * 96 * 128 * 8_389_632


@pytest.mark.parametrize(
    "shapes",
    [
        [(16384, 16384)] * 2,
        [(1, 50_000_000), (50_000_000, 1)],
        [(30_000_000, 1), (1, 1)],
        [(1_000_000, 4, 4)] * 2,
    ],
)
def test_no_launch_is_over_the_limit_or_far_under_it(shapes):
    with nk.using(target="trn2", lnc=1):
        launch, _ = typical_launch(call_of(nk.matmul, *(nk.Spec(s, "bfloat16") for s in shapes)))
        assert MAX_INSTRUCTIONS / 3 < cheapest(launch).instructions <= MAX_INSTRUCTIONS


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_a_problem_past_the_limit_of_launches_is_refused_unread(target):
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6))
    with nk.using(target=target), pytest.raises(ValueError, match="more than 4,096 launches"):
        nk.matmul(huge, huge)
