"""Dense attention on the ragged kernel, which skips what padding and sorted segments hide.

A call takes it if it declares them with values that the host can't read. Where the host can, it
also finds them in a mask of keys or in the ids, and takes whichever kernel it expects to be faster.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core import costs
from nki_kernels.core.op import Arrays, Call, Op, Planner, Work
from nki_kernels.core.plans import cheapest
from nki_kernels.core.split import estimate
from nki_kernels.kernels.attention.varlen_entries import MAX_KEYS, Lengths
from nki_kernels.kernels.attention.varlen_records import Batch
from nki_kernels.ops.attention import cache, spans, varlen_launch, varlen_plan
from nki_kernels.ops.attention.varlen_launch import Rows
from nki_kernels.ops.attention.varlen_plan import VarlenPlan, VarlenProblem
from nki_kernels.ops.attention.varlen_table import ArrayReader, build_table
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh

FEWEST_UNREAD_KEYS = 1024
"""Up to here, skipping is unlikely to save what its run-time loops cost."""
GAIN = 0.9
"""The ragged kernel's estimate is the rougher one, so it has to win by this much."""
_LENGTHS = ("key_spans", "query_offset", "q_ids", "k_ids")


def chosen(call: Call, mesh: Any) -> Call:
    """A checked call of `attention`, for the ragged kernel or else with masks for the dense one."""
    if (found := declared(call, mesh)) is not None:
        ragged = Call(_on_the_ragged_kernel(call.op), found, call.dtypes, VarlenPlan())
        if _is_worthwhile(ragged, call):
            return ragged
    return masked(call)


def declared(call: Call, mesh: Any) -> dict[str, Any] | None:
    """The arguments for a ragged kernel, if one can take the call and might skip something."""
    return _found(call.arguments) if _is_possible(call, mesh) else None


def masked(call: Call) -> Call:
    return dataclasses.replace(call, arguments=spans.as_masks(call.arguments))


def _is_possible(call: Call, mesh: Any) -> bool:
    sizes, (left, right) = call.sizes, spans.sides(call.arguments)
    is_of_keys = call.mask is None or call.mask.shape[1:] == (1, 1, sizes["keys"])
    is_plain = call.bias is None and call.seed is None and not call.transpose_v and is_of_keys
    is_free = all(pin is None for pin in vars(call.pins).values())
    is_whole = not isinstance(mesh, Mesh) or mesh.keys == 1
    is_open = left is None or right is None or left + right >= 0
    length = max(sizes["queries"], sizes["keys"])
    fits = sizes["batch"] * length < MAX_KEYS and sizes["heads"] * length < cache.MAX_INDEX - 1
    return is_plain and is_free and is_whole and is_open and fits and 0 not in sizes.values()


def _found(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments with all that the host can read declared, or None if nothing is."""
    found, mask, (q_ids, k_ids) = dict(given), given["mask"], (given["q_ids"], given["k_ids"])
    if isinstance(mask, np.ndarray) and varlen_launch.can_read(given["key_spans"]):
        kept = mask[:, 0, 0]
        if (bounds := given["key_spans"]) is not None:
            key = np.arange(kept.shape[1])
            kept = kept & (key >= bounds[:, :1]) & (key < bounds[:, 1:])
        start, end = kept.argmax(1), (kept.shape[1] - kept[:, ::-1].argmax(1)) * kept.any(1)
        found["key_spans"] = np.stack([start, end], axis=1).astype(np.int32)
        found["mask"] = None if np.array_equal(kept.sum(1), end - start) else mask
    if q_ids is not None and not given["sorted_segments"]:
        if not (isinstance(q_ids, np.ndarray) and isinstance(k_ids, np.ndarray)):
            return None
        if np.array_equal(q_ids, k_ids):
            found["q_ids"] = found["k_ids"] = q_ids = k_ids = _in_order(q_ids)
        if not (spans.ascends(q_ids) and spans.ascends(k_ids)):
            return None
    return found if any(found[name] is not None for name in _LENGTHS) else None


def _in_order(ids: np.ndarray) -> np.ndarray:
    """Ids are only names, so if each is one run, as when padding has 0, the runs are counted."""
    changes = np.diff(ids, prepend=ids[:, :1]) != 0
    if np.count_nonzero(changes) != np.count_nonzero(np.diff(np.sort(ids))):
        return ids
    return changes.cumsum(axis=1, dtype=np.int32)


def _is_worthwhile(ragged: Call, dense: Call) -> bool:
    lengths, settings = lengths_of(ragged), current()
    is_read = varlen_launch.can_read(*lengths[:-1])
    if ragged.query_offset is None:  # An offset would take a mask as large as the scores.
        if is_read and estimate(dense := masked(dense)).ns < 4 * costs.launch_ns(settings.lnc):
            return False
        if not is_read and ragged.key_spans is None and ragged.sizes["keys"] <= FEWEST_UNREAD_KEYS:
            return False
    try:
        priced = cheapest(ragged)
    except ValueError:  # Its buckets don't fit a launch.
        return False
    if priced is None or ragged.query_offset is not None or not is_read:
        return priced is not None
    batch = ragged.problem.batch
    buckets = varlen_plan.buckets_of(ragged.problem, settings.chip, settings.lnc, priced.plan)
    records = buckets.records(ragged.dtypes["out"], None)
    _, counts = build_table(lengths, batch, records, varlen_launch.capacity_for(lengths, batch))
    ns = costs.launch_ns(settings.lnc) + buckets.ns(counts, ragged.sizes["heads"])
    return ns < GAIN * estimate(dense).ns


def lengths_of(call: Call) -> Lengths:
    offset = None if call.query_offset is None else call.query_offset.reshape(-1, 1)
    return Lengths(None, None, call.key_spans, offset, call.q_ids, call.k_ids, is_paged=False)


def problem(call: Call) -> VarlenProblem:
    batch, queries, keys = (call.sizes[axis] for axis in ("batch", "queries", "keys"))
    sides = spans.sides(call.arguments)
    found = varlen_launch.problem_of(call, (batch, queries, keys), (queries, keys), sides)
    return dataclasses.replace(found, has_whole_rows=True)


def with_values(lengths: Lengths, batch: Batch) -> Lengths:
    """Lengths that have no values stand for those that hide the least."""
    fullest = dict(zip(_LENGTHS, ((0, batch.keys), batch.keys - batch.queries, 0, 0), strict=True))
    for name, value in fullest.items():
        if isinstance(given := getattr(lengths, name), Spec):
            lengths = lengths._replace(**{name: np.full(given.shape, value, np.int32)})  # type: ignore[arg-type]
    return lengths


def _launch(call: Call, plan: VarlenPlan) -> Arrays:
    on_host = varlen_launch.can_read(*lengths_of(call)[:-1])
    lengths = with_values(lengths_of(call), call.problem.batch)
    q, k, v = (Rows(x, "HND") for x in (call.q, call.k, call.v))
    return varlen_launch.launch(call, plan, q, k, v, lengths, on_host)


def visible_pairs(call: Call) -> int:
    """A head's scores in the band, of the keys in the spans if the host can read those."""
    batch = problem(call).batch
    ends = call.key_spans if isinstance(call.key_spans, np.ndarray) else np.array([[0, batch.keys]])
    is_read = isinstance(call.query_offset, np.ndarray)
    offset = call.query_offset[:, None] if is_read else batch.keys - batch.queries
    own, start, end = np.arange(batch.queries) + offset, ends[:, :1], ends[:, 1:]
    if isinstance(call.q_ids, np.ndarray) and isinstance(call.k_ids, np.ndarray):
        rows = np.arange(batch.rows)[:, None]
        ids = np.broadcast_to(call.q_ids.astype(np.int64), (batch.rows, batch.queries))
        first, last = ArrayReader().run(call.k_ids, rows, ids, ids)
        start, end = np.maximum(start, first), np.minimum(end, last)
    start = start if batch.left is None else np.maximum(start, own - batch.left)
    end = end if batch.right is None else np.minimum(end, own + batch.right + 1)
    return int(np.broadcast_to((end - start).clip(min=0), (batch.rows, batch.queries)).sum())


def _work(call: Call) -> Work:
    dense = call.problem.longest
    return Work(2 * visible_pairs(call) * dense.heads * (dense.dim + dense.v_dim), dense.dtype)


@functools.cache
def _on_the_ragged_kernel(dense: Op) -> Op:
    return dataclasses.replace(
        dense,
        positions=None,
        mesh=("batch", "heads"),
        cuts=[{"batch": 1}, {"heads": 1}],
        longest={},
        work=_work,
        simplified=lambda call: call,
        plans=Planner(problem, varlen_plan.plans),
        launch=_launch,
    )
