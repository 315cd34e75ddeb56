"""What the descriptions of the forward and the backward pass share."""

from collections.abc import Mapping
from typing import Any

from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, Spans
from nki_kernels.core.op import Call, Positions
from nki_kernels.core.partition import split, split_by_work
from nki_kernels.kernels.spans import span
from nki_kernels.ops.attention.dropout import TABLES
from nki_kernels.ops.attention.problem import AttentionProblem

ROWS = ("batch", "heads", "queries")
GROUPS = {"heads": "kv_heads"}
MESH = ("batch", "heads", "keys")
SMALL_OPERANDS = ("q_ids", "k_ids", "sinks", *TABLES)
"""The forward kernel takes these as they are, in this order."""
ROW_COST = 256
"""Loading a query and storing its float32 row take about as long as this many of its scores."""


def operands(arguments: Mapping[str, Any]) -> Axes:
    v_axes = ("v_dim", "keys") if arguments.get("transpose_v") else ("keys", "v_dim")
    return {
        "q": (*ROWS, "dim"),
        "k": ("batch", "kv_heads", "keys", "dim"),
        "v": ("batch", "kv_heads", *v_axes),
        "bias": (*ROWS, "keys"),
        "mask": (*ROWS, "keys"),
        "segment_ids": ("batch", "queries"),
        "q_ids": ("batch", "queries"),
        "k_ids": ("batch", "keys"),
        "key_spans": ("batch", 2),
        "query_offset": ("batch",),
        "sinks": ("heads",),
        **TABLES,
    }


def _shifted(call: Call, spans: Spans) -> dict[str, Any]:
    return {"window": call.window.shifted(spans["queries"].start, spans["keys"].start)}


def _reach(call: Call, spans: Spans) -> range:
    """The keys that these queries see, from a tile's start, so a window's parts are alike."""
    p, rows = call.problem, spans["queries"]
    keys = p.band.to_visit(span(rows.start, rows.stop), p.keys)
    return range(keys.start, keys.stop)


def _shares(call: Call, count: int) -> list[Spans]:
    """Ranges of keys with equal work, each with the queries that see it.

    Under a causal mask the early ranges are the shorter. Queries that see nothing go with the
    nearest range.
    """
    p: AttentionProblem = call.problem
    if p.is_banded:
        step = PARTITIONS if p.keys >= 8 * PARTITIONS * count else 1
        cuts = split_by_work(range(p.keys), count, lambda keys: _scores(p, keys), step)
    else:
        cuts = split(range(p.keys), count)
    cuts = [cut for cut in cuts if cut]
    rows = [_seeing(p, cut) for cut in cuts]
    # The first part has the sinks, which count once in every row. A gradient of the bias is
    # written by the parts alone, so they have to cover the hidden scores too.
    rows[0] = range(p.queries if p.has_sinks else rows[0].stop)
    rows[-1] = range(rows[-1].start, p.queries)
    if "dbias" in call.results or not all(rows):
        rows = [range(p.queries)] * len(cuts)
    return [{"queries": queries, "keys": keys} for queries, keys in zip(rows, cuts, strict=True)]


def _seeing(p: AttentionProblem, keys: range) -> range:
    return range(max(0, keys.start - p.high), max(0, min(p.queries, keys.stop - p.low)))


def _scores(p: AttentionProblem, keys: range) -> int:
    """Those of one head that these keys have in the band, and a cost for each row."""
    if not keys or p.low > p.high:
        return 0
    pairs = p.pairs_before(keys.stop) - p.pairs_before(keys.start)
    return pairs + min(ROW_COST, p.keys // 64) * len(_seeing(p, keys))


POSITIONS = Positions(("queries", "keys"), _shifted, _reach, _shares, once=("sinks", "dsinks"))
