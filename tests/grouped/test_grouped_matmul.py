"""The grouped matmul and its weights' gradient. tests/checks draws their arguments at random."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.core.split import parts_of
from nki_kernels.ops.grouped.sizes import MAX_GROUPS, MAX_ROWS
from nki_kernels.runtime.launches import recording
from nki_kernels.sharding.run import call_of, run_on
from tests.checks.cases import Random
from tests.checks.helpers import assert_agrees, checked


def normal(*shape, dtype="bfloat16"):
    return Random(shape, dtype).make(shape).copy()


A, B, D_OUT = normal(600, 40), normal(5, 40, 24), normal(600, 24)
SIZES = {
    "even": [120] * 5,
    "one has all": [0, 0, 600, 0, 0],
    "ragged edges": [127, 1, 129, 0, 257],
    "no rows": [0] * 5,
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_spare_rows_and_idle_groups_give_exactly_zero(sizes):
    a, d_out = A.copy(), D_OUT.copy()
    a[sum(sizes) :] = d_out[sum(sizes) :] = np.nan
    out = checked(nk.grouped_matmul, a, B, sizes, bias=normal(5, 24), activation="sigmoid")
    assert not out[sum(sizes) :].any()
    assert not checked(nk.grouped_outer, a, d_out, sizes)[np.equal(sizes, 0)].any()


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_an_infinity_stays_in_its_group(target):
    a, b, sizes = A.copy(), B.copy(), SIZES["ragged edges"]
    a[127, 3] = b[0, 0, 0] = np.inf
    with nk.using(target=target):
        out, gradient = nk.grouped_matmul(a, b, sizes), nk.grouped_outer(a, D_OUT, sizes)
    assert np.isfinite(out[128:].astype("f4")).all()
    assert np.isfinite(gradient[[0, 2, 3, 4]].astype("f4")).all()


@pytest.mark.parametrize(("op", "second"), [(nk.grouped_matmul, B), (nk.grouped_outer, D_OUT)])
def test_one_compiled_kernel_serves_any_sizes(op, second):
    with recording() as record:
        for sizes in (SIZES["even"], SIZES["one has all"]):
            op(A, second, sizes)
    first, again = record.calls
    assert first.key == again.key


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [([300, -7, 200, 500, 9], [300, 0, 200, 100, 0]), ([2**31 - 1] * 5, [600, 0, 0, 0, 0])],
)
def test_sizes_that_the_host_never_saw_stay_inside_the_tensors(sizes, kept):
    for op, arrays in (
        (nk.grouped_matmul, {"a": A, "b": B}),
        (nk.grouped_outer, {"left": A, "right": D_OUT}),
    ):
        call = call_of(op, **arrays, group_sizes=kept).given(all_sizes=np.array(sizes, np.int32))
        assert_agrees(op.__name__, arrays | {"group_sizes": kept}, run_on(None, call)["out"])


@pytest.mark.parametrize("mesh", [nk.Mesh(experts=3), nk.Mesh(m=2, k=2)], ids=str)
def test_the_epilogue_counts_once_on_a_mesh(mesh):
    terms = {"scale": normal(600, 1), "bias": normal(5, 24), "residual": D_OUT}
    sizes = SIZES["ragged edges"]
    checked(nk.grouped_matmul, A, B, sizes, **terms, activation="sigmoid", mesh=mesh)
    checked(nk.grouped_outer, A, D_OUT, sizes, mesh=mesh)


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    ("groups", "size"), [(6, 128), pytest.param(2, 5120, marks=pytest.mark.slow)]
)
def test_a_profile_takes_unknown_sizes_to_be_even(groups, size):
    a, b = nk.Spec((groups * size, 8), "float32"), nk.Spec((groups, 8, 8), "float32")
    for op, second in ((nk.grouped_matmul, b), (nk.grouped_outer, a)):
        known = nk.profile(op, a, second, [size] * groups)
        unknown = nk.profile(op, a, second, nk.Spec((groups,), "int32"))
        assert (unknown.iterations, unknown.instructions) == (known.iterations, known.instructions)
        assert "even groups" in str(unknown)
        assert not known.assumptions


def test_huge_weights_are_cut_between_groups():
    a, b = nk.Spec((4096, 7168), "bfloat16"), nk.Spec((256, 4096, 7168), "bfloat16")
    call = call_of(nk.grouped_matmul, a, b, [16] * 256, transpose_b=True)
    assert {part.spans["n"] for part in parts_of(call)} == {range(4096)}


@pytest.mark.parametrize(
    ("rows", "groups", "k", "n"), [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)]
)
def test_empty_shapes(rows, groups, k, n):
    a, sizes = normal(rows, k), [rows // 2] * groups
    checked(nk.grouped_matmul, a, normal(groups, k, n), sizes, bias=normal(groups, n))
    checked(nk.grouped_outer, a, normal(rows, n), sizes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_sizes": [1, 2, -3, 4, 5]}, ValueError, r"group_sizes\[2\] is -3"),
        ({"group_sizes": [200, 400, 500, 550, 600]}, ValueError, "add up to 2250.*600 rows"),
        ({"group_sizes": [2**32] + [0] * 4}, ValueError, "add up to 4294967296"),
        ({"group_sizes": [1, 2]}, ValueError, "b has 5 matrices"),
        ({"group_sizes": [1.0] * 5}, TypeError, "group_sizes has dtype float64"),
        ({"transpose_b": True}, ValueError, "K is 40 in a but 24 in b"),
        ({"b": B[0]}, ValueError, r"reshape it to \(groups, K, N\)"),
        ({"b": B.astype("f4")}, TypeError, "one dtype"),
        ({"bias": D_OUT}, ValueError, r"broadcasts to \(5, 24\)"),
        ({"residual": A}, ValueError, r"the result's, \(600, 24\)"),
        ({"activation": ""}, ValueError, "activation='' is unknown"),
        ({"a": nk.Spec((MAX_ROWS + 1, 40), "bfloat16")}, ValueError, "4,194,305 rows"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        nk.grouped_matmul(**{"a": A, "b": B, "group_sizes": SIZES["even"]} | changes)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
@pytest.mark.parametrize(
    ("rows", "groups", "k", "n", "dtype"),
    [
        (700, 2, 30_000, 130, "float32"),
        (5000, 2, 300, 2100, "bfloat16"),
        (300, MAX_GROUPS, 9, 9, "float32"),
    ],
)
def test_the_ends_of_the_plans_fit_the_chip(target, lnc, rows, groups, k, n, dtype):
    sizes = np.random.default_rng(0).multinomial(rows, np.ones(groups) / groups)
    a, d_out = normal(rows, k, dtype=dtype), normal(rows, n, dtype=dtype)
    with nk.using(target=target, lnc=lnc):
        checked(nk.grouped_matmul, a, normal(groups, k, n, dtype=dtype), sizes, residual=d_out)
        checked(nk.grouped_outer, a, d_out, sizes)
