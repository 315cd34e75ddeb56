"""From the tokens' statistics over parts of the vocabulary to their losses."""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import pieces
from ..rows.merge_attention import merge_weights
from ..tiles import core_share, load_tile, new_tile, softmax
from .logits import as_floats, divide, zero_ignored
from .schedule import Loss

RUN = 16
"""The tokens that a partition takes at a time."""


@nki.jit
def merge_kernel(
    targets: nl.NkiTensor,
    row_stats: nl.NkiTensor,
    labels: nl.NkiTensor,
    divisor: nl.NkiTensor | None,
    loss: Loss,
    as_terms: bool,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    return merge_terms(targets, row_stats, labels, divisor, loss, as_terms)


def merge_terms(
    targets: nl.NkiTensor,
    row_stats: nl.NkiTensor,
    labels: nl.NkiTensor,
    divisor: nl.NkiTensor | None,
    loss: Loss,
    as_terms: bool,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The first two are (parts, tokens, 2). The loss and the lse are each (tokens, 1).

    `as_terms` they are (tokens, 2) instead: the targets and the row_stats of one larger part.
    """
    tokens, form = labels.shape[0], "row_stats" if as_terms else "lse"
    out, lse = softmax.new_statistics((tokens,), form), softmax.new_statistics((tokens,), form)
    mine = core_share(tokens)
    for rows in pieces(mine.start, mine.stop, RUN):
        _, statistics = merge_weights(row_stats, rows, "row_stats")
        parts = load_tile(rows.of(targets.permute((1, 0, 2))))
        merged = new_tile((rows.partitions, rows.run, 2))
        for field, op in enumerate((nl.maximum, nl.add)):
            nisa.tensor_reduce(dst=merged[:, :, field], op=op, data=parts[:, :, :, field], axis=2)
        if not as_terms:
            merged, statistics = _losses(statistics, merged, loss)
            zero_ignored(merged, as_floats(load_tile(rows.of(labels[:, 0]))), loss)
            divide(merged, divisor)  # After that, so that a mean over no labels is NaN.
        nisa.dma_copy(dst=rows.of(out if as_terms else out[:, 0]), src=merged)
        nisa.dma_copy(dst=rows.of(lse), src=statistics)
    return out, lse


def _losses(
    row_stats: nl.NkiTensor, targets: nl.NkiTensor, loss: Loss
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """And the lse. The maximum meets the targets first, so that a common offset loses nothing."""
    row_max, smoothing = row_stats[:, :, 0], loss.label_smoothing
    zeros, gap, losses, lse = (new_tile(row_max.shape) for _ in range(4))
    nisa.memset(dst=zeros, value=0.0)
    log_sum = softmax.log_sum_exp(zeros, row_stats[:, :, 1])
    nisa.tensor_tensor(dst=lse, data1=row_max, data2=log_sum, op=nl.add)
    nisa.tensor_tensor(dst=gap, data1=row_max, data2=targets[:, :, 0], op=nl.subtract)
    nisa.scalar_tensor_tensor(losses, gap, nl.multiply, 1 - smoothing, nl.add, log_sum)
    if smoothing:
        share = -1 / loss.classes
        nisa.scalar_tensor_tensor(gap, targets[:, :, 1], nl.multiply, share, nl.add, row_max)
        nisa.scalar_tensor_tensor(losses, gap, nl.multiply, smoothing, nl.add, losses)
    return losses, lse.expand_dim(2)
