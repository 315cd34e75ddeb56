"""The front of attention in one launch. With h = rms_norm(x), and likewise for k and v:

    q = rope(rms_norm of each head of (h @ wq.T + q_bias))          v has neither norm nor RoPE

    for each block of this core's tokens:                   it stays in SBUF if it fits
        for each panel of heads of wq, wk and wv:           a block of the main loop, in PSUM
            for each chunk of the hidden axis:
                x * norm_weight, and the squares of x       normed.py, when the chunk is loaded
                multiply
            finish each tile of tokens, and store it        heads.py

Tokens lie on the partitions of the sums, so that a head's norm and RoPE work along a row.
"""

from __future__ import annotations

from functools import partial

import nki
import nki.language as nl

from ..layouts import for_each_sequence, new_heads
from ..matmul.epilogue import Epilogue
from ..matmul.main_loop import Product, ProductStep, main_loop
from ..matmul.operands import Operand
from ..matmul.partition import Block
from ..matmul.tokens import Norm
from ..tiles import span, spans
from .heads import Angles, Heads, Store, store_heads
from .normed import WeightedTokens
from .records import QkvPlan


@nki.jit
def qkv_kernel(
    x: nl.NkiTensor,
    wq: nl.NkiTensor,
    wq_scales: nl.NkiTensor | None,
    wk: nl.NkiTensor,
    wk_scales: nl.NkiTensor | None,
    wv: nl.NkiTensor,
    wv_scales: nl.NkiTensor | None,
    norm_weight: nl.NkiTensor | None,
    q_bias: nl.NkiTensor | None,
    k_bias: nl.NkiTensor | None,
    v_bias: nl.NkiTensor | None,
    q_norm_weight: nl.NkiTensor | None,
    k_norm_weight: nl.NkiTensor | None,
    cos: nl.NkiTensor | None,
    sin: nl.NkiTensor | None,
    plan: QkvPlan,
) -> tuple[nl.NkiTensor, ...]:
    """q, k and v, and then what is saved. Weights and biases are batches of one matrix."""
    batch, length, hidden = x.shape
    rows, factors = x.reshape((1, batch * length, hidden)), None
    if norm_weight is None:
        tokens = Operand(rows, plan.x)
    else:
        tokens = WeightedTokens(rows, plan.x, Norm(norm_weight, plan.eps, plan.norm_offset))
        factors = tokens.factors
    angles = (
        None
        if cos is None
        else Angles(for_each_sequence(cos, batch), for_each_sequence(sin, batch))
    )
    weights = list(map(Operand, (wq, wk, wv), plan.weights, (wq_scales, wk_scales, wv_scales)))
    heads = [w.stream.sizes(w.hbm.shape)[1] // plan.head_dim for w in weights]
    sinks = [
        Heads(plan, factors, Epilogue(bias=q_bias), q_norm_weight, angles),
        Heads(plan, factors, Epilogue(bias=k_bias), k_norm_weight, angles),
        Heads(plan, factors, Epilogue(bias=v_bias)),
    ]
    results = [
        _new_result(x, count, plan.head_dim, plan.out_layout, sink.stores)
        for count, sink in zip(heads, sinks, strict=True)
    ]
    for count, sink in zip(heads[: 2 * plan.save], sinks, strict=False):
        results.append(_new_result(x, count, plan.head_dim, "NHD", sink.unnormed_stores))

    core = nl.num_programs(0), nl.program_id(0)
    steps: list[ProductStep] = []
    for block in plan.token_blocks(batch * length, *core):
        for which, some in plan.panels(heads, *core):
            panel = Block(
                (1,), 0, block, span(some.start * plan.head_dim, some.stop * plan.head_dim)
            )
            product = Product(tokens, weights[which], sinks[which])
            steps += product.steps([panel], spans(0, hidden, plan.x.depth))
    main_loop(steps, plan.x.prefetch)
    return tuple(results)


def _new_result(
    x: nl.NkiTensor, heads: int, dim: int, layout: str, stores: list[Store]
) -> nl.NkiTensor:
    """The way to fill it is added to `stores`."""
    out, view = new_heads((x.shape[0], heads, x.shape[1], dim), x.dtype, layout == "NHD")
    stores.append(partial(store_heads, view.permute((0, 2, 1, 3))))
    return out
