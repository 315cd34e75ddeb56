"""A checked attention call, and its slices: what launches and mesh shards are cut from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, Spec
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.attention_problem import AttentionProblem, Band

ALL = slice(None)


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """The arguments of `attention` in one form. `bias` and `mask` have four axes, ids two."""

    q: Array
    k: Array
    v: Array
    scale: float
    band: Band
    softcap: float
    bias: Array | None
    mask: Array | None
    q_ids: Array | None
    k_ids: Array | None
    sinks: Array | None
    transpose_v: bool

    @property
    def problem(self) -> AttentionProblem:
        batch, heads, queries, dim = self.q.shape
        _, kv_heads, keys, _ = self.k.shape
        low, high = self.band.bounds(queries, keys)
        return AttentionProblem(
            batch=batch,
            heads=heads,
            kv_heads=kv_heads,
            queries=queries,
            keys=keys,
            dim=dim,
            v_dim=self.v.shape[2 if self.transpose_v else 3],
            dtype=self.q.dtype.name,
            scale=self.scale,
            low=low,
            high=high,
            softcap=self.softcap,
            transpose_v=self.transpose_v,
            bias_shape=None if self.bias is None else tuple(self.bias.shape),
            bias_dtype=None if self.bias is None else self.bias.dtype.name,
            mask_shape=None if self.mask is None else tuple(self.mask.shape),
            has_segments=self.q_ids is not None,
            has_sinks=self.sinks is not None,
        )

    @property
    def mask_bytes(self) -> Array | None:
        """The mask as kernels take it: the same bytes, called uint8."""
        if isinstance(self.mask, Spec):
            return Spec(self.mask.shape, "uint8")
        return self.mask.view(np.uint8) if isinstance(self.mask, np.ndarray) else self.mask

    @property
    def nbytes(self) -> int:
        """The size of all the operands."""
        return sum(array.nbytes for array in self._arrays().values())

    def specs(self) -> "AttentionCall":
        """The same call without its values, so that slicing and reshaping it cost nothing."""
        specs: dict[str, Any] = {name: Spec.of(x) for name, x in self._arrays().items()}
        return replace(self, **specs)

    def part(
        self, batch: slice = ALL, heads: slice = ALL, queries: slice = ALL, keys: slice = ALL
    ) -> "AttentionCall":
        """The call on slices of its four axes, as views.

        `heads` counts query heads, and covers either whole groups or a part of one group. The
        sinks go with every slice of the keys: drop them from all but one before merging.
        """
        group = self.q.shape[1] // self.k.shape[1]
        first, stop, _ = heads.indices(self.q.shape[1])
        kv_heads = slice(first // group, ceil_div(stop, group))
        if kv_heads.stop - kv_heads.start > 1 and (first % group or stop % group):
            raise ValueError(f"heads {first} to {stop} cut across groups of {group}: align them")
        query_start = queries.indices(self.q.shape[2])[0]
        key_start = keys.indices(self.k.shape[2])[0]
        v = self.v[batch, kv_heads]
        return replace(
            self,
            q=self.q[batch, heads, queries],
            k=self.k[batch, kv_heads, keys],
            v=v[:, :, :, keys] if self.transpose_v else v[:, :, keys],
            band=self.band.shifted(query_start, key_start),
            bias=_cut(self.bias, batch, heads, queries, keys),
            mask=_cut(self.mask, batch, heads, queries, keys),
            q_ids=_cut(self.q_ids, batch, queries),
            k_ids=_cut(self.k_ids, batch, keys),
            sinks=_cut(self.sinks, heads),
        )

    def _arrays(self) -> dict[str, Array]:
        return {name: x for name, x in vars(self).items() if hasattr(x, "shape")}


def _cut(array: Array | None, *parts: slice) -> Array | None:
    """Slice each axis, except those of size 1, which broadcast."""
    if array is None:
        return None
    pairs = zip(parts, array.shape, strict=True)
    return array[tuple(part if size > 1 else ALL for part, size in pairs)]
