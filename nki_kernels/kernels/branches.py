"""NKI's `if`: a run-time loop of one iteration or none."""

from __future__ import annotations

from collections.abc import Callable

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
