"""The front of the backward kernels' pipelines: what is loaded and prepared ahead of a step."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from .backward_keys import Keys, load_keys, prepare_keys
from .backward_queries import Queries, load_queries, prepare_queries
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, Step, Strip, Visit, step_at, strips_of
from .backward_scores import Scores, load_scores


@dataclass
class Pipeline(nl.NKIObject):
    """A core's schedule, and what is on chip for each of its query blocks, visits and steps."""

    rows: list[Rows]
    visits: list[Visit]
    steps: list[Step]
    queries: list[Queries]  # by query block: the lanes of a stack share one
    keys: list[Keys]  # by visit, likewise
    strips: list[list[Strip]]  # by step
    scores: list[Scores]


def new_pipeline(rows: list[Rows], visits: list[Visit], steps: list[Step]) -> Pipeline:
    queries: list = []
    for _ in range(len(rows)):
        queries.append(None)
    return Pipeline(rows, visits, steps, queries, [], [], [])


def lead(plan: BackwardPlan) -> int:
    """The steps by which loads run ahead: a stack loads while the one before it is at work."""
    return plan.stack + 1


def load_ahead(operands: Operands, held: Pipeline, n: int, plan: BackwardPlan) -> None:
    """Load the bias and mask of step n + 1, and the stacks that are new in step n + `lead`."""
    far, near = step_at(held.steps, n + lead(plan)), step_at(held.steps, n + 1)
    if near.rows >= 0:
        rows, visit = held.rows[near.rows], held.visits[near.visit]
        held.strips.append(strips_of(rows, visit, near.opens_visit, plan))
        held.scores.append(load_scores(operands, rows, visit, held.strips[-1]))
    if far.opens_visit:
        visit = held.visits[far.visit]
        held.keys.append(load_keys(operands, visit, plan) if visit.lane == 0 else held.keys[-1])
    if far.opens_rows and held.rows[far.rows].lane == 0:
        held.queries[far.rows] = load_queries(operands, held.rows[far.rows])
    elif far.opens_rows:
        held.queries[far.rows] = held.queries[far.rows - 1]


def prepare_next(operands: Operands, held: Pipeline, n: int, factor: float) -> None:
    """Finish the stacks that are new in step n + 1, whose scores will lack `factor`."""
    near = step_at(held.steps, n + 1)
    if near.opens_visit and held.visits[near.visit].lane == 0:
        prepare_keys(held.keys[near.visit], held.visits[near.visit].size, operands.mask != None)
    if near.opens_rows and held.rows[near.rows].lane == 0:
        prepare_queries(held.queries[near.rows], held.rows[near.rows].size, factor)
