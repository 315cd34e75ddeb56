"""The problems that `verify` runs and `compile` builds: every kernel, and each of its paths."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nki_kernels.arrays import Spec
from nki_kernels.cli.checking import Agreement, as_results, check, check_caches, formula
from nki_kernels.cli.operands import Operands
from nki_kernels.cli.probes import PROBES, Probe
from nki_kernels.core.quantized import Quantized
from nki_kernels.ops.registry import OPS


def _with_values(name: str, value: Any) -> Any:
    if isinstance(value, Quantized):
        return Operands().quantized(name, value)
    return Operands().random(name, value).load() if isinstance(value, Spec) else value


@dataclass(frozen=True)
class Case:
    """A call of an op, in whose `arguments` a `Spec` stands for random values."""

    op: str
    title: str
    arguments: dict[str, Any]
    quick: bool = False

    @property
    def name(self) -> str:
        return f"{self.op}/{self.title}"

    @property
    def function(self) -> Callable[..., Any]:
        return OPS[self.op].function

    def values(self) -> dict[str, Any]:
        """The arguments with the same random values on every machine."""
        made = {name: _with_values(name, value) for name, value in self.arguments.items()}
        forward = next((op for op in OPS.values() if op.backward is OPS[self.op]), None)
        accepted = inspect.signature(forward.function).parameters if forward else {}
        arguments = {name: value for name, value in made.items() if name in accepted}
        if forward is None or not arguments or not {"out", "lse"} & made.keys():
            return made
        # From the formula, so that a fault in the forward kernel isn't blamed on this one.
        names = list(forward.results(made))
        arguments |= {f"return_{name}": True for name in names[1:]}
        results = zip(names, as_results(formula(forward.name)(**arguments)), strict=True)
        return made | {name: x.astype(made[name].dtype) for name, x in results if name in made}

    def check(self, values: dict[str, Any], result: Any) -> Agreement:
        before = self.values() if OPS[self.op].updates else values
        agreements = check(self.op, before, as_results(result))
        if self.op == "qkv_projection" and "k_cache" in values:
            agreements += check_caches(self.values(), values, result)
        return sum(agreements, Agreement())


CASES = sorted(
    (Case(op.name, title, *case) for op in OPS.values() for title, case in op.cases.items()),
    key=lambda case: not case.quick,
)


def select(quick: bool, only: Sequence[str] | None) -> list[Case | Probe]:
    """All cases or the quick ones; with `only`, those whose name contains one of its strings."""
    cases: list[Case | Probe] = [*PROBES, *(case for case in CASES if case.quick or not quick)]
    for text in only or ():
        if not any(text in case.name for case in cases):
            families = ", ".join(dict.fromkeys(case.op for case in cases))
            raise ValueError(f"--only {text!r} matches no case: the families are {families}")
    return [case for case in cases if not only or any(text in case.name for text in only)]
