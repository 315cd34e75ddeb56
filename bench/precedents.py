"""How our kernels use each instruction, beside how nki-library's kernels do."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from nki_kernels.cli.catalogue import CASES
from nki_kernels.cli.probes import PROBES
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.launches import intercepting
from nki_kernels.sim.faults import Site
from nki_kernels.sim.looping import worst_case
from nki_kernels.sim.uses import Use, recorded_uses

from .harness import Section, Table, Target, as_peer
from .library.cases import CASES as LIBRARY_CASES
from .paths import paths
from .peers import Peers
from .traces import on_machine, trace_shapes

MACHINES = ("trn1/1", "trn2/2", "trn3/1")
OPERATORS = ("op", "op0", "op1", "comp_op0", "comp_op1")
METHOD = (
    "A *use* is an instruction with its engine, memories, dtypes and options. Ours are traced from "
    "the cases of `verify` and from small calls with every option and dtype, on all three chips; "
    "nki-library's from rows of its own tests, on trn2. A use has a precedent if each of its "
    "*traits* occurs in the library: the instruction with its engine and memories; each option; "
    "each operator on that engine; and the dtypes, one by one for a compute engine, and together "
    "for the DMA and the tensor engine. bfloat16 and float16 count as one, as do the kinds of fp8. "
    "For `core_barrier` and `sendrecv`, the number of run-time loops around them is an option. "
    "`python -m bench.precedents` lists every use."
)


def run(peers: Peers) -> Section:
    ours, theirs = our_uses(), library_uses(peers)
    known, probed = {trait for use in theirs for trait in traits(use)}, probed_traits()
    lacking = defaultdict(set)
    for use, (file, _) in ours.items():
        for trait in set(traits(use)) - known:
            lacking[trait].add("/".join(Path(file).parts[-2:]))
    rows = [
        [trait, ", ".join(sorted(lacking[trait])), ", ".join(probed.get(trait, ["NONE"]))]
        for trait in sorted(lacking)
    ]
    counts = [
        ["Ours", len(ours)],
        ["nki-library's", len(theirs)],
        ["Ours that it makes exactly so", len(ours.keys() & theirs.keys())],
        ["Ours that have a precedent", sum(known.issuperset(traits(use)) for use in ours)],
    ]
    tables = [
        Table("Traced", ["Distinct uses", "Count"], counts),
        Table("Traits without a precedent", ["Trait", "Issued in", "Probes in `verify`"], rows),
    ]
    unprobed = len(lacking.keys() - probed.keys())
    what = "Traits with neither a precedent nor a probe"
    target = Target(what, unprobed, 0, "{:.0f}", at_most=True, source="traced")
    return Section("Precedents", METHOD, tables, targets=[target])


def traits(use: Use) -> Iterator[str]:
    """What has to work for a use to work.

    A compute engine converts dtypes at its ports and has one set of operators, whatever the
    instruction. The DMA and the tensor engine take only some combinations of dtypes.
    """
    instruction = f"{use.name} on {use.engine}"
    memories = {role: memory.rpartition("_")[2].upper() for role, memory, _ in use.operands}
    dtypes = {role: _kind(dtype) for role, _, dtype in use.operands}
    yield instruction + "".join(f", {r} in {m}" for r, m in memories.items() if m != "SBUF")
    if use.engine in ("dma", "tensor"):
        yield instruction + "".join(f", {role} {dtype}" for role, dtype in dtypes.items())
    else:
        for role, dtype in dtypes.items():
            yield f"{use.engine} {'writes' if role in ('dst', 'reduce_res') else 'reads'} {dtype}"
    for option, value in use.options:
        if option in OPERATORS:
            yield f"{use.engine} computes {value}"
        elif option != "engine":
            yield f"{instruction}, {option}={value}"


def _kind(dtype: str) -> str:
    if dtype.startswith("float8"):
        return "fp8"
    return "16-bit float" if dtype.endswith("float16") else dtype


def our_uses() -> dict[Use, Site]:
    uses: dict[Use, Site] = {}
    for machine in MACHINES:
        cases = [partial(case.function, **case.arguments) for case in CASES]
        uses |= uses_of([*cases, *paths(machine.partition("/")[0])], machine)
    return uses


def library_uses(peers: Peers) -> dict[Use, Site]:
    with as_peer(), recorded_uses() as uses:
        for case in LIBRARY_CASES:
            case.attempt(peers, lambda trial: trial.run(values=False))
    return uses


@cache
def probed_traits() -> dict[str, list[str]]:
    """The probes that have each trait, on any machine."""
    probed = defaultdict(list)
    for probe in PROBES:
        call = partial(probe.function, **probe.arguments)
        uses = [use for machine in MACHINES for use in uses_of([call], machine)]
        for trait in {trait for use in uses for trait in traits(use)}:
            probed[trait].append(probe.title)
    return dict(probed)


def uses_of(calls: Iterable[Callable[[], Any]], machine: str) -> dict[Use, Site]:
    """From shapes alone, with the branches that rarely run. Each launch is traced once."""
    outputs: dict[tuple, Any] = {}

    def trace(call: Launch) -> Any:
        if call.key not in outputs:
            outputs[call.key] = trace_shapes(call)
        return outputs[call.key]

    with on_machine(machine), worst_case(), recorded_uses() as uses, intercepting(trace):
        for each in calls:
            each()
    return uses


if __name__ == "__main__":
    print(*sorted(map(str, our_uses())), sep="\n")
