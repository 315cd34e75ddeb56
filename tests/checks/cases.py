"""A drawn call of an op, in a form that prints short and can be pasted back in to run it again."""

import contextlib
import re
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from nki_kernels.cli.checking import check_caches, formula
from nki_kernels.ops.attention.cache import CACHES
from nki_kernels.ops.registry import OPS
from nki_kernels.runtime.settings import current
from nki_kernels.sim.inexact import chip_errors
from nki_kernels.tuning.lookup import choosing
from nki_kernels_reference.linear_cross_entropy import linear_cross_entropy
from tests.checks.helpers import assert_agrees
from tests.decode.helpers import restyled, step

DOCUMENTED_REFUSALS = re.compile(
    "which the chip can't multiply|float8_e4m3fn, which trn. lacks|casts float32 inputs, but"
    "|gives fractions|logical cores at LNC"
)
"""What independent draws may run into. Any other error is a fault, unless a plan is pinned."""
TOO_FEW_INSTRUCTIONS = re.compile(r"can't be cut into launches within|launches of \d+ instructions")
"""What a drawn limit may cause. The call must then run under the usual one."""


class RefusedError(Exception):
    """The op has turned the call down, as its documentation says that it does."""


@dataclass(frozen=True)
class Random:
    """A read-only array of seeded values. `PATTERNS` has the kinds."""

    shape: tuple
    dtype: str
    pattern: str = "normal"
    size: float = 1
    strided: bool = False

    def make(self, seed):
        rng, dtype = np.random.default_rng(seed), as_dtype(self.dtype)
        normal = rng.standard_normal(self.shape, np.float32)
        values = np.asarray(PATTERNS[self.pattern](self.size * normal, rng))
        if dtype.kind == "b":
            values = values > 0.02 - self.size / 2
        elif dtype.kind in "iu":
            limits = np.iinfo(dtype)
            values = np.clip(np.rint(values * min(limits.max, 2**24) / 2), limits.min, limits.max)
        else:
            largest = float(ml_dtypes.finfo(dtype).max)
            values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
        array = np.array(values, dtype, order="F" if self.strided else "C")
        array.flags.writeable = False
        return array


@dataclass(frozen=True)
class RandomQuantized(Random):
    """The same as an `nk.Quantized`, whose rows and blocks differ in size."""

    codes: str = "fp8"
    block: int | None = None
    start: tuple = (0, 0)
    """Where it begins in the weight that it is a slice of."""

    def make(self, seed):
        (*batch, rows, columns), (top, left) = self.shape, self.start
        shape = (*batch, top + rows, left + columns)
        values = Random(shape, "float32", self.pattern, self.size, self.strided).make(seed)
        grid = (*batch, shape[-2] // 128 + 1, shape[-1] // 128 + 1)
        sizes = np.random.default_rng(seed).uniform(0.25, 1, grid).repeat(128, -1).repeat(128, -2)
        values = values * sizes[..., : shape[-2], : shape[-1]]
        return nk.quantize(values, self.codes, block=self.block)[..., top:, left:]


@dataclass(frozen=True)
class RandomIds(Random):
    """Choices among `size` experts from `first` on. "stray" ones are outside.

    A row may repeat one, unless they are "distinct", as those of `route` are.
    """

    first: int = 0

    def make(self, seed):
        rng = np.random.default_rng(seed)
        if self.pattern == "distinct":
            ranked = rng.random((self.shape[0], self.size)).argsort()
            return (self.first + ranked[:, : self.shape[1]]).astype(self.dtype)
        draws = rng.random(self.shape)
        shares = {
            "even": draws,
            "skewed": draws**6,
            "same": 0 * draws + 0.9,
            "stray": 3 * draws - 1,
        }
        return np.floor(self.first + self.size * shares[self.pattern]).astype(self.dtype)


def _on_some_rows(fill):
    return lambda x, rng: np.where(rng.random((*x.shape[:-1], 1)[: x.ndim]) < 0.3, fill, x)


def _ramp(x, _):
    return np.linspace(-3, 3, x.shape[-1] if x.ndim else 1).reshape(x.shape[-1:]) + x / 64


PATTERNS = {
    "normal": lambda x, _: x,
    # Terms of one sign, or all the same, make roundings add up where they would cancel.
    "positive": lambda x, _: np.abs(x),
    "constant": lambda x, _: np.full_like(x, np.abs(x).max(initial=0) / 3),
    "ramp": _ramp,
    "uneven": lambda x, rng: x * 2.0 ** rng.integers(-8, 4, x.shape[-1:]),
    "hidden": lambda x, rng: np.where(rng.random(x.shape) < 0.4, -np.inf, x),
    "hidden rows": _on_some_rows(-np.inf),
    "padded": lambda x, rng: np.where(rng.random(x.shape) < 0.4, -1e9, x),
    "padded rows": _on_some_rows(-1e9),
    "lowest rows": _on_some_rows(np.finfo(np.float32).min),
}


@dataclass(frozen=True)
class Case:
    """The named op's arguments, in which a `Random` stands for an array, and where it runs."""

    op: str
    arguments: dict
    settings: dict = field(default_factory=dict)
    chip_errors: bool = False
    plan_index: int | None = None
    """Which of the legal plans each launch takes, if not the planner's."""
    seed: int = 0

    def values(self):
        made = {
            name: value.make((self.seed, *name.encode())) if isinstance(value, Random) else value
            for name, value in self.arguments.items()
        }
        if self.op == "moe" and made["x"].dtype == np.float16:
            # A repeated expert that overflows under both signs may give NaN or infinity.
            weights = np.abs(made["expert_weights"])
            made["expert_weights"] = np.where(made["expert_ids"] % 2, -weights, weights)
        if isinstance(ids := made.get("segment_ids"), tuple):
            made["segment_ids"] = tuple(_few_ids(each.make(self.seed)) for each in ids)
        elif ids is not None:
            made["segment_ids"] = _few_ids(ids)
        if self.op.endswith("attention_backward"):
            return made | _forward_results(formula(self.op.removesuffix("_backward")), **made)
        if "labels" in made:
            return _with_labels(**made)
        return _with_caches(self.seed, **made) if self.op == "decode_attention" else made

    def run(self):
        """Check the call, and give the largest share of a tolerance that any element uses."""
        return self.within_limits(Case._checked)

    def within_limits(self, function):
        """`function(case)`, without the drawn limit on instructions if that is too tight."""
        try:
            return function(self)
        except ValueError as error:
            if "max_instructions" not in self.settings or not TOO_FEW_INSTRUCTIONS.search(
                str(error)
            ):
                raise
        settings = {name: x for name, x in self.settings.items() if name != "max_instructions"}
        return function(replace(self, settings=settings))

    def _checked(self):
        arguments = self.values()
        written = {name: arguments.get(name) for name in CACHES if "positions" in arguments}
        copies = {name: x.copy(order="K") for name, x in written.items() if x is not None}
        # A chip is the target that it is.
        own = {"target": None, "lnc": None} if current().mode == "baremetal" else {}
        with nk.using(**self.settings | own), chip_errors(self.chip_errors), self._choosing():
            try:
                returned = OPS[self.op].function(**arguments | copies)
            except (TypeError, ValueError) as error:
                if self._may_be_refused(str(error)):
                    raise RefusedError(error) from error
                raise
            if self.op == "qkv_projection" and copies:
                caches = check_caches(arguments, copies, returned)
                assert not any(each.wrong for each in caches), f"the caches: {caches}"
            return assert_agrees(self.op, arguments, returned)

    def _may_be_refused(self, message):
        is_pinned = self.arguments.get("plan") and re.search(r"\bplan|\bpin", message)
        return is_pinned or DOCUMENTED_REFUSALS.search(message)

    def _choosing(self):
        def pick(choice):
            legal = choice.legal() or [choice.planned]
            return legal[self.plan_index % len(legal)]

        return contextlib.nullcontext() if self.plan_index is None else choosing(pick)


def _few_ids(ids):
    return (ids % 3 * (np.iinfo(ids.dtype).max // 2)).astype(ids.dtype)


def _with_labels(**made):
    """Random integers become classes, of which some are ignored. The lse is the reference's."""
    numbers, ignored = made["labels"], made.get("ignore_index", -100)
    labels = np.where(numbers % 7 < 2, ignored, numbers % made["weight"].shape[0])
    made["labels"] = labels.astype(numbers.dtype)
    if "d_out" not in made:
        return made
    forward = {name: x for name, x in made.items() if not re.search("^d_|_grad$", name)}
    return made | {"lse": linear_cross_entropy(**forward, return_lse=True)[1].astype(np.float32)}


def _forward_results(attention, out, **arguments):
    """From the reference, with `out` in the named dtype."""
    backward_only = {"d_out", "d_lse", "bias_grad", "grad_dtype", "renormalize", "plan"}
    forward = {name: value for name, value in arguments.items() if name not in backward_only}
    exact, lse = attention(**forward, return_lse=True)
    return {"out": exact.astype(as_dtype(out)), "lse": lse.astype(np.float32)}


def _with_caches(seed, q, cache, style, index_dtype, **options):
    """`cache` and `style` have the arguments of `step` and `restyled`: unseen slots are NaN."""
    _, heads, tokens, dim = q.shape
    made = step(**cache, tokens=tokens, dim=dim, heads=heads, dtype=q.dtype, seed=seed)
    (_, k, v, lengths), more = restyled(*made, **style)
    table = {"block_table": more.pop("block_table")} if "block_table" in more else {}
    options |= more
    indices = {name: x.astype(index_dtype) for name, x in (table | {"lengths": lengths}).items()}
    return {"q": q, "k_cache": k, "v_cache": v} | indices | options
