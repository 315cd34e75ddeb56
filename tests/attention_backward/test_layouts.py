"""Both layouts of the sums, tall steps, and the ways that a bias takes."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.ops.attention.backward import _call, _row_sums
from tests.attention_backward.helpers import arguments, check, normal, operands, specs


@pytest.mark.parametrize("transposed_sums", [False, True])
@pytest.mark.parametrize(
    ("target", "lnc", "transpose_v"), [("trn1", 1, False), ("trn2", 2, True), ("trn2", 1, False)]
)
def test_sums_wait_in_either_layout(transposed_sums, target, lnc, transpose_v):
    q, k, v, d_out = operands(1, 2, 1, 300, 270, 136, 40, "bfloat16")
    plan = {"block": 256, "resident": 2, "split_queries": lnc == 2}
    plan["transposed_sums"] = transposed_sums
    v = v.swapaxes(2, 3) if transpose_v else v
    with nk.using(target=target, lnc=lnc):
        check(q, k, v, d_out, plan, causal=True, transpose_v=transpose_v)


def test_a_step_of_1024_queries():
    arrays = operands(1, 1, 1, 1100, 600, 16, dtype="bfloat16")
    check(
        *arrays,
        {"query_block": 1024, "block": 512},
        window=(300, 200),
        mask=normal((1100, 600)) > -1,
    )


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 140, 140), (2, 1, 1, 140), (1, 4, 140, 1)])
def test_a_shared_16_bit_bias_is_summed_on_chip_and_in_hbm(shape, lnc):
    arrays = operands(2, 4, 2, 140, 140, 4, dtype="bfloat16")
    with nk.using(lnc=lnc):
        check(*arrays, {"block": 128}, causal=True, bias=normal(shape, "bfloat16"))


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(("filler", "is_run"), [(-np.inf, False), (-9.0, False), (-1e9, True)])
@pytest.mark.parametrize("row", [0, 139])
def test_one_huge_row_starts_the_first_pass(row, filler, is_run, lnc):
    bias = normal((2, 140, 30))
    bias[row % 2, row] = filler
    arrays = operands(1, 2, 2, 140, 30, 8, dtype="bfloat16")
    with nk.using(lnc=lnc):
        check(*arrays, bias=bias)
        given = dict(
            zip(("q", "k", "v", "out", "lse", "d_out"), arguments(*arrays, bias=bias), strict=True)
        )
        row_sums = _row_sums(_call(given | {"bias": bias}), None, None)["row_sums"]
    assert row_sums.any() == is_run


@pytest.mark.parametrize(
    "plan", [nk.AttentionBackwardPlan(query_block=200), {"query_block": 1024, "block": 256}]
)
def test_a_query_block_must_suit_the_block(plan):
    with pytest.raises(ValueError, match=r"query_block=.*pass the block"):
        nk.profile(nk.attention_backward, *specs(1, 1, 1, 2048, 2048, 64), plan=plan)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("sizes", "planes"),
    [((2, 2, 2), (1, 2)), ((3, 3, 3), (1, 3)), ((2, 4, 2), (2, 1)), ((1, 3, 3), (1, 1))],
)
def test_key_heads_take_turns_at_a_bias_that_they_share(sizes, planes, split):
    plan = {"block": 128, "resident": 1, "together": 2, "split_queries": split}
    bias = normal((*planes, 140, 130), "bfloat16")
    with nk.using(target="trn2", lnc=2):
        check(*operands(*sizes, 140, 130, 8, dtype="bfloat16"), plan=plan, causal=True, bias=bias)
