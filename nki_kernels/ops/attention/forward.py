"""`nk.attention`, and its description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.op import Call, Op, Planner, Work
from nki_kernels.ops.attention import cases, description, forward_plan, skipping
from nki_kernels.ops.attention.backward import ATTENTION_BACKWARD
from nki_kernels.ops.attention.dropout import TABLES
from nki_kernels.ops.attention.forward_plan import AttentionPlan
from nki_kernels.ops.attention.merge import LOG_SUM_EXP, row_results
from nki_kernels.ops.attention.options import check_attention, without_repeats
from nki_kernels.ops.attention.problem import AttentionProblem, Band
from nki_kernels.ops.attention.spans import check_spans
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | Band | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    sorted_segments: bool = False,
    key_spans: Array | None = None,
    query_offset: int | Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    transpose_v: bool = False,
    out_layout: str = "HND",
    return_lse: bool = False,
    out_dtype: Any = None,
    plan: AttentionPlan | dict[str, int] | None = None,
    mesh: Mesh | int | None = None,
) -> Any:
    """softmax(scores) @ v, where the scores are q @ k.T scaled, capped, biased and then masked.

    Args:
        q: (batch, heads, queries, dim) in bfloat16, float16 or float32, with dim from 1 to 576.
        k: (batch, kv_heads, keys, dim). Each key head serves heads / kv_heads query heads in a row.
        v: (batch, kv_heads, keys, v_dim), or (batch, kv_heads, v_dim, keys) with `transpose_v`.
        scale: multiplies q . k. The default is dim ** -0.5.
        causal: hides the keys after a query's own. The last query's own key is the last key.
        window: w keeps a query's own key and the w - 1 before it. (left, right) keeps that many
            before and after it, and None on a side keeps all.
        softcap: c turns a score s into c * tanh(s / c).
        bias: added to the scores. It broadcasts to (batch, heads, queries, keys).
        mask: boolean, and True keeps. It broadcasts like `bias`.
        segment_ids: integers (batch, length), or a tuple (query_ids, key_ids). A query sees only
            the keys with its own id.
        sorted_segments: promises that the ids never fall along a row, so that the kernel can skip
            what they hide even if the host can't read them.
        key_spans: integers (batch, 2): each row's first key and its end. The others are hidden.
        query_offset: the first query's own key, if not keys - queries: a number, or one a row.
        sinks: (heads,) scores that join the denominator and have no value.
        dropout: the probability that a weight is zeroed. The others are divided by 1 - dropout.
        seed: chooses those weights. `attention_backward` needs the same. None takes a new one.
        out_layout: "NHD" gives (batch, queries, heads, v_dim), which a linear layer takes flat.
        return_lse: also return the log of each denominator, float32 (batch, heads, queries).
        out_dtype: the output's dtype, if not q's.
        plan: an `AttentionPlan`, or a dict, with the fields to pin.
        mesh: devices to share the work, over "batch", "heads" and "keys".

    Returns:
        (batch, heads, queries, v_dim), or that and lse. A row with no key has zeros, and an lse of
        -inf or of its sink.
    """
    results = run_on(mesh, skipping.chosen(_call(locals()), mesh))
    return (results["out"], results["lse"]) if return_lse else results["out"]


def partial_attention(q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, Array]:
    """Over some of the keys, for `merge_attention`: a float32 output, and rows' max and sum."""
    results = run_on(None, LOG_SUM_EXP.partial(_call({"q": q, "k": k, "v": v} | options), ()))
    return results["out"], results["lse"]


def _call(given: Mapping[str, Any]) -> Call:
    arguments = check_attention(given)
    arguments |= check_spans(given, arguments)
    out_dtype = arguments["q"].dtype if given.get("out_dtype") is None else given["out_dtype"]
    dtypes = {"out": checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)}
    if checks.flag("return_lse", given.get("return_lse", False)):
        dtypes["lse"] = "float32"
    arguments |= {"bias": without_repeats(arguments["bias"]), "row_stats": False}
    return Call(ATTENTION, arguments, dtypes, checks.plan(given.get("plan"), AttentionPlan))


def _simplified(call: Call) -> Call:
    """Merge an axis of q into the next, if no option tells them apart and that takes no copy."""
    if call.problem.keys == 0:
        call = _with_a_hidden_key(call)
    problem = call.problem
    if forward_plan.is_too_large_to_guard(problem, call.pins):
        call = replace(call, pins=replace(call.pins, exact=True))
    shapes = [x.shape for x in (call.bias, call.mask) if x is not None]
    if call.out_layout == "NHD" and 1 in (problem.heads, problem.queries):
        call = call.given(out_layout="HND")
    is_strided = call.out_layout == "NHD" or any(
        forward_plan.by_token(x)[1] for x in (call.q, call.k, call.v)
    )
    if is_strided or call.sinks is not None or any(shape[1] > 1 for shape in shapes):
        return call
    shapes += [x.shape for x in (call.q_ids, call.k_ids) if x is not None]
    if problem.batch > 1 and all(shape[0] == 1 for shape in shapes):
        # Short heads are loaded several at a time, and now from any batch entries.
        arrays = {name: call.arguments[name] for name in (*"qkv", *["seed"] * problem.drops)}
        call = call.given(**{name: x.reshape(1, -1, *x.shape[2:]) for name, x in arrays.items()})
    are_alike = not (problem.is_banded or problem.has_segments or any(s[2] > 1 for s in shapes))
    if are_alike and not problem.drops and problem.group > 1 and problem.queries % PARTITIONS:
        # A group's heads share tiles, which a few queries each would leave mostly empty.
        return call.given(q=call.q.reshape(*call.k.shape[:2], -1, problem.dim), window=Band())
    return call


def _with_a_hidden_key(call: Call) -> Call:
    """A call with no keys as one that the kernel can take, since tensors can't be empty."""
    p = call.problem
    k, v = (call.zeros((p.batch, p.kv_heads, 1, dim), p.dtype) for dim in (p.dim, p.v_dim))
    unused = dict.fromkeys(("bias", "mask", "q_ids", "k_ids", *TABLES))
    return call.given(k=k, dropout=0.0, v=v, window=Band(1, 0), transpose_v=False, **unused)


ATTENTION = Op(
    function=attention,
    operands=description.operands,
    results=lambda arguments: row_results(description.ROWS, arguments),
    groups=description.GROUPS,
    positions=description.POSITIONS,
    reduction=LOG_SUM_EXP,
    mesh=description.MESH,
    cuts=[{"batch": 1}, {"heads": 1}, {"queries": PARTITIONS}, {"keys": PARTITIONS}],
    longest={"queries": 2**21},  # More than a launch can unroll, and slow to price.
    work=lambda call: Work(call.problem.flops, call.problem.dtype),
    simplified=_simplified,
    plans=Planner(AttentionProblem.of, forward_plan.plans),
    launch=forward_plan.launch,
    schema=(
        "(Tensor q, Tensor k, Tensor v, Tensor? bias=None, Tensor? mask=None, "
        "Tensor? segment_ids=None, Tensor? sinks=None, SymInt? low=None, SymInt? high=None, "
        "float? scale=None, float? softcap=None, Tensor? seed=None, float dropout=0.0, "
        "Tensor? key_spans=None, Tensor? query_offset=None, bool sorted_segments=False, "
        'str out_layout="HND") '
        "-> (Tensor, Tensor)"
    ),
    autocast=True,
    on_host=("key_spans", "query_offset"),
    backward=ATTENTION_BACKWARD,
    cases=cases.FORWARD,
)
