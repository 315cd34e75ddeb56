"""The gradients of attention within each of several sequences, whose tokens lie end to end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .attention_backward import attention_backward, attention_backward_tolerance
from .rounding import Bounds, sum_error, with_rounding


class Gradients(NamedTuple):
    """`dsinks` is None where there are no sinks."""

    dq: Any
    dk: Any
    dv: Any
    dsinks: Any


def varlen_attention_backward(*arrays: Any, **options: Any) -> Gradients:
    """In float64, with the arguments of the op. `out` and `lse` are as in `attention_backward`."""
    return _by_sequence(attention_backward, *arrays, **options)


def varlen_attention_backward_tolerance(
    *arrays: Any, chip_errors: bool = True, **options: Any
) -> Gradients:
    """That of `attention_backward` on the same sequence, which doesn't renormalize."""
    *bounds, dsinks = _by_sequence(
        attention_backward_tolerance, *arrays, chip_errors=chip_errors, **options
    )
    if dsinks is not None:  # The sequences' terms are added up, and rounded once more.
        exact = varlen_attention_backward(*arrays, **options).dsinks
        dtype = options.get("grad_dtype") or getattr(options["sinks"], "dtype", np.float32)
        dsinks = with_rounding(dsinks + sum_error(len(bounds[0]), 0, exact), exact, dtype)
    return Gradients(*(None if x is None else x.view(Bounds) for x in (*bounds, dsinks)))


def _by_sequence(
    function: Callable[..., Any],
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray | None,
    lse: np.ndarray | None,
    d_out: np.ndarray,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    d_lse: Any = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    **options: Any,
) -> Gradients:
    """The rows after the last sequence count for nothing."""

    def dense(x: np.ndarray | None, tokens: slice) -> Any:
        if x is None:
            return None
        return x[None, :, tokens] if x.ndim == 2 else x[tokens].swapaxes(0, 1)[None]

    cu_q, cu_k = (np.asarray(x).tolist() for x in (cu_seqlens_q, cu_seqlens_k))
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    dsinks = None if options.get("sinks") is None else np.zeros(q.shape[1])
    for sequence in np.flatnonzero(np.diff(cu_q)).tolist():
        rows, keys = (slice(*cu[sequence : sequence + 2]) for cu in (cu_q, cu_k))
        found = function(
            *map(dense, (q, k, v, out, lse, d_out), (rows, keys, keys, rows, rows, rows)),
            d_lse=dense(d_lse, rows),
            origin=(rows.start, keys.start),
            renormalize=False,
            **options,
        )
        dq[rows], dk[keys], dv[keys] = (x[0].swapaxes(0, 1) for x in found[:3])
        if dsinks is not None:
            dsinks += found.dsinks
    return Gradients(dq, dk, dv, dsinks)
