"""transformers' caches, written in place.

A dynamic cache joins its keys to the new ones at every step, and a static one with a window shifts
them all. The layers here keep the interface, and leave the old keys where they are.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from nki_kernels.torch.cache import append_kv
from nki_kernels.torch.models.buckets import bucket
from nki_kernels.torch.tensors import FLOATS


class Place(NamedTuple):
    """Where the keys or values that a cache returns lie. They carry it as `nki_place`."""

    store: Tensor
    start: int = 0
    turn: int = 0
    """In a ring, the slot of the oldest key."""


class Room(NamedTuple):
    """Where a step's keys and values go."""

    keys: Tensor
    values: Tensor
    slot: int | Tensor

    @property
    def positions(self) -> list[int] | Tensor:
        batch = len(self.keys)
        return self.slot.expand(batch) if isinstance(self.slot, Tensor) else [self.slot] * batch


@dataclass
class _Stores:
    keys: Tensor
    values: Tensor
    end: int
    shown: tuple[Tensor, ...] = ()
    """The layer's `keys` and `values` while they are views of these. Anyone may replace them."""


class GrowingLayer(cache_utils.DynamicLayer):
    """`keys` and `values` are views of longer tensors, which move only when they are full."""

    keys: Any
    values: Any
    _stores: _Stores | None = None

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if not v.numel() or not self.takes(k, v):
            self._stores = None
            return super().update(k, v, *args, **kwargs)
        room = self.room(k, v, k.shape[2])
        append_kv(room.keys, room.values, k, v, room.positions)
        return self.advance(k, v)

    def takes(self, k: Tensor, v: Tensor) -> bool:
        """Whether a kernel can write these. Under autocast, their dtypes may differ."""
        if not _writes_in_place() or k.ndim != 4 or k.shape[:3] != v.shape[:3]:
            return False
        held = (self.keys, self.values) if self.is_initialized else ()
        return k.dtype in FLOATS and all(x.dtype == k.dtype for x in (v, *held))

    def room(self, k: Tensor, v: Tensor, count: int) -> Room:
        """For `count` more tokens, like those of k and v."""
        if not self.is_initialized:
            self.lazy_initialization(k, v)
        held, stores = self._held, self._own_stores()
        size = bucket(held + count + 1)
        if stores is None or not stores.end + count <= stores.keys.shape[2] <= 4 * size:
            size = bucket(2 * held + count) if self.is_sliding and held else size
            made = [x.new_zeros((*x.shape[:2], size, x.shape[3])) for x in (k, v)]
            for store, old in zip(made, (self.keys, self.values) if held else (), strict=False):
                store[:, :, :held] = old
            stores = self._stores = _Stores(made[0], made[1], held)
        return Room(stores.keys, stores.values, stores.end)

    def advance(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Count these tokens, which have been written. Gives all that they attend to."""
        assert self._stores is not None
        held, count = self._held, k.shape[2]
        self._stores.end += count
        kept, seen = self._counted(held, count)
        self._show(kept)
        if not held:
            return k, v
        (k, v), start = self._last(seen), self._stores.end - seen
        return _placed(k, self._stores.keys, start), _placed(v, self._stores.values, start)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        stores, before = self._own_stores(), self.get_seq_length()
        super().crop(*args, **kwargs)
        if stores is not None:
            stores.end -= before - self.get_seq_length()
            self._show(self._held)
            if _is_lent(stores.keys) or _is_lent(stores.values):
                self._stores = None  # The next tokens would overwrite what somebody still reads.

    def reorder_cache(self, beam_idx: Any) -> None:
        stores = self._own_stores()
        if stores is None:
            return super().reorder_cache(beam_idx)
        rows = beam_idx.to(stores.keys.device)
        self._stores = _Stores(stores.keys[rows], stores.values[rows], stores.end)
        self._show(self._held)

    def reset(self) -> None:
        super().reset()
        self._stores = None

    @property
    def _held(self) -> int:
        return self.keys.shape[2] if self.is_initialized and self.keys.numel() else 0

    def _counted(self, held: int, count: int) -> tuple[int, int]:
        """How many keys the layer keeps after this step, and how many the step attends to."""
        return held + count, held + count

    def _own_stores(self) -> _Stores | None:
        stores = self._stores
        if stores is None or list(map(id, stores.shown)) != [id(self.keys), id(self.values)]:
            return None
        frozen = stores.keys.is_inference() and not torch.is_inference_mode_enabled()
        return None if frozen else stores

    def _show(self, count: int) -> None:
        assert self._stores is not None
        self.keys, self.values = self._stores.shown = self._last(count)

    def _last(self, count: int) -> tuple[Tensor, Tensor]:
        assert self._stores is not None
        start, end = self._stores.end - count, self._stores.end
        return self._stores.keys[:, :, start:end], self._stores.values[:, :, start:end]


class GrowingWindowLayer(GrowingLayer, cache_utils.DynamicSlidingWindowLayer):  # type: ignore[misc]
    """The same with a sliding window, which moves back to the start when it reaches the end."""

    def _counted(self, held: int, count: int) -> tuple[int, int]:
        self.cumulative_length += count
        every, reach = held + count, self.sliding_window - 1
        kept = every if getattr(self, "record_past", False) else min(every, reach)
        return kept, min(every, reach + count)


class RingLayer(cache_utils.StaticSlidingWindowLayer):
    """Once its window is full, a token takes the slot of the oldest one."""

    keys: Any
    values: Any
    turn = 0

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.turn:
            for store in (self.keys, self.values):
                store.copy_(store.roll(-self.turn, dims=2))
            self.turn = 0
        k, v = super().update(*args, **kwargs)
        return (_placed(k[:], k), _placed(v[:], v)) if k is self.keys else (k, v)

    def advance(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.cumulative_length_int += 1
        self.turn = (self.turn + 1) % self.max_cache_len
        k, v = (_placed(x[:], x, turn=self.turn) for x in (self.keys, self.values))
        return k, v

    def reset(self) -> None:
        super().reset()
        self.turn = 0


_IN_PLACE: dict[type, type] = {
    cache_utils.DynamicLayer: GrowingLayer,
    cache_utils.DynamicSlidingWindowLayer: GrowingWindowLayer,
    cache_utils.StaticSlidingWindowLayer: RingLayer,
}


def _placed(view: Tensor, store: Tensor, start: int = 0, turn: int = 0) -> Tensor:
    view.nki_place = Place(store, start, turn)  # type: ignore[attr-defined]
    return view


def _is_lent(store: Tensor) -> bool:
    """Whether it has users beside itself, the layer's view, and the storage that counts them."""
    return torch._C._storage_Use_Count(store.untyped_storage()._cdata) > 3


def _writes_in_place() -> bool:
    """Autograd needs the old tensors as they were, and a graph has its own shapes anyway."""
    return not torch.is_grad_enabled() and not torch.compiler.is_compiling()


def adopt(cache: Any) -> None:
    """Have the layers of this cache write in place, if they are transformers' plain ones."""
    cache = getattr(cache, "self_attention_cache", cache)
    if torch.compiler.is_compiling() or not isinstance(cache, cache_utils.Cache):
        return
    if not getattr(cache, "offloading", False):
        for layer in cache.layers:
            layer.__class__ = _IN_PLACE.get(type(layer), type(layer))
        if cache.layer_class_to_replicate is cache_utils.DynamicLayer:
            cache.layer_class_to_replicate = GrowingLayer


def room_in(cache: Any, index: int, like: Tensor, count: int, may_turn: bool) -> Room | None:
    """Where a kernel may write a layer's next keys and values, or None to call `cache.update`.

    `like` is shaped as they are, without tokens. `may_turn` says that their order is free.
    """
    plain = type(cache) in (cache_utils.DynamicCache, cache_utils.StaticCache)
    if not plain or cache.offloading or torch.is_grad_enabled() or not count * len(like):
        return None
    adopt(cache)
    while cache.layer_class_to_replicate and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer: Any = cache.layers[index]
    if isinstance(layer, GrowingLayer):
        return layer.room(like, like, count) if layer.takes(like, like) else None
    if type(layer) not in (cache_utils.StaticLayer, RingLayer):
        return None
    if not layer.is_initialized:
        layer.lazy_initialization(like, like)
    if layer.keys.dtype != like.dtype:
        return None
    if not isinstance(layer, RingLayer):
        return Room(layer.keys, layer.values, layer.cumulative_length)
    turns = may_turn and count == 1 and layer.cumulative_length_int >= layer.max_cache_len
    return Room(layer.keys, layer.values, layer.turn) if turns else None


def advance(cache: Any, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """As `cache.update`, for tokens that have been written to their room."""
    layer: Any = cache.layers[index]
    if hasattr(layer, "advance"):
        return layer.advance(k, v)
    layer.cumulative_length.add_(k.shape[2])
    return layer.keys, layer.values
