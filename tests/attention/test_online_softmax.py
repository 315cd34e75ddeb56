"""The tile layer's online softmax, used as its docstring says by a kernel from outside."""

import numpy as np

import nki_kernels as nk

KERNEL = """
import nki
import nki.isa as nisa
import nki.language as nl

from nki_kernels.kernels.tiles import softmax, spans


@nki.jit
def row_lse(x):
    rows = x.shape[0]
    shift, total = None, None
    for block in spans(0, x.shape[1], 100):
        scores = softmax.float_tile((rows, block.size))
        nisa.dma_copy(dst=scores, src=x[:, block.start : block.stop])
        maxima = softmax.new_maxima(rows, 1)
        softmax.scale_with_max(scores, scores, 0.5, maxima[:, 0:1])
        old_shift = shift
        shift = softmax.next_shift(maxima, old_shift)
        block_total = softmax.exponentiate(scores, scores, shift)
        if old_shift == None:
            total = block_total
        else:
            softmax.accumulate(total, softmax.decay(old_shift, shift), block_total)
    out = nl.ndarray((rows, 1), dtype=nl.float32, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=softmax.log_sum_exp(shift, total))
    return out
"""


def test_log_sum_exp_a_block_at_a_time(tmp_path):
    (tmp_path / "row_lse.py").write_text(KERNEL)
    x = np.random.default_rng(0).normal(0, 30, (5, 250)).astype(np.float32)
    x[1], x[2, :200], x[3, 120], x[4] = -np.inf, -np.inf, 3e38, -3e38
    with nk.using(lnc=1):
        lse = nk.load(f"{tmp_path / 'row_lse.py'}:row_lse")(x)
    want = np.logaddexp.reduce(x.astype(np.float64) / 2, axis=1)
    np.testing.assert_allclose(lse[:, 0], want, rtol=1e-6)
