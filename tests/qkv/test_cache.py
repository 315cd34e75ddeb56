"""`nk.qkv_projection` leaves in a cache the very bits that `append_kv` would."""

import numpy as np
import pytest
from hypothesis import given, reject

import nki_kernels as nk
from tests.checks.cases import DOCUMENTED_REFUSALS, Random
from tests.checks.strategies.qkv import projections
from tests.qkv.helpers import qkv_arguments

OPTIONS = ("block_table", "k_scale", "v_scale", "cache_layout")


def assert_appends(arguments):
    found, expected = ([arguments[f"{name}_cache"].copy() for name in "kv"] for _ in range(2))
    _, k, v, *_ = nk.qkv_projection(**arguments | {"k_cache": found[0], "v_cache": found[1]})
    if arguments.get("out_layout") == "NHD":
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    options = {name: arguments[name] for name in OPTIONS if name in arguments}
    with nk.using(max_instructions=100_000):
        nk.append_kv(*expected, k, v, arguments["positions"], **options)
    assert [cache.tobytes() for cache in found] == [cache.tobytes() for cache in expected]


def with_cache(shape, pool, positions, dtype="bfloat16"):
    caches = {f"{name}_cache": Random(pool, dtype).make(0).copy() for name in "kv"}
    return (
        qkv_arguments(shape, 2, 2, 8, "norm_weight", rotary=8) | caches | {"positions": positions}
    )


@pytest.mark.parametrize("lnc", [1, 2])
def test_pages_in_fp8(lnc):
    arguments = with_cache((2, 3, 16), (4, 4, 2, 8), [3, 0], "float8_e4m3")
    options = {"block_table": [[3, 0], [1, -1]], "cache_layout": "NHD"}
    with nk.using(lnc=lnc):
        assert_appends(arguments | options | {"k_scale": 0.25, "v_scale": [0.5, 2]})


@pytest.mark.parametrize(("mesh", "most"), [(None, 200), (nk.Mesh(m=3, heads=2), None)])
def test_each_part_of_a_prompt_goes_to_its_own_slots(mesh, most):
    arguments = with_cache((1, 300, 16), (1, 2, 310, 8), [7])
    with nk.using(max_instructions=most):
        assert nk.profile(nk.qkv_projection, **arguments, mesh=mesh).launches > 1
        assert_appends(arguments | {"mesh": mesh})


@pytest.mark.parametrize(("shape", "positions"), [((1, 0, 16), [6]), ((0, 3, 16), [])])
def test_no_tokens_write_nothing(shape, positions):
    assert_appends(with_cache(shape, (shape[0], 2, 6, 8), positions))


@pytest.mark.slow
@given(projections().filter(lambda case: "positions" in case.arguments))
def test_any_call(case):
    def appends(case):
        with nk.using(**case.settings):
            assert_appends(case.values())

    try:
        case.within_limits(appends)
    except (TypeError, ValueError) as error:
        if not DOCUMENTED_REFUSALS.search(str(error)):
            raise
        reject()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": [4]}, "a sequence is full at 6 slots"),
        ({"positions": None}, "pass all three"),
        ({"cache_layout": "NHD"}, "must have 2 heads of 8"),
    ],
)
def test_an_error_leaves_the_cache_as_it_was(change, message):
    arguments = with_cache((1, 3, 16), (1, 2, 6, 8), [0])
    before = arguments["k_cache"].copy()
    with pytest.raises(ValueError, match=message):
        nk.qkv_projection(**arguments | change)
    assert np.array_equal(arguments["k_cache"], before)
