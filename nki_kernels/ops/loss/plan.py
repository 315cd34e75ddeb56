"""Planning a loss: a rule of thumb sizes the chunks, and the matmul's planner does the rest."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from nki_kernels.chips import LOOP_ITERATION_NS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced
from nki_kernels.kernels.loss.schedule import ChunkSchedule, LossSchedule
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.matmul.plan import MatmulPlan, plans
from nki_kernels.ops.matmul.problem import MatmulProblem, Term
from nki_kernels.ops.matmul.schedule import layout_of, schedule
from nki_kernels.ops.matmul.weights import format_of
from nki_kernels.runtime.settings import current

CHUNK_MATMULS = 12_288
"""On each core. They take 2.6 ms, beside which starting an iteration and its products is little."""
CLASSES_STEP = 2 * BANK
LEAST_CLASSES = 2 * CLASSES_STEP
"""With fewer, adding to the sums of dx takes longer than multiplying."""
SCRATCH_SHARE, SMALL_SCRATCH_BYTES = 16, 4 * 2**20
"""The backward pass keeps at most a sixteenth of the logits' gradient, unless that is small."""
EPILOGUE_INSTRUCTIONS = 12
"""For a tile of logits, at most."""


@dataclass(frozen=True)
class LossProblem:
    tokens: int
    hidden: int
    classes: int
    dtype: str
    format: Format | None
    bias_dtype: str | None
    gradients: tuple[tuple[str, str], ...]
    """The name and the dtype of each that is wanted. The forward pass has none."""

    @classmethod
    def of(cls, call: Call) -> Self:
        gradients = [x for x in call.dtypes.items() if call.op.source_of(x[0], call.arguments)]
        tokens, hidden, classes = (call.sizes[axis] for axis in "mkn")
        bias_dtype = None if call.bias is None else call.bias.dtype.name
        dtypes = call.x.dtype.name, format_of(call.weight), bias_dtype
        return cls(tokens, hidden, classes, *dtypes, tuple(gradients))


def plan(call: Call) -> Priced:
    settings = current()
    return _plan(LossProblem.of(call), settings.chip, settings.lnc, settings.max_instructions)


@lru_cache(maxsize=1024)
def _plan(problem: LossProblem, chip: Chip, lnc: int, limit: int) -> Priced:
    # The tokens' own numbers stay in SBUF throughout, and a tile of logits has temporaries.
    reserved = 12 * 4 * ceil_div(problem.tokens, TILE) + 6 * 4 * BANK
    chip = replace(chip, sbuf_bytes=chip.sbuf_bytes - reserved)
    step = _chunk_classes(problem, lnc)
    while (priced := _in_chunks(problem, step, chip, lnc)).instructions > limit and step > TILE:
        step = ceil_div(step, 2 * TILE) * TILE
    return priced


def _chunk_classes(problem: LossProblem, lnc: int) -> int:
    products = 1 + sum(name != "dbias" for name, _ in problem.gradients)
    squares = products * ceil_div(problem.tokens, TILE) * ceil_div(problem.hidden + BANK, TILE)
    classes = CHUNK_MATMULS * lnc * BANK // squares
    if problem.gradients:
        small = SMALL_SCRATCH_BYTES // (problem.tokens * costs.itemsize(problem.dtype))
        classes = min(classes, max(small, problem.classes // SCRATCH_SHARE))
    return min(problem.classes, max(LEAST_CLASSES, round(classes / CLASSES_STEP) * CLASSES_STEP))


def _in_chunks(problem: LossProblem, step: int, chip: Chip, lnc: int) -> Priced:
    count = (problem.classes - 1) // step
    last = _chunk(problem, problem.classes - count * step, chip, lnc, is_last=True)
    full = _chunk(problem, step, chip, lnc, is_last=False) if count else last
    ns = costs.launch_ns(lnc) + count * (full.ns + LOOP_ITERATION_NS) + last.ns
    row_tiles = ceil_div(problem.tokens, TILE)
    ends = 80 + 2 * row_tiles + bool(count) * row_tiles * ceil_div(problem.hidden, 4096)
    instructions = ends + bool(count) * full.instructions + last.instructions
    return Priced(LossSchedule(full.plan, count, last.plan), ns, instructions)


def _chunk(problem: LossProblem, classes: int, chip: Chip, lnc: int, is_last: bool) -> Priced:
    products = _products(problem, classes, is_last)
    priced = {name: _cheapest(each, chip, lnc) for name, each in products.items()}
    schedules = {name: schedule(products[name], chip, x.plan, 1.0) for name, x in priced.items()}
    tiles = int(layout_of(products["logits"], chip, priced["logits"].plan).tiles)
    return Priced(
        ChunkSchedule(classes, **schedules),
        sum(each.ns - costs.launch_ns(lnc) for each in priced.values()),
        sum(each.instructions for each in priced.values()) + EPILOGUE_INSTRUCTIONS * tiles,
    )


def _products(problem: LossProblem, classes: int, is_last: bool) -> dict[str, MatmulProblem]:
    """The loss's epilogue is priced as a bias and an activation, which take the same engines."""
    tokens, hidden, dtypes = problem.tokens, problem.hidden, dict(problem.gradients)

    def product(m: int, k: int, n: int, out_dtype: str, **options: object) -> MatmulProblem:
        return MatmulProblem(m, k, n, problem.dtype, problem.dtype, out_dtype, **options)  # type: ignore[arg-type]

    epilogue = {"bias": Term("column", problem.bias_dtype or "bfloat16"), "activation": "tanh"}
    weights = {"b_format": problem.format}
    found = {
        "logits": product(
            tokens, hidden, classes, problem.dtype, transpose_b=True, **weights | epilogue
        )
    }
    if "dx" in dtypes:
        earlier = Term("element", "float32") if classes < problem.classes else None
        dtype = dtypes["dx"] if is_last else "float32"
        found["dx"] = product(tokens, classes, hidden, dtype, residual=earlier, **weights)
    if "dweight" in dtypes:
        found["dweight"] = product(classes, tokens, hidden, dtypes["dweight"], transpose_a=True)
    if "dbias" in dtypes:
        found["dbias"] = product(1, tokens, classes, dtypes["dbias"], transpose_a=True)
    return found


def _cheapest(problem: MatmulProblem, chip: Chip, lnc: int) -> Priced:
    """Of the plans whose blocks begin at whole tiles of rows."""
    pins = MatmulPlan(divide="n" if lnc == 2 and max(problem.m, problem.k) <= TILE else None)
    every = plans(problem, chip, lnc, pins)
    return next(each for each in every if each.plan.divide != "m" or problem.m > TILE)
