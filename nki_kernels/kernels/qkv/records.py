"""What the host tells the kernel, and how both cut up the work. This module imports no NKI."""

from dataclasses import dataclass

from ..attention.cache_records import CacheLayout
from ..matmul.schedule import Stream
from ..spans import TILE, Span, ceil_div, share, span


@dataclass(frozen=True)
class QkvPlan:
    x: Stream
    """Its width is the most tokens of a block, and its depth that of every chunk."""
    weights: tuple[Stream, ...]
    """Of wq, wk and wv. A width is the most columns of a block, which are whole heads."""
    head_dim: int
    divide_tokens: bool
    """Whether the two cores divide the tokens, and not the heads."""
    eps: float
    norm_offset: float
    interleaved: bool
    out_layout: str
    save: bool
    """Whether q and k are also stored as they are before their heads' norm."""
    cache: CacheLayout | None = None

    def token_blocks(self, tokens: int, cores: int, core: int) -> list[Span]:
        """A core's tokens, in blocks of whole tiles and of about one size."""
        mine = span(0, ceil_div(tokens, TILE))
        if self.divide_tokens:
            mine = share(mine.size, cores, core)
        blocks = _evenly(mine, ceil_div(self.x.width, TILE))
        return [span(tiles.start * TILE, min(tiles.stop * TILE, tokens)) for tiles in blocks]

    def panels(self, heads: list[int], cores: int, core: int) -> list[tuple[int, Span]]:
        """A core's share of the `heads` of q, k and v, as (which of those, some of its heads)."""
        mine = span(0, sum(heads)) if self.divide_tokens else share(sum(heads), cores, core)
        panels = []
        for which, count in enumerate(heads):
            own = span(max(mine.start, 0), min(mine.stop, count))
            panels += [
                (which, some) for some in _evenly(own, self.weights[which].width // self.head_dim)
            ]
            mine = mine.shifted(-count)
        return panels


def _evenly(whole: Span, most: int) -> list[Span]:
    count = ceil_div(whole.size, most)
    return [share(whole.size, count, index).shifted(whole.start) for index in range(count)]
