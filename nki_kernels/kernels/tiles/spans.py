"""Spans of an axis, and this core's share of one."""

import nki.language as nl

from ..spans import BANK, TILE, Span, ceil_div, share, span, spans

__all__ = ["BANK", "TILE", "Span", "ceil_div", "core_share", "share", "span", "spans"]


def core_share(count: int) -> Span:
    """This core's part of `count` things. It is empty on the second core if there is only one."""
    return share(count, nl.num_programs(0), nl.program_id(0))
