"""The gradients of the cross entropy, from logits that are computed again a chunk at a time.

    d_logits = (g + d_lse) * exp(logits - lse) - g * target,    where g = d_out / divisor
    target = (1 - smoothing) * (class == label) + smoothing / classes

    for chunk of classes:                                       a run-time loop: chunks.py
        d_sums = d_logits * the softcap's slope                 the epilogue of x @ weight[chunk].T
        dweight[chunk] = d_sums.T @ x
        dbias[chunk] = ones @ d_sums
        dx += d_sums @ weight[chunk]

Each line is a matmul. Its scratch in HBM is one chunk's `d_sums`, and the float32 sums of dx.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..matmul.epilogue import Epilogue
from ..matmul.kernel import multiply
from ..matmul.partition import Block, Tile
from ..matmul.results import Writer
from ..matmul.schedule import Schedule
from ..tiles import TILE, core_share, new_tile, spans
from .chunks import Classes, for_each_chunk, hand_over
from .logits import Logits, divide, load_tokens, zero_ignored
from .schedule import Loss, LossSchedule

ZEROED_COLUMNS = 4096


@nki.jit
def cross_entropy_backward_kernel(
    x: nl.NkiTensor,
    weight: nl.NkiTensor,
    scales: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    labels: nl.NkiTensor,
    first_class: nl.NkiTensor | None,
    divisor: nl.NkiTensor | None,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor | None,
    ones: nl.NkiTensor | None,
    loss: Loss,
    schedule: LossSchedule,
) -> tuple[nl.NkiTensor, ...]:
    """Those of dx, dweight and dbias that the schedule has. `ones` is (tokens, 1), for dbias."""
    (tokens, hidden), last = x.shape, schedule.last
    classes = schedule.count * schedule.full.classes + last.classes
    dx, dweight = _result(last.dx, tokens, hidden), _result(last.dweight, classes, hidden)
    dbias = _result(last.dbias, 1, classes)
    scratch = nl.ndarray((tokens, schedule.full.classes), dtype=x.dtype, buffer=nl.shared_hbm)
    dx_sums = _zeros(tokens, hidden) if last.dx and schedule.count else None
    gradient = LogitGradient(labels, bias, first_class, loss)
    gradient.load(lse, d_out, d_lse, divisor)

    def add_chunk(chunk: Classes) -> None:
        plan, d_sums = chunk.plan, scratch[:, 0 : chunk.plan.classes]
        gradient.begin(chunk)
        gradient.writer = _writer(d_sums, plan.logits)
        chunk.multiply(gradient, x, weight, scales, plan.logits)
        gradient.end(chunk)
        hand_over(scratch)
        if plan.dweight:
            multiply(_writer(chunk.rows(dweight), plan.dweight), d_sums, x, plan.dweight)
        if plan.dbias:
            multiply(_writer(chunk.columns(dbias), plan.dbias), ones, d_sums, plan.dbias)
        if plan.dx:
            sink = _writer(dx if chunk.is_last else dx_sums, plan.dx, dx_sums)
            chunk.multiply(sink, d_sums, weight, scales, plan.dx)
        for shared in () if chunk.is_last else (scratch, dx_sums):
            if shared is not None:
                hand_over(shared)

    for_each_chunk(schedule, add_chunk)
    return tuple(result for result in (dx, dweight, dbias) if result is not None)


class LogitGradient(Logits):
    """Turns each tile of sums into their gradient, and hands that to its `writer`."""

    writer: Writer

    def load(
        self,
        lse: nl.NkiTensor,
        d_out: nl.NkiTensor,
        d_lse: nl.NkiTensor | None,
        divisor: nl.NkiTensor | None,
    ) -> None:
        """For each token: what multiplies its probabilities, and what its target subtracts."""
        self.neg_lse, g = _times(load_tokens(lse, self.tokens), -1), load_tokens(d_out, self.tokens)
        divide(g, divisor)
        zero_ignored(g, self.labels, self.loss)
        smoothing = self.loss.label_smoothing
        self.at_label, self.everywhere = _times(g, smoothing - 1), None
        if smoothing:
            self.everywhere = _times(g, -smoothing / self.loss.classes)
        if d_lse is not None:
            nisa.tensor_tensor(dst=g, data1=g, data2=load_tokens(d_lse, self.tokens), op=nl.add)
        self.weights = g

    def open(self, block: Block) -> None:
        super().open(block)
        self.writer.open(block)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        unscaled, d = self.unscaled(tile, partial, earlier), new_tile(partial.shape)
        nisa.activation(d, nl.exp, unscaled, bias=self.of(self.neg_lse, tile), scale=self.factor)
        everywhere = 0.0 if self.everywhere is None else self.of(self.everywhere, tile)
        weights, at_label = self.of(self.weights, tile), self.of(self.at_label, tile)
        nisa.tensor_scalar(d, d, nl.multiply, weights, op1=nl.add, operand1=everywhere)
        is_label = self.is_label(tile, nl.float32)
        nisa.scalar_tensor_tensor(d, is_label, nl.multiply, at_label, nl.add, d)
        if self.loss.softcap:
            slope = new_tile(d.shape)
            nisa.activation(dst=slope, op=nl.square, data=unscaled)
            nisa.tensor_scalar(slope, slope, nl.multiply, -1.0, op1=nl.add, operand1=1.0)
            nisa.tensor_tensor(dst=d, data1=d, data2=slope, op=nl.multiply)
        self.writer.write(tile, d, None)

    def close(self) -> None:
        self.writer.close()


def _times(tile: nl.NkiTensor, factor: float) -> nl.NkiTensor:
    product = new_tile(tile.shape)
    nisa.tensor_scalar(product, tile, nl.multiply, factor)
    return product


def _writer(out: nl.NkiTensor, plan: Schedule, residual: nl.NkiTensor | None = None) -> Writer:
    return Writer(out, plan.out, Epilogue(residual=residual))


def _result(plan: Schedule | None, *shape: int) -> nl.NkiTensor | None:
    return plan and nl.ndarray(shape, dtype=plan.out.dtype, buffer=nl.shared_hbm)


def _zeros(rows: int, columns: int) -> nl.NkiTensor:
    """A float32 matrix in shared HBM."""
    matrix = nl.ndarray((rows, columns), dtype=nl.float32, buffer=nl.shared_hbm)
    zeros, mine = new_tile((min(rows, TILE), min(columns, ZEROED_COLUMNS))), core_share(rows)
    nisa.memset(dst=zeros, value=0.0)
    for down in spans(mine.start, mine.stop, TILE):
        for across in spans(0, columns, ZEROED_COLUMNS):
            nisa.dma_copy(matrix[down.slice, across.slice], zeros[0 : down.size, 0 : across.size])
    hand_over(matrix)
    return matrix
