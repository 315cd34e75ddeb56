"""What the host tells the kernel, and how both cut up the work. This module imports no NKI."""

from dataclasses import dataclass

from ..attention.cache_records import CacheLayout
from ..matmul.schedule import Stream
from ..spans import Span, even_spans, share, span, whole_tiles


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
        mine = whole_tiles(tokens, cores, core) if self.divide_tokens else span(0, tokens)
        return even_spans(mine, self.x.width)

    def panels(self, heads: list[int], cores: int, core: int) -> list[tuple[int, Span]]:
        """A core's share of the `heads` of q, k and v, as (which of those, some of its heads)."""
        mine = span(0, sum(heads)) if self.divide_tokens else share(sum(heads), cores, core)
        panels = []
        for which, count in enumerate(heads):
            own = span(max(mine.start, 0), min(mine.stop, count))
            most = self.weights[which].width // self.head_dim
            panels += [(which, some) for some in even_spans(own, most, tile=1)]
            mine = mine.shifted(-count)
        return panels
