"""The matmuls that the benchmarks model, and the peers' kernels for the same shapes."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import nki_kernels as nk
from nki_kernels.runtime.report import Report

from .harness import Job
from .peers import Peers

TUTORIAL = "nki/examples/matrix_multiplication/matrix_multiplication_nki_kernels.py"
HAND_TUNED = {
    True: "kernel_library/matmul/lhsT_rhs/kernel_hand_90.92mfu.py:matmul_lhsT_rhs_nkigym",
    False: "kernel_library/matmul/lhs_rhs/kernel_handtuned_89.26mfu.py:matmul_lhs_rhs_nkigym",
}
"""By whether A is stored (K, M). Both take only 2048-cube."""


@dataclass(frozen=True)
class Workload:
    m: int
    k: int
    n: int
    transpose_a: bool = False
    transpose_b: bool = False
    lnc: int = 1
    dtype: str = "bfloat16"
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        sizes = f"{self.m} x {self.k} x {self.n}"
        return f"{self.batch[0]} of {sizes}" if self.batch else sizes

    @property
    def layout(self) -> str:
        return f"{'KM' if self.transpose_a else 'MK'}, {'NK' if self.transpose_b else 'KN'}"

    @property
    def operands(self) -> tuple[nk.Spec, nk.Spec]:
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        b = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        return nk.Spec((*self.batch, *a), self.dtype), nk.Spec((*self.batch, *b), self.dtype)

    @property
    def transposes(self) -> dict[str, bool]:
        return {"transpose_a": self.transpose_a, "transpose_b": self.transpose_b}

    def in_all_layouts(self) -> list["Workload"]:
        layouts = itertools.product((True, False), (False, True))
        return [replace(self, transpose_a=a, transpose_b=b) for a, b in layouts]

    def job(self, target: str = "trn2", **options: Any) -> Job:
        options |= self.transposes
        return Job(lambda: nk.matmul(*self.operands, **options), self.lnc, target)

    def profile(self, target: str = "trn2", **options: Any) -> Report:
        return self.job(target, **options).profile()


def cube(size: int, **fields: Any) -> Workload:
    return Workload(size, size, size, **fields)


def tutorial(peers: Peers, m: int, k: int, n: int) -> Job | None:
    """AWS's tutorial kernel at its best blocking, if any suits the shape.

    It runs on one core, with A stored (K, M) and B stored (K, N). Blocks of 4096 already hide the
    loads, so the search cuts a size that is a multiple of that down to it.
    """
    blocking = _best_blocking(peers, *(size if size % 4096 else 4096 for size in (m, k, n)))
    return _tutorial_job(peers, m, k, n, blocking) if blocking else None


def _tutorial_job(peers: Peers, m: int, k: int, n: int, blocking: tuple[int, ...]) -> Job:
    kernel = nk.load(f"{peers.path('aws-neuron-sdk', TUTORIAL)}:nki_matmul_fully_optimized_")
    a, b = Workload(m, k, n, transpose_a=True).operands
    return Job(functools.partial(kernel, a, b, *blocking), peer=True)


@functools.cache
def _best_blocking(peers: Peers, m: int, k: int, n: int) -> tuple[int, ...] | None:
    """Each of the three block sizes in turn takes its best power of two, until none changes."""
    choices = [
        [tiles for tiles in (1, 2, 4, 8, 16, 32) if size % (tiles * tile) == 0]
        for size, tile in ((m, 128), (n, 512), (k, 128))
    ]
    if not all(choices):
        return None

    @functools.cache
    def latency(blocking: tuple[int, ...]) -> float:
        try:
            return _tutorial_job(peers, m, k, n, blocking).profile().latency_us
        except nk.KernelError:
            return math.inf

    defaults = zip(choices, (16, 2, 8), strict=True)
    best, before = tuple(min(options[-1], default) for options, default in defaults), None
    while best != before:
        before = best
        for axis, options in enumerate(choices):
            best = min(((*best[:axis], tiles, *best[axis + 1 :]) for tiles in options), key=latency)
    return best if latency(best) < math.inf else None


def hand_tuned(peers: Peers, workload: Workload) -> Job | None:
    """nki-autotune's kernel for the workload's layout of A, which takes B stored (K, N)."""
    if (workload.m, workload.k, workload.n) != (2048, 2048, 2048):
        return None
    kernel = nk.load(str(peers.path("nki-autotune", HAND_TUNED[workload.transpose_a])))
    return Job(functools.partial(kernel, *workload.operands), peer=True)
