"""What the descriptions of the forward and the backward pass on packed sequences share."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Spec
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Call
from nki_kernels.kernels.attention.varlen_entries import Lengths
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import cache, varlen_launch
from nki_kernels.ops.attention.varlen_plan import VarlenProblem

RESULTS: Axes = {"out": ("queries", "heads", "v_dim"), "lse": ("heads", "queries")}
FEWEST_SEQUENCES = 64


def bucketed(call: Call) -> Call:
    """Filled up with empty sequences to one of a few counts, so that batches share a kernel."""
    sequences = max(call.cu_seqlens_q.shape[0] - 1, FEWEST_SEQUENCES)
    shape, names = ((1 << (sequences - 1).bit_length()) + 1,), ("cu_seqlens_q", "cu_seqlens_k")
    return call.given(**{name: cache.padded(call.arguments[name], shape) for name in names})


def problem(call: Call) -> VarlenProblem:
    keys = call.k.shape[0] if call.block_table is None else call.max_seqlen_k
    longest = max(call.max_seqlen_q, 1), call.max_seqlen_k
    return varlen_launch.problem_of(
        call, (1, call.q.shape[0], keys), longest, (call.left, call.right)
    )


def lengths_of(call: Call) -> Lengths:
    given = call.cu_seqlens_q, call.cu_seqlens_k
    cu_q, cu_k = (_even(call)[n] if isinstance(x, Spec) else x for n, x in enumerate(given))
    return Lengths(cu_q[None], cu_k[None], None, None, None, None, call.block_table is not None)


def pairs_and_keys(call: Call) -> tuple[int, int]:
    """The scores of a head that lie in the band, and the keys that are in use."""
    given = call.cu_seqlens_q, call.cu_seqlens_k
    bounds: tuple[Any, Any] = given if varlen_launch.can_read(*given) else _even(call)
    queries, keys = (np.diff(x).astype(np.int64) for x in bounds)
    each = np.repeat(keys, queries)
    own = np.arange(len(each)) + np.repeat(keys - bounds[0][1:], queries)
    left, right = (2**32 if side is None else min(side, 2**32) for side in (call.left, call.right))
    pairs = int(((own + right + 1).clip(0, each) - (own - left).clip(0, each)).sum())
    used = int(np.minimum(keys, queries + left)[queries > 0].sum())
    return pairs, used


def _even(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """What stands for lengths that have no values: as few sequences as their bounds allow."""
    count, keys = np.arange(call.cu_seqlens_q.shape[0]), call.max_seqlen_k
    tokens = call.q.shape[0]
    each = min(call.max_seqlen_q, max(keys, ceil_div(tokens, count[-1] or 1)))
    cu_q = (count * each).clip(max=tokens)
    cu_k = (count * keys).clip(max=call.k.shape[0] if call.block_table is None else 2**31 - 1)
    return cu_q.astype(np.int32), cu_k.astype(np.int32)
