"""A mixture of experts for up to 128 tokens, where reading the weights is all that takes time.

    for each chosen expert, the cores in turn:
        run it on all the tokens, which takes no longer than on one         mlp.py
        add that to the sums of the tokens that chose it, with their weights
    add up the cores' sums, and store them

Nothing is sorted or gathered. With very few pairs each is a block, and no loop runs at run time.
"""

from __future__ import annotations

from collections.abc import Callable

import nki
import nki.isa as nisa
import nki.language as nl

from ..grouped.groups import Groups, computed, integers
from ..grouped.table import GROUP, BlockTable, GroupBlock, field_of
from ..matmul.epilogue import Epilogue
from ..matmul.partition import Block, Tile
from ..matmul.results import Exchange, Writer, finish_tile
from ..matmul.tokens import Tokens
from ..tiles import TILE, load_tile, new_block, new_tile, span
from .choices import filled, numbered, reduced, selected, spread
from .mlp import Weight, run_experts
from .pairs import HeldExperts, pair_numbers, sum_down
from .records import MoeSchedule


@nki.jit
def few_tokens_kernel(
    x: nl.NkiTensor,
    w_gate_up: nl.NkiTensor,
    w_gate_up_scales: nl.NkiTensor | None,
    w_down: nl.NkiTensor,
    w_down_scales: nl.NkiTensor | None,
    ids: nl.NkiTensor,
    weights: nl.NkiTensor,
    held_ids: nl.NkiTensor | None,
    gate_up_bias: nl.NkiTensor | None,
    down_bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    schedule: MoeSchedule,
) -> nl.NkiTensor:
    """It takes what `moe_kernel` does."""
    held, rows = HeldExperts(w_down.shape[0], held_ids), span(0, x.shape[0])
    out = nl.ndarray(x.shape, dtype=schedule.out_dtype, buffer=nl.shared_hbm)
    experts = held.places(load_tile(ids))
    pairs = [] if schedule.passes else _pair_blocks(ids, experts, held)
    tokens = Tokens(x, rows.size, buffers=1).block(rows)
    for work in tokens.preparation:
        work()
    total = _Total(out, Writer(out, schedule.out, Epilogue(residual=residual)))
    factors = load_tile(weights, nl.float32)

    def run(blocks: list[GroupBlock], choosers: Callable[[GroupBlock], nl.NkiTensor]) -> None:
        if own := blocks[nl.program_id(0) :: nl.num_programs(0)]:
            sink = _WeightedSum(total.sums, factors, choosers, Epilogue(bias=down_bias))
            both = Weight(w_gate_up, w_gate_up_scales), Weight(w_down, w_down_scales)
            run_experts(own, tokens, *both, Epilogue(bias=gate_up_bias), sink, schedule.mlp)

    def chose_expert(block: GroupBlock) -> nl.NkiTensor:
        return computed(experts, nl.equal, field_of(block.entry, GROUP)[rows.slice])

    if schedule.passes:
        table = BlockTable(_experts_in_use(experts, held), schedule.passes)
        table.for_each(lambda _, blocks: run(blocks, chose_expert))
    else:
        numbers = selected(pair_numbers(0, *ids.shape), computed(experts, nl.less, held.count), -1)
        run(pairs, lambda block: computed(numbers, nl.equal, block.item))
    total.store()
    return out


def _pair_blocks(ids: nl.NkiTensor, experts: nl.NkiTensor, held: HeldExperts) -> list[GroupBlock]:
    """A block for each pair."""
    tokens, count = ids.shape[0], ids.shape[0] * ids.shape[1]
    in_a_row = experts if tokens == 1 else held.places(load_tile(ids.reshape((1, count))))
    places = integers(computed(in_a_row, nl.minimum, held.count - 1)), integers(in_a_row)

    def block(pair: int) -> GroupBlock:
        group, or_none = (nisa.scalar_load(each[:, pair : pair + 1]) for each in places)
        whole = (count,), pair, span(0, tokens), span(0, 0)
        return GroupBlock(*whole, group=group, group_or_none=or_none, entry=None, row_ids=None)

    return [block(pair) for pair in range(count)]


def _experts_in_use(experts: nl.NkiTensor, held: HeldExperts) -> Groups:
    """As groups of one row each."""
    tokens, top_k = experts.shape
    counts = sum_down(spread(numbered(tokens, held.count), experts), filled((tokens, TILE), 1.0))
    return Groups(computed(counts, nl.minimum, 1), min(held.count, tokens * top_k))


class _WeightedSum:
    """Adds a block to the sums of the tokens that chose it. No NaN of the others' gets in."""

    def __init__(
        self,
        sums: nl.NkiTensor,
        weights: nl.NkiTensor,
        choosers: Callable[[GroupBlock], nl.NkiTensor],
        epilogue: Epilogue,
    ) -> None:
        """`choosers` marks the (tokens, top_k) pairs that a block serves."""
        self.sums, self.weights, self.choosers, self.epilogue = sums, weights, choosers, epilogue

    def open(self, block: Block) -> None:
        assert isinstance(block, GroupBlock)
        self.terms, self.panel = self.epilogue.load(block), self.sums[:, :, block.columns.slice]
        if block.columns.start == 0:
            chose = self.choosers(block)
            self.weight = reduced(selected(self.weights, chose, 0.0), nl.add)
            self.is_chosen = new_tile(self.weight.shape, nl.uint8)
            nisa.tensor_copy(dst=self.is_chosen, src=reduced(chose, nl.maximum))

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        sums, updated = tile.of(self.panel), new_tile(partial.shape)
        if earlier is not None or not self.terms.is_plain:
            finish_tile(updated, tile, partial, earlier, self.terms)
            partial = updated
        # Three engines share this. With narrow experts it takes as long as their loads.
        nisa.activation(dst=updated, op=nl.copy, data=partial, scale=self.weight)
        nisa.tensor_tensor(updated, updated, sums, nl.add, engine=nisa.engine.gpsimd)
        predicate = self.is_chosen.broadcast(1, tile.columns.size)
        nisa.tensor_copy_predicated(dst=sums, src=updated, predicate=predicate)

    def close(self) -> None:
        pass


class _Total:
    """This core's `sums`, which start at 0, and their way to the result."""

    def __init__(self, out: nl.NkiTensor, writer: Writer) -> None:
        sizes = out.shape[0], out.shape[1]
        self.whole, self.writer = Block((), 0, span(0, sizes[0]), span(0, sizes[1])), writer
        self.exchange = Exchange(writer, *sizes, nl.float32) if nl.num_programs(0) > 1 else None
        self.sums = self.exchange.sums if self.exchange else new_block(*sizes, nl.float32)
        nisa.memset(dst=self.sums, value=0.0, engine=nisa.engine.gpsimd)

    def store(self) -> None:
        sink = self.exchange or self.writer
        sink.open(self.whole)
        for tile in [] if self.exchange else self.whole.tiles():
            sink.write(tile, tile.of(self.sums), None)
        sink.close()
