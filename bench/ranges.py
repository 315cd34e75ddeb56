"""How far each headline speed-up moves while the model's open constants cross their ranges."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeAlias

from nki_kernels.sim.launch import collector_paused
from nki_kernels.sim.timing.constants import FITTED, RANGES, Constants

from . import attention, attention_backward, decode
from .harness import LIBRARY, Job, Section, Table
from .matmul_workloads import cube, hand_tuned, tutorial
from .peers import Peers

METHOD = f"""
The sources leave {len(RANGES)} of the
[model's constants](../../docs/timing-model.md#open-constants) open.
Both kernels of a comparison are timed again with each constant in turn at either end of its range.
*All at once* then puts every constant at the end that hurt the speed-up, or that helped it. Such a
machine would not fit the published times, so read it as a bound. The ranges leave out whatever the
model [lacks altogether](../../docs/timing-model.md#where-it-errs). {LIBRARY}
The tutorial's matmul is from aws-neuron-sdk at 81ce03a, and the hand-tuned one from
nki-autotune at d57bcc3.
"""
DECODES = (decode.LLAMA, decode.PAGED, decode.Shape(batch=1))

Speedup: TypeAlias = Callable[[Constants], float]


class Spread(NamedTuple):
    fitted: float
    singly: tuple[float, float]
    together: tuple[float, float]
    worst: str
    """The change of one constant that lowers it most."""


def speedup(ours: Job, theirs: Job) -> Speedup:
    own, peer = ours.replay(), theirs.replay()
    return functools.cache(lambda constants: peer.latency_us(constants) / own.latency_us(constants))


def spread(of: Speedup) -> Spread:
    def at(**changes: Any) -> float:
        return of(replace(FITTED, **changes))

    singly = {(name, end): at(**{name: end}) for name, ends in RANGES.items() for end in ends}
    ranked = {
        name: sorted(ends, key=lambda end: singly[name, end]) for name, ends in RANGES.items()
    }
    corners = [at(**{name: ends[side] for name, ends in ranked.items()}) for side in (0, 1)]
    name, end = min(singly, key=singly.__getitem__)
    values = [at(), *singly.values()]
    return Spread(
        at(), _extremes(values), _extremes(values + corners), f"`{name}` = {round(end, 2):g}"
    )


def _extremes(values: Sequence[float]) -> tuple[float, float]:
    return min(values), max(values)


def _headlines(peers: Peers) -> Iterator[tuple[str, str, Speedup]]:
    """Each comparison, its peer and its speed-up. They are made one by one, as traces are large."""
    yield from _forward(peers)
    for shape in attention_backward.TARGETED:
        jobs = attention_backward.ours(shape), attention_backward.theirs(shape, peers)
        yield f"Backward, {shape}", "`attention_bwd`", speedup(*jobs)
    for step in DECODES:
        jobs = decode.ours(step), decode.their_best(step, peers)
        yield f"Decode, {step}", "`attention_tkg`", speedup(*jobs)
    small, large = cube(2048, transpose_a=True), cube(4096, transpose_a=True)
    for workload, name, peer in (
        (small, "hand-tuned", hand_tuned(peers, small)),
        (large, "tutorial", tutorial(peers, large.m, large.k, large.n)),
    ):
        if peer:
            yield f"Matmul, {workload}", name, speedup(workload.job(), peer)


def _forward(peers: Peers) -> Iterator[tuple[str, str, Speedup]]:
    def of(shape: attention.Shape) -> Speedup:
        return speedup(attention.ours(shape), attention.theirs(shape, peers))

    peer, each = "`attention_cte`", {shape: of(shape) for shape in attention.ONE_CORE}
    yield from ((f"Forward, {shape}", peer, each[shape]) for shape in each)
    yield "Their geometric mean", peer, lambda c: geometric_mean(one(c) for one in each.values())
    yield f"Forward, {attention.TWO_CORES}", peer, of(attention.TWO_CORES)


def run(peers: Peers) -> Section:
    rows = []
    for name, peer, of in _headlines(peers):
        with collector_paused():
            found = spread(of)
        ranges = ("{:.2f} to {:.2f}".format(*ends) for ends in (found.singly, found.together))
        rows.append((name, peer, f"{found.fitted:.2f}x", *ranges, found.worst))
    columns = ("Comparison", "Peer", "Speed-up", "One at a time", "All at once", "Lowered most by")
    table = Table("Modelled speed-ups on trn2, and their ranges", columns, rows)
    return Section("The range of each speed-up", METHOD, [table])
