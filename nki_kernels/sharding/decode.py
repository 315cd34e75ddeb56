"""Decoding over batch, heads and the keys of the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, Spec
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.sharding.describe import layout_to_run
from nki_kernels.sharding.execute import Arrays, execute
from nki_kernels.sharding.heads import attention_shards, by_whole_heads
from nki_kernels.sharding.layout import Layout, Shard, Tensor
from nki_kernels.sharding.merge import merge_named_attention
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.partition import split
from nki_kernels.sharding.planner import whole_tiles


@dataclass(frozen=True)
class ShardedDecode:
    """The shapes of a decoding step. With a paged cache, the dimension "keys" counts pages."""

    operands: tuple[tuple[str, Spec], ...]
    filled: int
    """The devices share this many of the keys evenly; the last also takes the rest."""
    op = "decode_attention"

    @property
    def compute_dtype(self) -> str:
        return dict(self.operands)["q"].dtype.name

    def layout(self, mesh: Mesh) -> Layout:
        specs = dict(self.operands)
        paged = "block_table" in specs
        # Any page may belong to any sequence, so a paged cache is cut by heads alone.
        cache = (None, "kv_heads", None, None) if paged else ("batch", "kv_heads", "keys", None)
        rows = ("batch", "heads", None)
        axes = {
            "q": (*rows, None),
            "k_cache": cache,
            "v_cache": cache,
            "lengths": ("batch",),
            "block_table": ("batch", "keys"),
            "sinks": ("heads",),
        }
        q, v = specs["q"], specs["v_cache"]
        cuts = split(range(self.filled), mesh.keys)
        last = min(self.filled, mesh.keys) - 1
        cuts[last] = range(cuts[last].start, _capacity(specs))
        by_keys = [{"keys": cut} for cut in cuts]
        shards = attention_shards(mesh, q.shape[0], q.shape[1], v.shape[1], by_keys)
        return Layout(
            self.op,
            mesh,
            operands={name: Tensor.of(spec, axes[name]) for name, spec in specs.items()},
            results={
                "out": Tensor.of(Spec((*q.shape[:3], v.shape[3]), q.dtype), axes["q"]),
                "lse": Tensor.of(Spec(q.shape[:3], "float32"), rows),
            },
            shards=shards,
            merged_with={"out": "lse"},
            round_along=by_whole_heads(shards),
        )

    def flops(self, shard: Shard) -> float:
        specs = dict(self.operands)
        batch, heads, kv_heads, keys = (
            len(shard.spans[name]) for name in ("batch", "heads", "kv_heads", "keys")
        )
        rows = whole_tiles(heads // kv_heads * specs["q"].shape[2])
        depth = specs["q"].shape[3] + specs["v_cache"].shape[3]
        return 2.0 * batch * kv_heads * rows * keys * _keys_in_one(specs) * depth


def sharded_decode(
    plain: Callable[..., tuple[Array, Array]],
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Array,
    mesh: Mesh | int,
    **options: Any,
) -> tuple[Array, Array]:
    """`plain(q, k_cache, v_cache, lengths, **options)` on a mesh: the output and its lse."""
    operands = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    operands |= {n: options[n] for n in ("block_table", "sinks") if options[n] is not None}
    layout = None
    if all(array.size for array in operands.values()):
        specs = tuple((name, Spec.of(array)) for name, array in operands.items())
        layout = layout_to_run(ShardedDecode(specs, _filled(operands)), mesh)
    if layout is None:
        return plain(q, k_cache, v_cache, lengths, **options)

    def run_shard(shard: Shard, cut: Arrays) -> Arrays:
        first_key = shard.spans["keys"].start * _keys_in_one(operands)
        arguments = options | {"sinks": None} | cut
        out, lse = plain(**arguments, first_key=first_key, partial=bool(layout.partials))
        return {"out": out, "lse": lse}

    whole = execute(layout, operands, run_shard, merge_named_attention(q.dtype))
    return whole["out"], whole["lse"]


def _keys_in_one(operands: Arrays) -> int:
    """The keys in one step along the dimension "keys": a page, or a single key."""
    return operands["k_cache"].shape[2] if "block_table" in operands else 1


def _capacity(operands: Arrays) -> int:
    paged = "block_table" in operands
    return operands["block_table"].shape[1] if paged else operands["k_cache"].shape[2]


def _filled(operands: Arrays) -> int:
    """How far the longest sequence reaches, to a power of two so that few shapes are compiled."""
    lengths = operands["lengths"]
    if not isinstance(lengths, np.ndarray):
        return _capacity(operands)
    reach = ceil_div(whole_tiles(max(1, int(lengths.max()))), _keys_in_one(operands))
    return min(_capacity(operands), 1 << (reach - 1).bit_length())
