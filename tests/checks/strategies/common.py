"""Draws that every op's strategy is made of: sizes, arrays, meshes and machines."""

import functools

from hypothesis import strategies as st

from nki_kernels import Mesh
from nki_kernels_reference.matmul import ACTIVATIONS
from tests.checks.cases import Case, Random, RandomQuantized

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


def row_shapes(draw, effort):
    rows, columns = sizes(draw, 2000 * effort, rows=(5000, 1), columns=(70_000, 64))
    return draw(one((rows, columns), (rows, columns), (columns,), (2, 1, rows // 2, columns)))
