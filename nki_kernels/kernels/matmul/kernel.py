"""The matmul kernel: `activation(scale * (a @ b) + bias) + residual`.

partition.py says which blocks of the result are a core's, main_loop.py sums them, and results.py
writes them through epilogue.py. A batch of small matrices takes the short cut of stacks.py.
"""

from __future__ import annotations

import nki
import nki.language as nl

from .main_loop import multiply_blocks
from .partition import core_blocks, core_chunks, core_stacks
from .schedule import Schedule
from .stacks import multiply_stacks
from .tensors import Tensors


@nki.jit
def matmul_kernel(
    a: nl.NkiTensor,
    b: nl.NkiTensor,
    scale: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    schedule: Schedule,
) -> nl.NkiTensor:
    """Multiply batches of matrices. The tensors have one rank, and leading dimensions broadcast."""
    cores = 1 if schedule.divide == "none" else 2
    assert nl.num_programs(0) == cores, "the schedule is for another number of cores"
    shape = []
    for axis in range(len(a.shape) - 2):
        shape.append(max(a.shape[axis], b.shape[axis]))
    shape.append(a.shape[-1] if schedule.transpose_a else a.shape[-2])
    shape.append(b.shape[-2] if schedule.transpose_b else b.shape[-1])
    depth = b.shape[-1] if schedule.transpose_b else b.shape[-2]
    out = nl.ndarray(tuple(shape), dtype=schedule.out_dtype, buffer=nl.shared_hbm)
    hbm = Tensors(a, b, scale, bias, residual, out)

    if schedule.block_items > 1:
        multiply_stacks(hbm, core_stacks(out, schedule), schedule)
    else:
        blocks = core_blocks(a, b, out, schedule)
        if len(blocks) > 0:
            multiply_blocks(hbm, blocks, core_chunks(depth, schedule), schedule)
    return out
