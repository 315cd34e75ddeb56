"""The matmul kernel: `activation(scale * (a @ b) + bias) + residual`. Start at main_loop.py."""

from __future__ import annotations

import nki
import nki.language as nl

from ..tiles import itemsize, new_block
from .epilogue import Epilogue
from .main_loop import Product, main_loop
from .operands import Operand
from .partition import LastBlock, broadcast_batch, core_blocks, core_chunks
from .results import Exchange, Sink, StackWriter, Writer
from .schedule import Schedule


@nki.jit
def matmul_kernel(
    a: nl.NkiTensor,
    b: nl.NkiTensor,
    scale: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    schedule: Schedule,
    b_scales: nl.NkiTensor | None = None,
) -> nl.NkiTensor:
    """Multiply batches of matrices. The tensors have one rank, and leading dimensions broadcast."""
    out = nl.ndarray(_shape(a, b, schedule), dtype=schedule.out.dtype, buffer=nl.shared_hbm)
    epilogue = Epilogue(schedule.factor, scale, bias, schedule.activation, residual)
    writer = StackWriter if schedule.block_items > 1 else Writer
    multiply(writer(out, schedule.out, epilogue), a, b, schedule, b_scales)
    return out


def multiply(
    sink: Sink,
    a: nl.NkiTensor,
    b: nl.NkiTensor,
    schedule: Schedule,
    b_scales: nl.NkiTensor | None = None,
) -> None:
    """Hand this core's share of a planned product to any sink."""
    cores = 1 if schedule.divide == "none" else 2
    assert nl.num_programs(0) == cores, "the schedule is for another number of cores"
    blocks = core_blocks(_shape(a, b, schedule), b if schedule.resident == "b" else a, schedule)
    chunks = core_chunks(schedule.a.sizes(a.shape)[0], schedule)
    sums = None
    if schedule.divide == "k":
        sink = Exchange(sink, schedule.block_m, schedule.block_n, schedule.sum_dtype)
        sums = sink.sums
    elif len(chunks) > 1:
        sums = new_block(schedule.block_m, schedule.block_n, schedule.sum_dtype)
    double_row = itemsize(schedule.a.dtype) == itemsize(schedule.b.dtype) == 1
    operands = Operand(a, schedule.a), Operand(b, schedule.b, b_scales)
    product = Product(*operands, sink, sums, double_row)
    steps = list(product.steps(blocks, chunks))
    if steps and len(chunks) > 1:
        steps[-1] = steps[-1]._replace(block=LastBlock(**vars(steps[-1].block)))
    main_loop(steps, schedule.a.prefetch)


def _shape(a: nl.NkiTensor, b: nl.NkiTensor, schedule: Schedule) -> tuple[int, ...]:
    return (*broadcast_batch(a, b), schedule.a.sizes(a.shape)[1], schedule.b.sizes(b.shape)[1])
