"""For every op, a strategy that draws each argument on its own.

Only sizes depend on one another: they share a budget, so that a case takes a fraction of a second.
`effort` multiplies that budget.
"""

import functools
import itertools
import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from nki_kernels import Mesh
from nki_kernels.core.axes import in_layout
from nki_kernels_reference.matmul import ACTIVATIONS
from tests.checks.cases import Case, Random, RandomIds, RandomQuantized

FLOATS = ("float32", "bfloat16", "float16")
OPERANDS = (*FLOATS, "int8", "float8_e4m3", "float8_e5m2", "float8_e4m3fn")
TERMS = (*FLOATS, "int32", "int16", "int8", "uint16", "uint8")
MACHINES = (("trn2", 1), ("trn2", 2), ("trn1", 1), ("trn3", 1), ("trn3", 2))
EDGES = (64, 127, 128, 129, 256, 257, 384, 511, 512, 513, 640, 1024, 1025, 2048, 2049, 4097)
VALUES = ("normal", "normal", "normal", "positive", "constant", "ramp", "uneven")
SCORES = (*VALUES, "hidden", "hidden rows", "padded", "padded rows", "lowest rows")


def one(*choices):
    return st.sampled_from(choices)


floats, activations = one(*FLOATS), one(*filter(None, ACTIVATIONS))
sides = st.none() | st.integers(0, 9) | st.integers(0, 300)
windows = st.integers(1, 300) | st.tuples(sides, sides)
few_instructions = one(40, 150, 300, 600, 2000)
seldom = one(False, False, True)


def some(draw, **strategies):
    """Each of the options about one time in three."""
    return {name: draw(each) for name, each in strategies.items() if draw(seldom)}


def sizes(draw, budget, **limits):
    """A size for each (largest, free) in `limits`. Up to `free`, it takes none of the budget."""
    chosen = {}
    for name in draw(st.permutations(list(limits))):
        largest, free = limits[name]
        most = min(largest, max(free, int(budget * free)))
        edges = tuple(edge for edge in EDGES if edge <= most) or (most,)
        chosen[name] = draw(
            st.sampled_from(draw(one(range(1, min(most, 9) + 1), edges, range(1, most + 1))))
        )
        budget /= max(1, chosen[name] / free)
    if draw(st.integers(0, 39)) == 20 and (may_be_empty := [n for n in limits if "dim" not in n]):
        chosen[draw(one(*may_be_empty))] = 0
    return [chosen[name] for name in limits]


@st.composite
def arrays(draw, shape, dtypes=FLOATS, patterns=VALUES, magnitudes=(1, 1, 1, 0.01, 4)):
    """`shape` may be a strategy, and `dtypes` one name."""
    return Random(
        shape if isinstance(shape, tuple) else draw(shape),
        dtypes if isinstance(dtypes, str) else draw(one(*dtypes)),
        draw(one(*patterns)),
        draw(one(*magnitudes)),
        strided=draw(seldom),
    )


def maybe_quantized(draw, weight):
    """A drawn weight, which half of the time is in 8 bits if it can be."""
    if weight.dtype not in ("bfloat16", "float16") or len(weight.shape) < 2 or draw(st.booleans()):
        return weight
    start = tuple(draw(one(0, 0, 0, 64, 101)) for _ in range(2))
    codes = draw(one("fp8", "fp8", "int8", "int8", "float8_e5m2"))
    return RandomQuantized(**vars(weight), codes=codes, block=draw(one(None, 128)), start=start)


@st.composite
def broadcasts(draw, shape):
    """Any shape that broadcasts to `shape`."""
    if draw(seldom):
        return shape
    kept = tuple(draw(one(size, 1)) for size in shape)
    return kept[draw(one(0, 0, *range(len(shape) + 1))) :]


@functools.cache
def meshes(*dimensions):
    factors = st.fixed_dictionaries(dict.fromkeys(dimensions, one(1, 1, 2, 3)))
    named = factors.map(lambda chosen: Mesh(**chosen)).filter(lambda mesh: mesh.size <= 9)
    return named | st.integers(1, 5)


def pins(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def on_any_machine(draw, op, arguments):
    target, lnc = draw(one(*MACHINES))
    limits = some(draw, max_instructions=few_instructions, small_partial_bytes=st.just(1))
    return Case(
        op,
        arguments,
        {"target": target, "lnc": lnc} | limits,
        chip_errors=draw(st.booleans()),
        plan_index=draw(st.none() | st.integers(0, 1000)),
        seed=draw(st.integers(0, 999)),
    )


@functools.cache
def leading_shapes(count):
    """Shapes that broadcast together, and the shape of them all."""
    drawn = mutually_broadcastable_shapes(num_shapes=count, max_dims=3, max_side=3)
    few = drawn.filter(lambda shapes: math.prod(shapes.result_shape) <= 9)
    return st.just((((),) * count, ())) | few


@st.composite
def matmuls(draw, effort=1):
    (a_batch, b_batch), batch = draw(leading_shapes(2))
    budget = 40 * effort / math.prod(batch)
    m, k, n = sizes(draw, budget, m=(700, 64), k=(4200, 128), n=(1100, 128))
    flags = {name: draw(st.booleans()) for name in ("transpose_a", "transpose_b")}
    a_shape = (*a_batch, *((k, m) if flags["transpose_a"] else (m, k)))
    b_shape = (*b_batch, *((n, k) if flags["transpose_b"] else (k, n)))
    shape, vector = (*batch, m, n), draw(one(*[None] * 8, "a", "b"))
    if vector == "a":
        a_shape, shape = (k,), (*b_batch, n)
    elif vector == "b":
        b_shape, shape = (k,), (*a_batch, m)
    a = draw(arrays(a_shape, (*FLOATS, *OPERANDS)))
    b = draw(arrays(b_shape, (*[a.dtype] * 21, *OPERANDS)))
    b = maybe_quantized(draw, b) if a.dtype == b.dtype else b
    scales = broadcasts(shape).filter(lambda each: vector or 1 in (1, 1, *each)[-2:])
    options = some(
        draw,
        scale=one(-0.03, 1, 0.0, 2.5) | arrays(scales, TERMS, magnitudes=(1, 0.01)),
        bias=st.just(0.3) | arrays(broadcasts(shape), TERMS),
        activation=activations,
        residual=st.just(-2) | arrays(broadcasts(shape), TERMS),
        out_dtype=one(*FLOATS, "int32") if a.dtype == "int8" else floats,
        split_k=st.integers(1, 5),
        plan=MATMUL_PINS,
        mesh=meshes("batch", "m", "n", "k"),
    )
    if "float32" in (a.dtype, b.dtype):
        options["compute_dtype"] = draw(one(None, None, "bfloat16", "float16", "tfloat32"))
    return on_any_machine(draw, "matmul", {"a": a, "b": b} | flags | options)


MATMUL_PINS = pins(
    block_m=one(64, 128, 200, 256, 512),
    block_n=one(100, 128, 512, 640),
    block_k=one(100, 128, 256, 384),
    resident=one("none", "a", "b"),
    prefetch=one(1, 2, 3),
    transpose_engine=one("tensor", "vector"),
) | pins(block_items=st.integers(2, 5))


@st.composite
def chains(draw, effort=1):
    batches, batch = draw(leading_shapes(3))
    limits = {"m": (700, 64), "k": (1100, 128), "h": (1100, 128), "n": (2100, 128)}
    m, k, h, n = sizes(draw, 40 * effort / math.prod(batch), **limits)
    shapes = [(*batches[0], m, k), (*batches[1], k, h), (*batches[2], h, n)]
    if draw(one(*[False] * 8, True)):
        shapes[0] = (k,)
    dtype = draw(floats)
    # Larger values would overflow a float16 middle, as they would in two calls.
    operands = [draw(arrays(shape, dtype, magnitudes=(1, 0.05))) for shape in shapes]
    options = some(draw, activation=activations, mesh=meshes("batch", "m", "n", "hidden"))
    arguments = dict(zip(("a", "b0", "b1"), operands, strict=True))
    return on_any_machine(draw, "matmul_chain", arguments | options)


GATING = {
    "activation": activations,
    "limit": one(0.5, 7.0),
    "alpha": one(1.702, 0.25),
    "up_offset": one(1, -0.3),
}


def mlp_arguments(draw, effort):
    """What the forward and the backward pass both take."""
    batch = draw(one((), (), (), (2,), (3, 1)))
    limits = {"m": (1200, 32), "k": (1100, 128), "inner": (1100, 128), "n": (1100, 128)}
    m, k, inner, n = sizes(draw, 20 * effort / math.prod(batch), **limits)
    x = draw(arrays(one(*[(*batch, m, k)] * 8, (k,)), magnitudes=(1, 0.05)))
    shapes = {"w_gate": (inner, k), "w_up": (inner, k), "w_down": (draw(one(n, k)), inner)}
    # Larger values would overflow a float16 middle.
    weights = {n: draw(arrays(s, x.dtype, magnitudes=(0.05, 0.01))) for n, s in shapes.items()}
    if draw(st.booleans()):
        weights = {name: maybe_quantized(draw, weight) for name, weight in weights.items()}
    biases = dict.fromkeys(("gate_bias", "up_bias"), arrays((inner,)))
    return {"x": x} | weights | some(draw, **biases, **GATING, mesh=meshes("batch", "m", "inner"))


@st.composite
def mlps(draw, effort=1):
    arguments = mlp_arguments(draw, effort)
    (*tokens, k), (n, _) = arguments["x"].shape, arguments["w_down"].shape
    options = some(
        draw,
        norm_weight=arrays((k,), magnitudes=(1, 0.1)),
        eps=one(1e-5, 0.5, 0),
        norm_offset=one(1, -0.3),
        residual=arrays((*tokens, n)),
        down_bias=arrays((n,)),
        out_dtype=floats,
        save=st.just(True),
    )
    return on_any_machine(draw, "gated_mlp", arguments | options)


@st.composite
def mlp_gradients(draw, effort=1):
    arguments = mlp_arguments(draw, effort / 2)
    x, (n, inner) = arguments["x"], arguments["w_down"].shape
    saved = {name: draw(arrays((inner, *x.shape[:-1]), x.dtype)) for name in ("gate", "up")}
    saved["d_out"] = draw(arrays((*x.shape[:-1], n), x.dtype, magnitudes=(0.1, 0.01)))
    flags = {f"{name}_grad": not draw(seldom) for name in ("w_gate", "w_up", "w_down")}
    flags["x_grad"] = "up_bias" not in arguments or draw(st.booleans())  # Something is wanted.
    return on_any_machine(draw, "gated_mlp_backward", arguments | saved | flags)


@st.composite
def gatings(draw, effort=1, op="gated_activation"):
    names = ("gate", "up") if op == "gated_activation" else ("gate", "up", "d_out")
    operands = arrays(row_shapes(draw, effort / 8), draw(floats), magnitudes=(1, 4, 0.01))
    return on_any_machine(draw, op, {name: draw(operands) for name in names} | some(draw, **GATING))


def grouped_problem(draw, effort):
    """Groups that are empty, hold everything or end anywhere, and sometimes rows to spare."""
    limits = {"rows": (2100, 128), "groups": (40, 4), "k": (2100, 128), "n": (1100, 128)}
    rows, groups, k, n = sizes(draw, 5 * effort, **limits)
    edge = one(0, rows) | st.integers(0, rows) | one(*EDGES).map(lambda each: min(each, rows))
    edges = sorted([0, *(draw(edge) for _ in range(groups))])
    options = some(draw, out_dtype=floats, mesh=meshes("m", "n", "k", "experts"))
    group_sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    return rows, groups, k, n, options | {"group_sizes": group_sizes}


@st.composite
def grouped_matmuls(draw, effort=1):
    rows, groups, k, n, arguments = grouped_problem(draw, effort)
    a, flipped = draw(arrays((rows, k))), draw(st.booleans())
    b = draw(arrays((groups, n, k) if flipped else (groups, k, n), a.dtype))
    options = some(
        draw,
        scale=one(-0.03, 0.0) | arrays(st.just((rows, 1)) | broadcasts((groups, n))),
        bias=arrays(broadcasts((groups, n))),
        activation=activations,
        residual=arrays((rows, n)),
    )
    operands = {"a": a, "b": maybe_quantized(draw, b), "transpose_b": flipped}
    return on_any_machine(draw, "grouped_matmul", operands | arguments | options)


@st.composite
def grouped_outers(draw, effort=1):
    rows, _, k, n, arguments = grouped_problem(draw, effort)
    left = draw(arrays((rows, k)))
    arguments |= {"left": left, "right": draw(arrays((rows, n), left.dtype))}
    return on_any_machine(draw, "grouped_outer", arguments)


@st.composite
def losses(draw, effort=1, op="linear_cross_entropy"):
    batch = draw(one((), (), (2,), (3, 1)))
    limits = {"tokens": (700, 32), "hidden": (1100, 128), "classes": (5000, 256)}
    tokens, hidden, classes = sizes(draw, 8 * effort / math.prod(batch), **limits)
    x, classes = draw(arrays((*batch, tokens, hidden), magnitudes=(1, 0.05))), max(classes, 1)
    arguments = {
        "x": x,
        "weight": maybe_quantized(draw, draw(arrays((classes, hidden), x.dtype))),
        "labels": draw(arrays(x.shape[:-1], ("int32", "int64"), ("normal",))),
    }
    options = some(
        draw,
        bias=arrays((classes,), patterns=(*VALUES, "padded")),
        ignore_index=one(-1, 0, 2**31 - 1),
        softcap=one(0.5, 30.0),
        label_smoothing=one(0.1, 1),
        divisor=one(7, -0.3),
        mesh=meshes("batch", "m", "n"),
    )
    if op == "linear_cross_entropy":
        return on_any_machine(
            draw, op, arguments | options | {"return_lse": draw(one(True, False))}
        )
    upstream = st.just(0.5) | arrays(x.shape[:-1], magnitudes=(1, 0.01))
    flags = dict.fromkeys(("weight_grad", "bias_grad"), st.booleans())
    options |= {"d_out": draw(upstream)} | some(draw, d_lse=upstream, **flags)
    if "bias" in options and options.get("bias_grad", True):
        options["x_grad"] = draw(st.booleans())
    return on_any_machine(draw, op, arguments | options)


def router_arguments(draw, tokens, experts):
    logits = draw(arrays((tokens, experts), patterns=(*VALUES, "padded"), magnitudes=(1, 4, 0.01)))
    options = some(draw, normalize=st.booleans(), scale=one(2.5, -1), mesh=meshes("m"))
    return {"logits": logits, "scoring": draw(one("softmax", "sigmoid", "sigmoid"))} | options


@st.composite
def routings(draw, effort=1):
    tokens, size = sizes(draw, 6 * effort, tokens=(700, 128), dim=(256, 32))
    groups = draw(one(1, 1, 2, 3, 8))
    arguments, top_groups = router_arguments(draw, tokens, groups * size), groups
    if arguments["scoring"] == "sigmoid":
        top_groups = draw(st.integers(1, groups))
        arguments |= {"groups": groups, "top_groups": top_groups}
        arguments |= some(draw, bias=arrays((groups * size,)))
    top_k = draw(st.integers(1, min(20, size * top_groups)))
    return on_any_machine(draw, "route", arguments | {"top_k": top_k})


@st.composite
def routing_gradients(draw, effort=1):
    tokens, experts = sizes(draw, 6 * effort, tokens=(700, 128), dim=(600, 64))
    shape = (tokens, draw(st.integers(1, min(10, experts))))
    choices = {"ids": RandomIds(shape, draw(one("int32", "int64")), "even", experts)}
    choices["d_weights"] = draw(arrays(shape))
    return on_any_machine(draw, "route_backward", router_arguments(draw, tokens, experts) | choices)


def mixture_arguments(draw, effort):
    """Routing that is even, skewed, all to one expert, or partly outside those that are held."""
    tokens, top_k, count, hidden, inner = sizes(
        draw, 3 * effort, tokens=(1100, 64), top_k=(9, 2), experts=(140, 2), hidden=(2200, 128),
        inner=(1100, 128),
    )  # fmt: skip
    x, first = draw(arrays((tokens, hidden))), draw(one(0, 0, 3, 1000))
    layout = {name: draw(seldom) for name in ("transposed", "interleaved")}
    way = -1 if layout["transposed"] else 1
    shapes = {"w_gate_up": (2 * inner, hidden)[::way], "w_down": (hidden, inner)[::way]}
    weights = {
        name: maybe_quantized(draw, draw(arrays((count, *shape), x.dtype, magnitudes=(0.1, 0.01))))
        for name, shape in shapes.items()
    }
    routing = draw(one("int32", "int64")), draw(one("even", "skewed", "same", "stray")), count
    ids = RandomIds((tokens, top_k), *routing, first=first)
    options = some(
        draw,
        gate_up_bias=arrays((count, 2 * inner), x.dtype),
        down_bias=arrays((count, hidden), x.dtype),
        mesh=meshes(
            "m", "experts", *["inner"] * (way == 1 or type(weights["w_gate_up"]) is Random)
        ),
        **GATING,
    )
    options |= {"held_ids": list(range(first, first + count))} if first and count else {}
    choices = {"expert_ids": ids, "expert_weights": draw(arrays(ids.shape, magnitudes=(1, 0.1)))}
    return {"x": x} | weights | choices | layout | options, inner


@st.composite
def mixtures(draw, effort=1):
    arguments, _ = mixture_arguments(draw, effort)
    options = some(
        draw, residual=arrays(arguments["x"].shape), out_dtype=floats, save=st.booleans()
    )
    return on_any_machine(draw, "moe", arguments | options)


@st.composite
def mixture_gradients(draw, effort=1):
    arguments, inner = mixture_arguments(draw, effort)
    x, shape = arguments["x"], (*arguments["expert_ids"].shape, inner)
    arguments |= {name: draw(arrays(shape, x.dtype)) for name in ("gate", "up")}
    arguments["d_out"] = draw(arrays(x.shape, x.dtype, magnitudes=(1, 0.01)))
    flags = (f"{name}_grad" for name in ("x", "w_gate_up", "w_down", "gate_up_bias", "down_bias"))
    return on_any_machine(
        draw, "moe_backward", arguments | some(draw, **dict.fromkeys(flags, st.booleans()))
    )


def row_shapes(draw, effort):
    rows, columns = sizes(draw, 2000 * effort, rows=(5000, 1), columns=(70_000, 64))
    return draw(one((rows, columns), (rows, columns), (columns,), (2, 1, rows // 2, columns)))


@st.composite
def softmaxes(draw, effort=1):
    x = draw(arrays(row_shapes(draw, effort), patterns=SCORES, magnitudes=(1, 4, 0.01, 100)))
    return on_any_machine(draw, "softmax", {"x": x} | some(draw, mesh=meshes("batch", "m")))


@st.composite
def softmax_gradients(draw, effort=1):
    shape, dtype = row_shapes(draw, effort), draw(floats)
    arguments = {
        "out": draw(arrays(shape, dtype, ("positive", "constant", "uneven"), (0.001, 0.05))),
        "d_out": draw(arrays(shape, dtype)),
    }
    options = some(draw, mesh=meshes("batch", "m"))
    return on_any_machine(draw, "softmax_backward", arguments | options)


@st.composite
def norms(draw, effort=1, op="rms_norm"):
    x = draw(arrays(row_shapes(draw, effort / 4), magnitudes=(1, 4, 0.001, 100)))
    arguments = {"x": x, "weight": draw(arrays(x.shape[-1:]))}
    if op == "rms_norm_backward":
        arguments["d_out"] = draw(arrays(x.shape, x.dtype, magnitudes=(1, 0.01)))
    arguments |= some(draw, **{"residual" if op == "rms_norm" else "d_residual": arrays(x.shape)})
    options = some(draw, eps=one(1e-5, 0.5, 0), offset=one(1, -0.3), mesh=meshes("batch", "m"))
    return on_any_machine(draw, op, arguments | options)


@st.composite
def rotations(draw, effort=1, op="rope"):
    batch, heads, tokens, dim = sizes(
        draw, 200 * effort, batch=(300, 2), heads=(40, 2), tokens=(4200, 4), dim=(2048, 64)
    )
    dim = max(dim, 2)
    rotary = 2 * draw(st.just(dim // 2) | st.integers(1, dim // 2))
    layouts = some(draw, layout=one("NHD", "HND"), out_layout=one("NHD", "HND"))
    own = layouts.get("layout" if op == "rope" else "out_layout", layouts.get("layout"))
    x = draw(arrays(in_layout((batch, heads, tokens, dim), own)))
    shape = (*draw(one((batch,), (batch,), (1,), ())), tokens, rotary)
    tables = arrays(shape, draw(one(x.dtype, *FLOATS)), magnitudes=(1, 0.3))
    arguments = {"x" if op == "rope" else "d_out": x, "cos": draw(tables), "sin": draw(tables)}
    options = some(draw, interleaved=st.just(True), mesh=meshes("batch", "heads", "m"))
    return on_any_machine(draw, op, arguments | layouts | options)


@st.composite
def swaps(draw, effort=1):
    shape = sizes(draw, 200 * effort, batch=(5, 2), heads=(300, 4), tokens=(700, 4), dim=(2100, 64))
    options = some(draw, mesh=meshes("batch", "heads", "m"))
    return on_any_machine(draw, "swap_heads", {"x": draw(arrays(tuple(shape)))} | options)


@st.composite
def projections(draw, effort=1):
    batch, tokens, hidden, kv_heads, group, dim = sizes(
        draw, 30 * effort, batch=(150, 2), tokens=(1300, 16), hidden=(4700, 128), kv_heads=(5, 1),
        group=(5, 1), dim=(700, 64),
    )  # fmt: skip
    kv_heads, group, dim = max(kv_heads, 1), max(group, 1), max(dim, 2)
    x = draw(arrays((batch, tokens, hidden), magnitudes=(1, 4, 0.01)))
    arguments = {"x": x, "head_dim": dim}
    for name, heads in zip("qkv", (kv_heads * group, kv_heads, kv_heads), strict=True):
        weight = draw(arrays((heads * dim, hidden), x.dtype, magnitudes=(0.02, 0.1)))
        arguments[f"w{name}"] = maybe_quantized(draw, weight)
        arguments |= some(draw, **{f"{name}_bias": arrays((heads * dim,))})
    if draw(st.booleans()):
        arguments["norm_weight"] = draw(arrays((hidden,)))
    if draw(st.booleans()):
        rotary = 2 * draw(st.just(dim // 2) | st.integers(1, dim // 2))
        shape = (*draw(one((batch,), (1,), ())), tokens, rotary)
        tables = arrays(shape, draw(floats), magnitudes=(1, 0.3))
        arguments |= {"cos": draw(tables), "sin": draw(tables)}
    options = some(
        draw,
        q_norm_weight=arrays((dim,)),
        k_norm_weight=arrays((dim,)),
        eps=one(1e-5, 0.5),
        norm_offset=one(1, -0.3),
        interleaved=st.just(True),
        out_layout=st.just("NHD"),
        save=st.just(True),
        mesh=meshes("batch", "m", "heads"),
    )
    if dim <= 576 and draw(st.booleans()):
        options |= written_cache(draw, x.dtype, batch, kv_heads, tokens, dim, dim)
    return on_any_machine(draw, "qkv_projection", arguments | options)


@st.composite
def slopes(draw, effort=1):
    shape = row_shapes(draw, effort / 8)
    arguments = {
        "x": draw(arrays(shape, magnitudes=(1, 4, 0.01, 100))),
        "d_out": draw(arrays(shape)),
        "activation": draw(activations),
    }
    return on_any_machine(draw, "activation_backward", arguments | some(draw, out_dtype=floats))


def score_options(heads):
    """Those that attention and decoding share."""
    return {
        "scale": one(0.02, 0.3, -0.1, 0.0, 1),
        "softcap": one(0.5, 5.0, 50.0, 1e30),
        "sinks": arrays((heads,), patterns=("normal", "hidden")),
        "mesh": meshes("batch", "heads", "keys"),
    }


def attention_arguments(draw, budget):
    """What the forward and the backward pass both take."""
    batch, kv_heads, group, queries, keys, dim, v_dim = sizes(
        draw, budget, batch=(3, 1), kv_heads=(3, 1), group=(5, 1), queries=(900, 32),
        keys=(4700, 64), dim=(576, 128), v_dim=(576, 128),
    )  # fmt: skip
    queries = draw(one(queries, queries, min(keys, 4 * queries + 32)))
    heads, dtype = kv_heads * group, draw(floats)
    scores = broadcasts((batch, heads, queries, keys))

    def ids(length):
        return arrays(one((batch, length), (length,)), ("int32", "int64", "int8"), ("normal",))

    own_ids = st.tuples(ids(queries), ids(keys))
    options = some(
        draw,
        causal=st.just(True),
        window=windows,
        bias=arrays(scores, patterns=SCORES),
        mask=arrays(scores, "bool", ("normal", "ramp", "hidden rows")),
        segment_ids=own_ids | ids(keys) if queries == keys else own_ids,
        transpose_v=st.just(True),
        out_layout=st.just("NHD"),
        **score_options(heads),
    )
    ends = st.lists(st.integers(0, keys), min_size=2, max_size=2).map(sorted)
    offsets = st.integers(min(0, keys - queries), keys - queries)
    options |= some(
        draw,
        sorted_segments=st.just("segment_ids" not in options),
        key_spans=ends | st.lists(ends, min_size=max(batch, 1), max_size=max(batch, 1)),
        query_offset=st.integers(-9, keys) | st.lists(offsets, min_size=batch, max_size=batch),
    )
    v_shape = (v_dim, keys) if "transpose_v" in options else (keys, v_dim)
    shapes = {
        "q": (batch, heads, queries, dim),
        "k": (batch, kv_heads, keys, dim),
        "v": (batch, kv_heads, *v_shape),
    }
    return {name: draw(arrays(shape, dtype)) for name, shape in shapes.items()} | options


DROPOUT = st.fixed_dictionaries(
    {"dropout": one(0.1, 0.5, 0.97, 1), "seed": st.integers(0, 2**64 - 1)}
)
ATTENTION_PINS = pins(
    head_block=st.integers(1, 4),
    query_block=one(128, 256),
    key_block=one(128, 256, 384, 640),
    step=one(640, 768, 4224),
    piece=one(512, 1024),
    exact=st.booleans(),
)


@st.composite
def attentions(draw, effort=1):
    arguments = attention_arguments(draw, 50 * effort) | {"return_lse": draw(one(True, False))}
    options = some(draw, out_dtype=floats, plan=ATTENTION_PINS)
    options |= draw(st.just({}) | DROPOUT)
    return on_any_machine(draw, "attention", arguments | options)


BACKWARD_PINS = pins(
    block=one(128, 256),
    resident=st.integers(1, 3),
    split_queries=st.booleans(),
    max_instructions=st.just(800),
)


@st.composite
def gradients(draw, effort=1):
    arguments = attention_arguments(draw, 40 * effort)
    q, v = arguments["q"], arguments["v"]
    rows, v_dim = q.shape[:3], v.shape[2 if "transpose_v" in arguments else 3]
    shape = in_layout((*rows, v_dim), arguments.get("out_layout"))
    d_out = draw(arrays(shape, q.dtype, magnitudes=(1, 0.01)))
    options = some(
        draw,
        d_lse=arrays(rows, "float32"),
        bias_grad=st.booleans(),
        grad_dtype=floats,
        renormalize=st.booleans(),
        plan=BACKWARD_PINS,
    )
    options |= draw(st.just({}) | DROPOUT)
    upstream = {"out": draw(one(q.dtype, "float32")), "d_out": d_out}
    return on_any_machine(draw, "attention_backward", arguments | upstream | options)


@st.composite
def decodes(draw, effort=1):
    batch, kv_heads, group, tokens, capacity, dim, v_dim = sizes(
        draw, 40 * effort, batch=(3, 1), kv_heads=(3, 1), group=(11, 4), tokens=(16, 4),
        capacity=(4200, 64), dim=(576, 128), v_dim=(576, 128),
    )  # fmt: skip
    # Decoding takes at least one token and one slot.
    tokens, page_size = max(tokens, 1), draw(one(None, None, None, 1, 6, 16, 48, 128, 257))
    capacity = max(1, capacity // (page_size or 1)) * (page_size or 1)
    length = st.integers(0, capacity) | one(capacity, capacity, 0, 1)
    options = some(draw, splits=st.integers(1, 5), **score_options(kv_heads * group))
    window = draw(st.none() | st.integers(1, 700))
    if window:
        options["window"] = draw(one(window, (window - 1, 0), (window - 1, None)))
    cache = {
        "lengths": [draw(length) for _ in range(max(batch, 1))],
        "capacity": capacity,
        "page_size": page_size,
        "seen": window and window + tokens - 1,
        "kv_heads": kv_heads,
        "v_dim": v_dim,
    }
    q = draw(arrays((max(batch, 1), kv_heads * group, tokens, dim)))
    stored, more = cache_options(draw, q.dtype, kv_heads)
    starts = st.lists(st.integers(0, capacity), min_size=q.shape[0], max_size=q.shape[0])
    style = some(draw, starts=starts, holes=st.just(True))
    style |= {"cache_layout": more.pop("cache_layout", "HND"), "fp8": stored != q.dtype and stored}
    options |= more | some(draw, max_length=st.just(max(cache["lengths"]))) | {"style": style}
    options |= {"index_dtype": draw(one("int32", "int64")), "return_lse": draw(one(True, False))}
    return on_any_machine(draw, "decode_attention", {"q": q, "cache": cache} | options)


def cache_options(draw, dtype, kv_heads):
    """The dtype of a cache of keys in `dtype`, and its options."""
    options = some(draw, cache_layout=st.just("NHD"))
    if not draw(seldom):
        return dtype, options
    scale = one(0.25, 0.003, 7) | st.lists(one(0.5, 0.02, 3), min_size=kv_heads, max_size=kv_heads)
    fp8 = draw(one("float8_e4m3", "float8_e4m3", "float8_e5m2", "float8_e4m3fn"))
    return fp8, options | {name: draw(st.none() | scale) for name in ("k_scale", "v_scale")}


def written_cache(draw, dtype, batch, kv_heads, tokens, dim, v_dim):
    """The arguments of a cache that has room for so many new tokens."""
    page_size = draw(one(None, None, 1, 6, 16, 257))
    stored, options = cache_options(draw, dtype, kv_heads)
    entries = (tokens + draw(st.integers(0, 20))) // (page_size or 1) + 1
    pages, slots = (batch * entries, page_size) if page_size else (batch, entries)
    if page_size:
        order = np.random.default_rng(draw(st.integers(0, 9))).permutation(pages)
        options["block_table"] = order.reshape(batch, entries)
    inner = (slots, kv_heads) if "cache_layout" in options else (kv_heads, slots)
    room = entries * (page_size or 1) - tokens
    return {
        "k_cache": draw(arrays((pages, *inner, dim), stored)),
        "v_cache": draw(arrays((pages, *inner, v_dim), stored)),
        "positions": [draw(st.integers(0, room) | st.just(room)) for _ in range(batch)],
    } | options


@st.composite
def appends(draw, effort=1):
    batch, kv_heads, tokens, dim, v_dim = sizes(
        draw, 30 * effort, batch=(140, 3), kv_heads=(9, 2), tokens=(300, 4), dim=(576, 64),
        v_dim=(576, 64),
    )  # fmt: skip
    dtype = draw(floats)
    arguments = written_cache(draw, dtype, batch, kv_heads, tokens, dim, v_dim) | {
        "k": draw(arrays((batch, kv_heads, tokens, dim), dtype)),
        "v": draw(arrays((batch, kv_heads, tokens, v_dim), dtype)),
    }
    options = some(draw, mesh=meshes("batch", "heads"))
    return on_any_machine(draw, "append_kv", arguments | options)


def ragged_arguments(draw, budget):
    """Packed sequences, and the options that the forward and the backward pass both take."""
    count, kv_heads, group, queries, keys, dim, v_dim = sizes(
        draw, budget, count=(9, 3), kv_heads=(3, 1), group=(5, 2), queries=(1200, 130),
        keys=(2700, 130), dim=(576, 128), v_dim=(576, 128),
    )  # fmt: skip
    cu_q, cu_k = (
        np.cumsum([0, *(draw(one(most, most, 0, 1) | st.integers(0, most)) for _ in range(count))])
        for most in (queries, keys)
    )
    cu_k = draw(one(cu_k, cu_k, cu_q))
    rows, slots = (int(cu[-1]) + draw(one(0, 0, 1, 140)) for cu in (cu_q, cu_k))
    heads, dtype = kv_heads * group, draw(floats)
    shapes = {"q": (rows, heads, dim), "k": (slots, kv_heads, dim), "v": (slots, kv_heads, v_dim)}
    options = some(
        draw,
        causal=st.just(True),
        window=windows,
        max_seqlen_q=st.just(max(queries, 1)),
        max_seqlen_k=st.just(max(queries, keys, 1)),
        **score_options(heads) | {"mesh": meshes("heads")},
    )
    operands = {name: draw(arrays(shape, dtype)) for name, shape in shapes.items()}
    return operands | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k} | options


@st.composite
def ragged_batches(draw, effort=1):
    arguments = ragged_arguments(draw, 2 * effort) | {"return_lse": draw(one(True, False))}
    plans = pins(query_block=one(128, 256, 512), buckets=one(1, 8), exact=st.booleans())
    options = some(draw, out_dtype=floats, plan=plans)
    if page_size := draw(one(None, None, None, 1, 6, 16, 257)):
        lengths, kv_heads = np.diff(arguments["cu_seqlens_k"]), arguments["k"].shape[1]
        entries = int(lengths.max(initial=0)) // page_size + 1
        pages = np.random.default_rng(0).permutation(len(lengths) * entries)
        stored, cached = cache_options(draw, arguments["q"].dtype, kv_heads)
        inner = (page_size, kv_heads) if "cache_layout" in cached else (kv_heads, page_size)
        options |= cached | {"block_table": pages.reshape(len(lengths), entries)}
        for name in "kv":
            options[name] = draw(arrays((len(pages), *inner, arguments[name].shape[2]), stored))
    else:
        options |= draw(st.just({}) | DROPOUT)
    case = on_any_machine(draw, "varlen_attention", arguments | options)
    if "max_instructions" in case.settings:
        case.settings["max_instructions"] *= 20
    return case


@st.composite
def ragged_gradients(draw, effort=1):
    arguments = ragged_arguments(draw, effort)
    q, v = arguments["q"], arguments["v"]
    d_out = draw(arrays((*q.shape[:2], v.shape[2]), q.dtype, magnitudes=(1, 0.01)))
    plans = pins(block=one(128, 256), stack=st.integers(1, 4), transposed_sums=st.booleans())
    options = some(draw, d_lse=arrays(q.shape[1::-1], "float32"), grad_dtype=floats, plan=plans)
    options |= draw(st.just({}) | DROPOUT)
    upstream = {"out": draw(one(q.dtype, "float32")), "d_out": d_out}
    case = on_any_machine(draw, "varlen_attention_backward", arguments | upstream | options)
    if "max_instructions" in case.settings:
        case.settings["max_instructions"] *= 20
    return case


STRATEGIES = {
    "matmul": matmuls,
    "matmul_chain": chains,
    "gated_mlp": mlps,
    "gated_mlp_backward": mlp_gradients,
    "gated_activation": gatings,
    "gated_activation_backward": functools.partial(gatings, op="gated_activation_backward"),
    "grouped_matmul": grouped_matmuls,
    "grouped_outer": grouped_outers,
    "route": routings,
    "route_backward": routing_gradients,
    "moe": mixtures,
    "moe_backward": mixture_gradients,
    "linear_cross_entropy": losses,
    "linear_cross_entropy_backward": functools.partial(losses, op="linear_cross_entropy_backward"),
    "softmax": softmaxes,
    "softmax_backward": softmax_gradients,
    "rms_norm": norms,
    "rms_norm_backward": functools.partial(norms, op="rms_norm_backward"),
    "rope": rotations,
    "rope_backward": functools.partial(rotations, op="rope_backward"),
    "swap_heads": swaps,
    "qkv_projection": projections,
    "activation_backward": slopes,
    "attention": attentions,
    "attention_backward": gradients,
    "decode_attention": decodes,
    "append_kv": appends,
    "varlen_attention": ragged_batches,
    "varlen_attention_backward": ragged_gradients,
}
