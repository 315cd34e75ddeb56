"""Run-time loops that tell a profile what to assume. One of a single iteration is NKI's `if`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import nki.isa as nisa
import nki.language as nl


def rarely(flag: nl.NkiTensor, action: Callable[..., None], what: str) -> None:
    """Call `action` if a (1, 1) int32 tile holds 1. The cores of a pair must have the same flag."""

    def body(_: object) -> None:
        action()

    # `nk.profile` can't see the flag. This has it assume the usual case, and say `what` it omits.
    body.rarely = what  # type: ignore[attr-defined]
    count = nisa.register_alloc()
    nisa.register_load(count, flag)
    nl.fori_loop(0, count, body)


def repeat(count: Any, body: Callable[[Any], None], assumed: int, case: str) -> None:
    """A run-time loop. A profile that can't know its `count` takes that `assumed` in a `case`."""

    def marked(index: Any) -> None:
        body(index)

    marked.assumed = assumed, case  # type: ignore[attr-defined]
    nl.fori_loop(0, count, marked)
