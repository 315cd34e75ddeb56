"""The front of attention in one launch. With h = rms_norm(x), and likewise for k and v:

    q = rope(rms_norm of each head of (h @ wq.T + q_bias))          v has neither norm nor RoPE

    for each block of this core's tokens:                   it stays in SBUF if it fits
        for each panel of heads of wq, wk and wv:           a block of the main loop, in PSUM
            for each chunk of the hidden axis:
                x * norm_weight, and the squares of x       normed.py, when the chunk is loaded
                multiply
            finish each tile of tokens, and store it        heads.py; k and v also to a cache

Tokens lie on the partitions of the sums, so that a head's norm and RoPE work along a row.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import nki
import nki.language as nl

from ..attention.cache import CacheWriter
from ..layouts import new_heads
from ..matmul.epilogue import Epilogue
from ..matmul.main_loop import Product, ProductStep, main_loop
from ..matmul.norm import Norm
from ..matmul.operands import Operand
from ..matmul.partition import Block
from ..spans import TILE, Span, round_up, span, spans
from .heads import Angles, Heads, NewKeys, Store, store_heads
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
    k_cache: nl.NkiTensor | None,
    v_cache: nl.NkiTensor | None,
    table: nl.NkiTensor | None,
    positions: nl.NkiTensor | None,
    extent: nl.NkiTensor | None,
    cache_scales: nl.NkiTensor | None,
    plan: QkvPlan,
) -> tuple[nl.NkiTensor, ...]:
    """q, k and v, then what is saved, and then the caches, whose tensors `CacheWriter` describes.

    Weights and biases are batches of one matrix, and a norm's weight is a row.
    """
    batch, length, hidden = x.shape
    rows, factors = x.reshape((1, batch * length, hidden)), None
    if norm_weight is None:
        tokens = Operand(rows, plan.x)
    else:
        tokens = WeightedTokens(rows, plan.x, Norm(norm_weight, plan.eps, plan.norm_offset))
        factors = tokens.factors
    weights = list(map(Weight, (wq, wk, wv), plan.weights, (wq_scales, wk_scales, wv_scales)))
    angles = None if cos is None else Angles(cos, sin, batch)
    q = Heads(plan, factors, Epilogue(bias=q_bias), q_norm_weight, angles)
    k = Heads(plan, factors, Epilogue(bias=k_bias), k_norm_weight, angles)
    v = Heads(plan, factors, Epilogue(bias=v_bias))
    if plan.cache:
        cache = k_cache, v_cache, table, positions, extent, cache_scales, plan.cache
        k.new_keys = v.new_keys = NewKeys(partial(CacheWriter, *cache, length))
        k.stores, v.stores = [partial(k.new_keys.store, 0)], [partial(v.new_keys.store, 1)]

    heads = [w.stream.sizes(w.hbm.shape)[1] // plan.head_dim for w in weights]
    results = _new_results(x, heads, plan.head_dim, plan.out_layout, q.stores, k.stores, v.stores)
    if plan.save:
        results += _new_results(
            x, heads, plan.head_dim, "NHD", q.unnormed_stores, k.unnormed_stores
        )
    products = [
        Product(tokens, weight, sink) for weight, sink in zip(weights, (q, k, v), strict=True)
    ]
    main_loop(_steps(products, batch * length, hidden, heads, plan), plan.x.prefetch)
    return (*results, k_cache, v_cache) if plan.cache else tuple(results)


class Weight(Operand):
    """Its `last` chunk comes in two parts, so that less is left to multiply once all has come."""

    last: tuple[Block, Span] | None = None

    def loader(
        self, target: nl.NkiTensor, block: Block, depth: Span, across: Span
    ) -> Callable[[Span, Span], None]:
        load = super().loader(target, block, depth, across)

        def in_parts(rows: Span, columns: Span) -> None:
            most = round_up(rows.size - rows.size // 4, 2 * TILE)
            for part in spans(rows.start, rows.stop, most):
                load(part, columns)

        return in_parts if (block, depth) == self.last else load


def _steps(
    products: list[Product], tokens: int, hidden: int, heads: list[int], plan: QkvPlan
) -> list[ProductStep]:
    core, dim = (nl.num_programs(0), nl.program_id(0)), plan.head_dim
    steps: list[ProductStep] = []
    for rows in plan.token_blocks(tokens, *core):
        for which, some in plan.panels(heads, *core):
            block = Block((1,), 0, rows, span(some.start * dim, some.stop * dim))
            steps += products[which].steps([block], spans(0, hidden, plan.x.depth))
    if isinstance(weight := steps[-1].product.b, Weight):
        weight.last = steps[-1].block, steps[-1].depth
    return steps


def _new_results(
    x: nl.NkiTensor, heads: list[int], dim: int, layout: str, *stores: list[Store]
) -> list[nl.NkiTensor]:
    """One for each list of `stores`, which gets the way to fill it."""
    results = []
    for count, own in zip(heads, stores, strict=False):
        result, view = new_heads((x.shape[0], count, x.shape[1], dim), x.dtype, layout == "NHD")
        own.append(partial(store_heads, view.permute((0, 2, 1, 3))))
        results.append(result)
    return results
