"""What the backward planner knows of a bias: who shares it, and the bytes that it moves."""

from nki_kernels.core.costs import itemsize
from nki_kernels.kernels.attention.backward_records import BackwardBlocking, BiasSharing
from nki_kernels.ops.attention.problem import AttentionProblem


def shared_axes(problem: AttentionProblem) -> tuple[bool, ...]:
    """Whether a bias is shared by the batch, by the heads, by the queries and by the keys."""
    scores = problem.batch, problem.heads, problem.queries, problem.keys
    return tuple(own < size for own, size in zip(problem.bias_shape or scores, scores, strict=True))


def sharers(problem: AttentionProblem) -> int:
    """The key heads, counted through the batch, that have the same bias."""
    by_batch, by_heads, _, _ = shared_axes(problem)
    return (problem.batch if by_batch else 1) * (problem.kv_heads if by_heads else 1)


def sharing(problem: AttentionProblem, plan: BackwardBlocking, lnc: int) -> BiasSharing:
    if not problem.bias_grad:
        return BiasSharing()
    by_batch, by_heads, by_queries, _ = shared_axes(problem)
    batch_innermost = by_batch and not by_heads and plan.stack == 1
    if plan.split_queries:
        return BiasSharing(batch_innermost, by_heads and not by_queries, 1 + by_queries)
    # The cores take the first and the second half of the key heads, in the order of their walks.
    count, run = problem.batch * problem.kv_heads, sharers(problem)
    is_owned = -(-count // lnc) % run == 0 and (batch_innermost or by_heads or run == 1)
    return BiasSharing(batch_innermost, False, 1 if is_owned or lnc == 1 else 2)


def steps_in_a_row(problem: AttentionProblem, plan: BackwardBlocking) -> int:
    """Those that have the same block of the bias, and so load it once and sum dbias on chip."""
    by_heads = shared_axes(problem)[1]
    heads = min(problem.group if by_heads else 1, plan.resident)
    query_blocks = problem.group * -(-problem.queries // plan.query_block)
    if min(plan.resident, query_blocks) > heads:
        return heads
    is_one_step = by_heads and problem.queries <= plan.query_block and problem.keys <= plan.block
    return heads * (sharers(problem) if is_one_step else min(plan.together, sharers(problem)))


def bytes_moved(problem: AttentionProblem, plan: BackwardBlocking, lnc: int, scores: int) -> float:
    """Of the bias and its gradient, for a key head whose steps have so many `scores` on a core."""
    if problem.bias_dtype is None:
        return 0.0
    by_batch, by_heads, by_queries, by_keys = shared_axes(problem)
    size, runs = itemsize(problem.bias_dtype), scores / steps_in_a_row(problem, plan)
    loaded = 0.0 if by_keys else size * runs / (4 if by_queries else 1)
    if not problem.bias_grad or by_queries or by_keys:
        return loaded
    copies = sharing(problem, plan, lnc).copies
    terms = max((problem.batch if by_batch else 1) * (problem.heads if by_heads else 1) / copies, 1)
    stored = problem.group * problem.queries * problem.keys / plan.cores / terms
    return loaded + 8 * max(runs - scores / terms, 0) + stored * (size if copies == 1 else 4)
