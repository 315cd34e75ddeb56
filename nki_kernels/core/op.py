"""The description of an op, and a checked call of one.

Launch cutting, meshes, tuning, profiling, checking, the PyTorch ops and their DTensor rules all
read the description, so none of them names an op.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nki_kernels.arrays import Array, Spec, as_dtype
from nki_kernels.chips import Chip
from nki_kernels.core.axes import Axes, Spans, Tensor, dimension_of, followed, times
from nki_kernels.core.partition import index_of
from nki_kernels.core.quantized import Quantized

Arrays: TypeAlias = dict[str, Array]


class Priced(NamedTuple):
    """A plan for one launch of a whole problem."""

    plan: Any
    ns: float
    instructions: int
    """At most, on the busier core."""


class Planner(NamedTuple):
    """Plans that are worth caching and tuning."""

    problem: Callable[[Call], Hashable]
    """A dataclass of all that plans depend on. A new field needs a default: it keys tuned plans."""
    plans: Callable[[Any, Chip, int, Any], Iterable[Priced]]
    """From a problem, a chip, an LNC degree and pins to the plans that fit SBUF, cheapest first."""


class Work(NamedTuple):
    """The useful work of a call, which sets its roofline."""

    flops: float
    dtype: str
    nbytes: int | None = None
    """By default, every operand and result once."""


class Reduction(NamedTuple):
    """How a result is put together when an axis that it lacks is cut."""

    partial: Callable[[Call, Collection[str]], Call]
    """The call that gives the named results as unrounded terms."""
    merge: Callable[[Call, dict[str, list[Array]]], Arrays]
    """A call's results, from their terms."""
    deferred: tuple[str, ...] = ()
    """Arguments that act on the merged result, and so go to the merge: an epilogue's."""
    merged_with: Mapping[str, str] = {}
    """A second result that the merge of a first one reads and makes: `lse` beside `out`."""
    filled: Callable[[Call, dict[str, list[Array]], int], dict[str, list[Array]]] | None = None
    """The terms, and empty ones up to a count, so that a call's merges share a kernel."""


class Positions(NamedTuple):
    """For ops whose answer depends on where an element lies, as under a causal mask."""

    axes: tuple[str, ...]
    """Which of the last one counts may depend on the others."""
    shifted: Callable[[Call, Spans], dict[str, Any]]
    """The options of the part that lies at these spans."""
    reach: Callable[[Call, Spans], range]
    """What of the last axis counts within these spans of the others. It is never empty."""
    shares: Callable[[Call, int], list[Spans]]
    """The last axis in so many parts of equal work, each with what it needs of the others."""
    once: tuple[str, ...] = ()
    """Operands and results that go with the first part of the last axis alone."""
    only_adds: bool = False
    """Whether parts differ in nothing else, and those operands are terms of a sum, as a bias is."""


class Case(NamedTuple):
    """Arguments for `verify` and `compile`, in which a `Spec` stands for random values."""

    arguments: dict[str, Any]
    quick: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """All that the package knows of an op."""

    function: Callable[..., Any]
    """The public function. It checks its arguments, makes a `Call` of them, and runs that."""
    operands: Callable[[Mapping[str, Any]], Axes]
    """The axes of every array that it may be given, from its arguments by name."""
    results: Callable[[Mapping[str, Any]], Axes]
    """The same for its results, in their order. "dx" is the gradient of "x", and has its shape."""
    cuts: Sequence[Mapping[str, int]]
    """The axes to cut launches along, in order, each with its grain. In one entry, the longest."""
    plans: Planner | Callable[[Call], Priced]
    """A simple op has a rule of thumb in place of a planner."""
    launch: Callable[[Call, Any], Arrays]
    """Run a call that fits one launch, under a plan. A result that is left out is zeros."""
    work: Callable[[Call], Work | None] = lambda call: None
    simplified: Callable[[Call], Call] = lambda call: call
    """The same work in the form that is planned and launched. Results are reshaped back."""
    mesh: tuple[str, ...] = ()
    """The axes that devices may share."""
    reduction: Reduction | None = None
    """Results that have a cut axis are concatenated, and the others need this."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """An axis that comes in groups, with the axis that counts them: heads, and key heads."""
    positions: Positions | None = None
    longest: Mapping[str, int] = field(default_factory=dict)
    """The most of an axis that one launch takes, whatever its plan."""
    stacked: str = ""
    """The axis that counts its matrices. Too large a stack is cut there, which copies nothing."""
    updates: tuple[str, ...] = ()
    """Operands that its launches write in place. Every part gets a view of them, never a copy."""
    gathered: tuple[str, ...] = ()
    """Axes that its kernels reach a slab at a time, so that an operand with one has no limit."""
    on_host: tuple[str, ...] = ()
    """Small operands that may be CPU tensors beside a device's, so that the host can read them."""
    schema: str = ""
    """That of `torch.ops.nki_kernels.<name>`, if there is one."""
    autocast: bool = False
    """Whether `torch.autocast` lowers the tensors that it can't do without, as a matmul's."""
    backward: Op | None = None
    """It takes this op's arguments, its results, and their gradients as "d_<result>"."""
    saved: tuple[str, ...] = ()
    """Results for a backward pass, in the first operand's dtype. Only `save=True` makes them."""
    in_float32: tuple[str, ...] = ()
    """Results that are float32, whatever the operands are."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """Those of the results that have one dtype, whatever the operands'."""
    weights: tuple[str, ...] = ()
    """The operands that may be `Quantized`."""
    cases: Mapping[str, Case] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def modules(self) -> tuple[str, ...]:
        """Those of its planner and its launch, which between them name all of its code."""
        plans = self.plans.plans if isinstance(self.plans, Planner) else self.plans
        return plans.__module__, self.launch.__module__

    def axes_of(self, arguments: Mapping[str, Any]) -> dict[str, tuple[str | None, ...]]:
        """The axes that each array among the arguments follows."""
        return {
            name: followed(tuple(arguments[name].shape), names)
            for name, names in self.operands(arguments).items()
            if getattr(arguments.get(name), "ndim", 0)
        }

    def sizes_of(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The size of every named axis."""
        sizes: dict[str, Any] = {}
        for name, axes in self.axes_of(arguments).items():
            pairs = zip(axes, arguments[name].shape, strict=True)
            sizes = {axis: size // times(axis) for axis, size in pairs if axis} | sizes
        names = (name for axes in self.operands(arguments).values() for name in axes)
        return {str(name): sizes.get(name, 1) for name in names if isinstance(name, str)}

    def source_of(self, result: str, arguments: Mapping[str, Any]) -> str | None:
        """The operand whose gradient a result is, if it is one."""
        name = result.removeprefix("d")
        return name if name != result and name in self.operands(arguments) else None

    def shape_of(self, result: str, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        if source := self.source_of(result, arguments):
            return tuple(arguments[source].shape)
        sizes, names = self.sizes_of(arguments), self.results(arguments)[result]
        return tuple(sizes[n] * times(n) if isinstance(n, str) else n for n in names)

    def wanted(self, arguments: Mapping[str, Any]) -> list[str]:
        """The results, less the gradients of what is absent or has "<name>_grad" turned off."""
        made = (x for x in self.results(arguments) if x not in self.saved or arguments.get("save"))
        sources = {result: self.source_of(result, arguments) for result in made}
        return [
            result
            for result, name in sources.items()
            if not name or (arguments.get(name) is not None and arguments.get(f"{name}_grad", True))
        ]


@dataclass(frozen=True, eq=False)
class Call:
    """A checked call of an op, or a part of one. Its arguments read as attributes."""

    op: Op
    arguments: dict[str, Any]
    """The operands, and the options that change the answer."""
    dtypes: dict[str, str]
    """Of the results that are wanted."""
    pins: Any = None
    """The options that change only the speed."""

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["arguments"][name]
        except KeyError:
            raise AttributeError(name) from None

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self.op.sizes_of(self.arguments)

    @cached_property
    def whole(self) -> Spans:
        """The axes that can be cut, in full."""
        op = self.op
        named = {*op.mesh, *op.groups.values(), *(axis for cut in op.cuts for axis in cut)}
        return {axis: range(n) for axis, n in self.sizes.items() if dimension_of(axis) in named}

    @cached_property
    def operands(self) -> dict[str, Tensor]:
        arrays, axes = self.arguments, self.op.axes_of(self.arguments)
        return {name: self._tensor(arrays[name], axes[name]) for name in axes}

    @cached_property
    def results(self) -> dict[str, Tensor]:
        names, shape_of = self.op.results(self.arguments), self.op.shape_of
        specs = {n: Spec(shape_of(n, self.arguments), dtype) for n, dtype in self.dtypes.items()}
        return {n: self._tensor(spec, followed(spec.shape, names[n])) for n, spec in specs.items()}

    @cached_property
    def problem(self) -> Any:
        assert isinstance(self.op.plans, Planner)
        return self.op.plans.problem(self)

    @property
    def has_results(self) -> bool:
        written = (self.operands[name] for name in self.op.updates if name in self.operands)
        return any(tensor.nbytes for tensor in (*self.results.values(), *written))

    def given(self, **arguments: Any) -> Call:
        """The call with other arguments."""
        return dataclasses.replace(self, arguments=self.arguments | arguments)

    def giving(self, **dtypes: str) -> Call:
        """The call with further results, or with results in other dtypes."""
        return dataclasses.replace(self, dtypes=self.dtypes | dtypes)

    def in_terms(self, results: Collection[str]) -> Call:
        """The call whose parts give unrounded terms of these results, if there are any."""
        return self.op.reduction.partial(self, results) if self.op.reduction and results else self

    def part(self, spans: Spans, without: Collection[str] = ()) -> Call:
        """The call on a part of the problem, as views, less the named operands and results."""
        arguments = self.arguments | dict.fromkeys(self.operands.keys() & without)
        for name, tensor in self.operands.items():
            if name not in without and (box := tensor.box(spans)) != tensor.box({}):
                arguments[name] = self.arguments[name][index_of(box)]
        if self.op.positions:
            arguments |= self.op.positions.shifted(self, self.whole | spans)
        dtypes = {name: dtype for name, dtype in self.dtypes.items() if name not in without}
        return Call(self.op, arguments, dtypes, self.pins)

    def without_values(self) -> Call:
        """The call with `Spec`s, which cost nothing to reshape. Tables of indices stay."""
        arrays = {name: self.arguments[name] for name in self.operands}
        return self.given(**{name: _spec(x) for name, x in arrays.items() if not _is_table(x)})

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Zeros on the operands' device."""
        like = self.arguments[next(iter(self.operands))]
        return np.zeros_like(like, dtype=as_dtype(dtype), shape=shape)

    def _tensor(self, array: Array, axes: tuple[str | None, ...]) -> Tensor:
        cut = tuple(axis if axis in self.whole else None for axis in axes)
        return Tensor(tuple(array.shape), as_dtype(array.dtype), cut)


def _spec(array: Array) -> Array:
    return array.map(Spec.of) if isinstance(array, Quantized) else Spec.of(array)


def _is_table(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == np.int32 and array.ndim <= 2
