"""Head dims up to 576, with another for V, in both passes and in decoding."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention_backward.helpers import check, operands, specs
from tests.checks.helpers import checked

CASES = [
    (576, 512, "bfloat16", "trn2", 2),
    (40, 576, "float16", "trn1", 1),
    (576, 576, "float32", "trn1", 1),
    (513, 1, "float32", "trn3", 1),
]


@pytest.mark.parametrize(("dim", "v_dim", "dtype", "target", "lnc"), CASES)
def test_both_passes(dim, v_dim, dtype, target, lnc):
    q, k, v, d_out = operands(1, 2, 1, 140, 150, dim, v_dim, dtype)
    with nk.using(target=target, lnc=lnc):
        checked(nk.attention, q, k, v, causal=True, return_lse=True)
        check(q, k, v, d_out, causal=True)


@pytest.mark.parametrize(("dim", "v_dim", "dtype", "target", "lnc"), CASES)
def test_decoding(dim, v_dim, dtype, target, lnc):
    q, k, v, _ = operands(2, 4, 1, 2, 320, dim, v_dim, dtype)
    lengths, table = np.array([300, 7]), np.arange(10).reshape(2, 5)
    pools = (x.reshape(10, 1, 64, -1) for x in (k, v))
    with nk.using(target=target, lnc=lnc):
        checked(nk.decode_attention, q, k, v, lengths, return_lse=True)
        checked(nk.decode_attention, q, *pools, lengths, block_table=table)


def test_transposed_sums_do_not_fit():
    arrays = specs(1, 1, 1, 9, 9, 257)
    with pytest.raises(ValueError, match="head dims up to 256"):
        nk.profile(nk.attention_backward, *arrays, plan={"transposed_sums": True})
