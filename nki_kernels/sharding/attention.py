"""Attention and its gradients over batch, heads and keys.

A device gets one range of the keys, and the queries that can see them. The ranges hold equal
work and not equal numbers of keys, so under a causal mask the early ones are the shorter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from nki_kernels.arrays import Array, Spec
from nki_kernels.chips import PARTITIONS
from nki_kernels.plan.attention_call import AttentionCall
from nki_kernels.plan.attention_problem import AttentionProblem
from nki_kernels.sharding.describe import layout_to_run
from nki_kernels.sharding.execute import Arrays, execute
from nki_kernels.sharding.heads import attention_shards, by_whole_heads
from nki_kernels.sharding.layout import Layout, Shard, Tensor
from nki_kernels.sharding.merge import merge_named_attention, sum_partials
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.partition import split, split_by_work

ROW_COST = 256
"""Loading a query and storing its float32 row take about as long as this many of its scores."""

_ROWS = ("batch", "heads", "queries")
_AXES: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("q", "out", "d_out", "dq", "row_sums"), (*_ROWS, None)),
    **dict.fromkeys(("k", "v", "dk", "dv"), ("batch", "kv_heads", "keys", None)),
    **dict.fromkeys(("bias", "mask", "dbias"), (*_ROWS, "keys")),
    **dict.fromkeys(("lse", "d_lse"), _ROWS),
    **dict.fromkeys(("sinks", "dsinks"), ("heads",)),
    "q_ids": ("batch", "queries"),
    "k_ids": ("batch", "keys"),
}
_CALL_ARRAYS = ("q", "k", "v", "bias", "mask", "q_ids", "k_ids", "sinks")


@dataclass(frozen=True)
class ShardedAttention:
    """The shapes of a forward or a backward pass."""

    op: str
    problem: AttentionProblem
    operands: tuple[tuple[str, Spec], ...]
    results: tuple[tuple[str, Spec], ...]

    @property
    def compute_dtype(self) -> str:
        return self.problem.dtype

    def layout(self, mesh: Mesh) -> Layout:
        p = self.problem
        shards = attention_shards(mesh, p.batch, p.heads, p.kv_heads, self._by_keys(mesh.keys))
        return Layout(
            self.op,
            mesh,
            operands={name: self._tensor(name, spec) for name, spec in self.operands},
            results={name: self._tensor(name, spec) for name, spec in self.results},
            shards=shards,
            merged_with={"out": "lse"} if self.op == "attention" else {},
            round_along=by_whole_heads(shards),
        )

    def flops(self, shard: Shard) -> float:
        heads = len(shard.spans["batch"]) * len(shard.spans["heads"])
        matmuls = 1.0 if self.op == "attention" else 2.5
        depth = self.problem.dim + self.problem.v_dim
        return 2 * matmuls * depth * heads * self._work(shard.spans["keys"])

    def _tensor(self, name: str, spec: Spec) -> Tensor:
        if name in ("v", "dv") and self.problem.transpose_v:
            return Tensor.of(spec, ("batch", "kv_heads", None, "keys"))
        return Tensor.of(spec, _AXES["row_sums" if name == "lse" and spec.ndim == 4 else name])

    def _by_keys(self, parts: int) -> list[dict[str, range]]:
        """The keys and queries of each part. Those that see nothing go with the nearest part."""
        p = self.problem
        keys, queries = range(p.keys), range(p.queries)
        if p.low <= 1 - p.queries and p.high >= p.keys - 1:
            cuts = split(keys, parts)
        else:
            step = PARTITIONS if p.keys >= 8 * PARTITIONS * parts else 1
            cuts = split_by_work(keys, parts, self._work, step)
        cuts = [cut for cut in cuts if cut]
        rows = [self._seeing(cut) for cut in cuts]
        # The first part has the sinks, which count once in every row. A gradient of the bias is
        # written by the parts alone, so they have to cover the hidden scores too.
        rows[0] = range(p.queries if p.has_sinks else rows[0].stop)
        rows[-1] = range(rows[-1].start, p.queries)
        if "dbias" in dict(self.results) or not all(rows):
            rows = [queries] * len(cuts)
        idle = [{"queries": range(0), "keys": range(0)}] * (parts - len(cuts))
        return [{"queries": r, "keys": cut} for r, cut in zip(rows, cuts, strict=True)] + idle

    def _seeing(self, keys: range) -> range:
        """The queries that see any of these keys."""
        p = self.problem
        return range(max(0, keys.start - p.high), max(0, min(p.queries, keys.stop - p.low)))

    def _work(self, keys: range) -> int:
        """The scores of one head that these keys have in the band, and a cost for each row."""
        p = self.problem
        if not keys or p.low > p.high:
            return 0

        def up_to(diagonal: int) -> int:
            """The pairs with j - i <= diagonal: two areas under a ramp that levels off."""
            first = diagonal - keys.start
            return _ramp(first + p.queries, len(keys)) - _ramp(first, len(keys))

        row_cost = min(ROW_COST, p.keys // 64)
        return up_to(p.high) - up_to(p.low - 1) + row_cost * len(self._seeing(keys))


def _ramp(count: int, ceiling: int) -> int:
    """The sum of min(step, ceiling) for step from 1 to `count`."""
    rising = max(0, min(count, ceiling))
    return rising * (rising + 1) // 2 + max(0, count - ceiling) * ceiling


def sharded_attention(
    plain: Callable[..., tuple[Array, Array]],
    call: AttentionCall,
    mesh: Mesh | int,
    out_dtype: str | None = None,
) -> tuple[Array, Array]:
    """`plain(call, out_dtype=out_dtype)` on a mesh: the output and its log-sum-exp."""
    rows, out_dtype = call.q.shape[:3], out_dtype or call.problem.dtype
    results = {"out": Spec((*rows, call.problem.v_dim), out_dtype), "lse": Spec(rows, "float32")}
    operands = _present({name: getattr(call, name) for name in _CALL_ARRAYS})
    layout = _layout("attention", call, operands, results, mesh)
    if layout is None:
        return plain(call, out_dtype=out_dtype)
    form = ("float32", "row_stats") if layout.partials else (out_dtype, "lse")

    def run_shard(shard: Shard, cut: Arrays) -> Arrays:
        out, lse = plain(_part(call, shard, cut), out_dtype=form[0], statistics=form[1])
        return {"out": out, "lse": lse}

    whole = execute(layout, operands, run_shard, merge_named_attention(out_dtype))
    return whole["out"], whole["lse"]


def sharded_attention_backward(
    plain: Callable[..., Any],
    call: AttentionCall,
    mesh: Mesh | int,
    *,
    grad_dtype: str | None,
    bias_grad: bool,
    **saved: Array | None,
) -> dict[str, Array | None]:
    """The fields of `plain(call, grad_dtype=grad_dtype, **saved)`, computed on a mesh.

    `saved` holds out, lse, d_out, d_lse and row_sums.
    """
    operands = _present({name: getattr(call, name) for name in _CALL_ARRAYS} | saved)
    wanted = [n for n in ("q", "k", "v", "sinks", *["bias"] * bias_grad) if n in operands]
    results = {f"d{n}": Spec(operands[n].shape, grad_dtype or operands[n].dtype) for n in wanted}
    layout = _layout("attention_backward", call, operands, results, mesh)
    if layout is None:
        return plain(call, grad_dtype=grad_dtype, **saved)._asdict()
    run = partial(plain, grad_dtype=grad_dtype, unrounded=layout.partials)

    def run_shard(shard: Shard, cut: Arrays) -> Arrays:
        rows = {name: cut.get(name) for name in saved}
        return run(_part(call, shard, cut), **rows)._asdict()

    def run_merge(partials: dict[str, list[Array]], cut: Arrays) -> Arrays:
        return {n: sum_partials(parts, out_dtype=results[n].dtype) for n, parts in partials.items()}

    return {"dbias": None, "dsinks": None} | execute(layout, operands, run_shard, run_merge)


def sharded_row_sums(
    plain: Callable[..., Array], call: AttentionCall, mesh: Mesh | int, **saved: Array | None
) -> Array:
    """`plain(call, **saved)` on a mesh: the sums over keys that renormalize the backward pass.

    `saved` holds lse and d_out. There is one sum a row, or with d_out two.
    """
    operands = _present({name: getattr(call, name) for name in _CALL_ARRAYS} | saved)
    sums = Spec((*call.q.shape[:3], 1 + ("d_out" in operands)), "float32")
    layout = _layout("attention_backward", call, operands, {"row_sums": sums}, mesh)
    if layout is None:
        return plain(call, **saved)

    def run_shard(shard: Shard, cut: Arrays) -> Arrays:
        return {"row_sums": plain(_part(call, shard, cut), **{n: cut.get(n) for n in saved})}

    def run_merge(partials: dict[str, list[Array]], cut: Arrays) -> Arrays:
        return {"row_sums": sum_partials(partials["row_sums"])}

    return execute(layout, operands, run_shard, run_merge)["row_sums"]


def _present(arrays: dict[str, Array | None]) -> Arrays:
    return {name: array for name, array in arrays.items() if array is not None}


def _layout(
    op: str, call: AttentionCall, operands: Arrays, results: Arrays, mesh: Mesh | int
) -> Layout | None:
    if not (call.q.size and call.k.size):
        return None
    specs = tuple((name, Spec.of(array)) for name, array in operands.items())
    return layout_to_run(ShardedAttention(op, call.problem, specs, tuple(results.items())), mesh)


def _part(call: AttentionCall, shard: Shard, cut: Arrays) -> AttentionCall:
    band = call.band.shifted(shard.spans["queries"].start, shard.spans["keys"].start)
    arrays: dict[str, Any] = {name: cut.get(name) for name in _CALL_ARRAYS}
    return replace(call, band=band, **arrays)
