"""Calls of the grouped products, the router and the mixture of experts."""

import itertools

from hypothesis import strategies as st

from tests.checks.cases import Random, RandomIds
from tests.checks.strategies.common import (
    EDGES,
    VALUES,
    activations,
    arrays,
    broadcasts,
    floats,
    maybe_quantized,
    meshes,
    on_any_machine,
    one,
    seldom,
    sizes,
    some,
)
from tests.checks.strategies.mlp import GATING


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
    choices = {"ids": RandomIds(shape, draw(one("int32", "int64")), "distinct", experts)}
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
