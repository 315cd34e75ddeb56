"""The cross entropy of `logits = softcap(x @ weight.T + bias)`, which never leave the chip.

loss = log(sum(exp(logits))) - (1 - smoothing) * logits[label] - smoothing * mean(logits)

for chunk of classes:                                       a run-time loop: chunks.py
    for tile of the chunk's logits:                         the matmul's main loop
        bring its tokens' four statistics up to date
merge the two cores' statistics, and finish                 merge.py
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..matmul.partition import Tile
from ..tiles import copy_tile, new_tile, softmax, store_block
from .chunks import Classes, for_each_chunk, hand_over
from .logits import Logits
from .merge import merge_terms
from .schedule import Loss, LossSchedule


@nki.jit
def cross_entropy_kernel(
    x: nl.NkiTensor,
    weight: nl.NkiTensor,
    scales: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    labels: nl.NkiTensor,
    first_class: nl.NkiTensor | None,
    divisor: nl.NkiTensor | None,
    loss: Loss,
    schedule: LossSchedule,
    as_terms: bool,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """`x` is (tokens, hidden), `labels` (tokens, 1) and `bias` (1, classes). See `merge_terms`."""
    statistics = Statistics(labels, bias, first_class, loss)

    def count_chunk(chunk: Classes) -> None:
        statistics.begin(chunk)
        chunk.multiply(statistics, x, weight, scales, chunk.plan.logits)
        statistics.end(chunk)

    for_each_chunk(schedule, count_chunk)
    shape = (2, nl.num_programs(0), x.shape[0], 2)
    terms = nl.ndarray(shape, dtype=nl.float32, buffer=nl.shared_hbm)
    store_block(terms[0, nl.program_id(0)], statistics.targets)
    store_block(terms[1, nl.program_id(0)], statistics.row_stats())
    hand_over(terms)
    return merge_terms(terms[0], terms[1], labels, divisor, loss, as_terms)


class Statistics(Logits):
    """For each token, over the classes that this core has seen: an online softmax, and `targets`.

    Those are the label's logit, which is -inf until it is found, and the sum of the logits.
    """

    def __init__(
        self,
        labels: nl.NkiTensor,
        bias: nl.NkiTensor | None,
        first_class: nl.NkiTensor | None,
        loss: Loss,
    ) -> None:
        super().__init__(labels, bias, first_class, loss)
        self.neg_max, self.row_sum = new_tile(self.labels.shape), new_tile(self.labels.shape)
        self.targets = new_tile((*self.labels.shape, 2))
        self.label_logit, self.logit_sum = self.targets[:, :, 0], self.targets[:, :, 1]
        nisa.memset(dst=self.neg_max, value=-softmax.LOWEST)
        nisa.memset(dst=self.row_sum, value=0.0)
        nisa.memset(dst=self.targets, value=0.0)
        nisa.memset(dst=self.label_logit, value=softmax.HIDDEN)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        logits, tile_max = new_tile(partial.shape), new_tile((tile.rows.size, 1))
        softmax.scale_with_max(logits, self.unscaled(tile, partial, earlier), self.factor, tile_max)
        old_neg_max, neg_max = self.of(self.neg_max, tile), new_tile(tile_max.shape)
        nisa.tensor_scalar(neg_max, tile_max, nl.multiply, -1, op1=nl.minimum, operand1=old_neg_max)
        tile_sum = softmax.exp_with_sum(new_tile(logits.shape), logits, neg_max)
        alpha = softmax.find_alpha(old_neg_max, neg_max)
        self._find_targets(tile, logits)
        softmax.accumulate(self.of(self.row_sum, tile), alpha, tile_sum)
        copy_tile(old_neg_max, neg_max)

    def close(self) -> None:
        pass

    def row_stats(self) -> nl.NkiTensor:
        return softmax.row_statistics(self.neg_max, self.row_sum, "row_stats")

    def _find_targets(self, tile: Tile, logits: nl.NkiTensor) -> None:
        found, label_logit = new_tile((tile.rows.size, 1)), self.of(self.label_logit, tile)
        nisa.select_reduce(
            dst=new_tile(logits.shape),
            predicate=self.is_label(tile, nl.uint8),
            on_true=logits,
            on_false=softmax.HIDDEN,
            reduce_res=found,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        nisa.tensor_tensor(dst=label_logit, data1=label_logit, data2=found, op=nl.maximum)
        if self.loss.label_smoothing:
            more, logit_sum = softmax.sum_rows(logits.expand_dim(1)), self.of(self.logit_sum, tile)
            nisa.tensor_tensor(dst=logit_sum, data1=logit_sum, data2=more, op=nl.add)
