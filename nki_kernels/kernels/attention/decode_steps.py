"""The plan of a decode launch, and the steps that it gives each core."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import TILE, ceil_div, core_share, span, spans
from .decode_geometry import core_pieces


@dataclass
class DecodePlan(nl.NKIObject):
    """The fields of `nki_kernels.ops.attention.decode_plan.DecodePlan`, which describes them."""

    kv_heads: int
    tokens: int
    v_dim: int
    capacity: int
    page_size: int
    keys: int
    sliding: bool
    left: int
    scale: float
    softcap: float
    out_dtype: str
    statistics: str | None
    splits: int
    run: int
    step_heads: int
    dma_turns: bool


@dataclass
class Step(nl.NKIObject):
    """One piece of the keys of a few key heads, against their queries.

    The `heads` key heads from `head` are some of one sequence's, or all of several sequences'.
    They, and the `rows` queries from `row`, are counted through the whole batch. Steps that share
    their queries follow each other, and make a *unit*.
    """

    sequence: int
    sequences: int
    head: int
    heads: int
    row: int
    rows: int
    key: int
    lanes: int
    run: int
    opens_unit: bool
    closes_unit: bool
    owner: int  # the core that writes the unit's result


def shares_keys(plan: DecodePlan) -> bool:
    """Whether the cores divide each unit's keys between them. If not, they divide the units."""
    return plan.splits > 1 and nl.num_programs(0) > 1


def core_steps(batch: int, rows: int, plan: DecodePlan) -> list[Step]:
    """This core's steps, for `batch` sequences with `rows` queries in all."""
    units = _units(batch, rows, plan)
    cores, core, mine = 1, 0, core_share(len(units))
    if shares_keys(plan):
        cores, core, mine = nl.num_programs(0), nl.program_id(0), span(0, len(units))
    parts = core_pieces(plan.keys, plan.splits, plan.run, plan.page_size > 0, cores, core)
    steps = []
    for unit in range(mine.start, mine.stop):
        head, heads, row, unit_rows = units[unit]
        for part in range(len(parts)):
            key, lanes, run = parts[part]
            step = Step(
                sequence=head // plan.kv_heads,
                sequences=ceil_div(heads, plan.kv_heads),
                head=head,
                heads=heads,
                row=row,
                rows=unit_rows,
                key=key,
                lanes=lanes,
                run=run,
                opens_unit=part == 0,
                closes_unit=part == len(parts) - 1,
                owner=unit % cores if cores > 1 else nl.program_id(0),
            )
            steps.append(step)
    return steps


def _units(batch: int, rows: int, plan: DecodePlan) -> list[tuple[int, int, int, int]]:
    """(head, heads, row, rows) of each unit.

    A key head with more queries than a tile has rows makes several units, of whole query heads.
    """
    per_head = rows // (batch * plan.kv_heads)
    most = TILE // plan.tokens * plan.tokens
    units = []
    for sequences in spans(0, batch * plan.kv_heads, max(plan.kv_heads, plan.step_heads)):
        for heads in spans(sequences.start, sequences.stop, plan.step_heads):
            for queries in spans(heads.start * per_head, heads.stop * per_head, most):
                units.append((heads.start, heads.size, queries.start, queries.size))
    return units
