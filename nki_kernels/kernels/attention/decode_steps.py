"""The plan of a decode launch, and the steps that it gives each core."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import TILE, core_share, span, spans
from .decode_geometry import core_pieces


@dataclass
class DecodePlan(nl.NKIObject):
    """The fields of `nki_kernels.plan.decode.DecodePlan`, which describes them."""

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
    return_lse: bool
    splits: int
    run: int
    step_heads: int


@dataclass
class Step(nl.NKIObject):
    """One piece of the keys of a few key heads of one sequence, against their queries.

    The `rows` queries from `row` count (query head, token) pairs, evenly many to each key head.
    Steps that share their queries follow each other, and make a *unit*.
    """

    sequence: int
    kv_head: int
    kv_heads: int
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
    """This core's steps, for `batch` sequences of `rows` queries each."""
    units = _sequence_units(rows, plan)
    cores, core, mine = 1, 0, core_share(batch * len(units))
    if shares_keys(plan):
        cores, core, mine = nl.num_programs(0), nl.program_id(0), span(0, batch * len(units))
    parts = core_pieces(plan.keys, plan.splits, plan.run, plan.page_size > 0, cores, core)
    steps = []
    for unit in range(mine.start, mine.stop):
        kv_head, kv_heads, row, unit_rows = units[unit % len(units)]
        for part in range(len(parts)):
            key, lanes, run = parts[part]
            step = Step(
                sequence=unit // len(units),
                kv_head=kv_head,
                kv_heads=kv_heads,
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


def _sequence_units(rows: int, plan: DecodePlan) -> list[tuple[int, int, int, int]]:
    """(first key head, key heads, first row, rows) of each unit of one sequence.

    A key head with more queries than a tile has rows makes several units, of whole query heads.
    """
    per_head = rows // plan.kv_heads
    most = TILE // plan.tokens * plan.tokens
    units = []
    for heads in spans(0, plan.kv_heads, plan.step_heads):
        for queries in spans(heads.start * per_head, heads.stop * per_head, most):
            units.append((heads.start, heads.size, queries.start, queries.size))
    return units
