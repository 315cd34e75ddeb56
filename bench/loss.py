"""`linear_cross_entropy` at Llama-3-8B's sizes, beside matmuls and nki-library's cross entropy."""

from functools import partial
from pathlib import Path
from typing import Any

import nki_kernels as nk
from nki_kernels.chips import TRN2
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.runtime.report import Report
from nki_kernels.sim.names import HBM

from .harness import LIBRARY, Job, Section, Table, Target, fastest
from .peers import Peers
from .traces import traced

TOKENS, HIDDEN, CLASSES = 4096, 4096, 128_256
LOGITS_BYTES = 2 * TOKENS * CLASSES
SHARE, MEMORY_SHARE = 0.88, 1 / 8
PEER_BLOCKS = ((128, 16384), (128, 32768))
"""The tokens and the classes that the library takes at a time. The faster counts."""
METHOD = (
    f"{TOKENS:,} tokens, a hidden size of {HIDDEN:,} and {CLASSES:,} classes, in bfloat16, on trn2 "
    "at LNC 2. The backward pass computes the logits again, which counts as work. *Scratch* is all "
    "that a launch allocates in HBM beyond its results, against logits in bfloat16. nki-library's "
    "`cross_entropy_forward` and `cross_entropy_backward` take logits that are in HBM, and run at "
    "the faster of two chunk sizes. The matmuls that they need are not traced but counted at the "
    f"tensor engine's peak, which favours them: one forward, and two backward. {LIBRARY}"
)


def run(peers: Peers) -> Section:
    x, weight = nk.Spec((TOKENS, HIDDEN), "bfloat16"), nk.Spec((CLASSES, HIDDEN), "bfloat16")
    labels, lse = nk.Spec((TOKENS,), "int32"), nk.Spec((TOKENS,), "float32")
    logits, their_lse = nk.Spec((TOKENS, CLASSES), "bfloat16"), nk.Spec((TOKENS,), "bfloat16")
    passes: dict[str, tuple] = {
        "forward": (partial(nk.linear_cross_entropy, x, weight, labels), (logits, labels), 1),
        "backward": (
            partial(nk.linear_cross_entropy_backward, x, weight, labels, lse, lse),
            (logits, labels, their_lse),
            2,
        ),
    }
    rows, targets = [], []
    for name, (call, their_arguments, matmuls) in passes.items():
        ours, scratch = Job(call, 2).profile(), _scratch_bytes(call)
        alone_us = _theirs(peers, name, *their_arguments).latency_us
        in_all_us = alone_us + matmuls * 2e6 * TOKENS * HIDDEN * CLASSES / (2 * TRN2.peak_flops())
        times = (f"{us / 1e3:.1f}" for us in (ours.latency_us, alone_us, in_all_us))
        rows.append((name, *times, f"{scratch / 2**20:.1f}", f"{LOGITS_BYTES / 2**20:,.0f}"))
        targets += [
            Target(f"{name}: share of peak", ours.peak_share, SHARE, "{:.1%}"),
            Target(
                f"{name}: scratch over logits",
                scratch / LOGITS_BYTES,
                MEMORY_SHARE,
                "{:.1%}",
                True,
                "traced",
            ),
        ]
    columns = ("Pass", "Ours", "Library's alone", "With its matmuls", "Our scratch", "Its logits")
    table = Table("The loss (modelled, ms; and MiB)", columns, rows)
    return Section("Linear cross entropy", METHOD, [table], targets=targets)


def _scratch_bytes(call: Any) -> int:
    with nk.using(target="trn2", lnc=2):
        (launch,) = launches_of(call).calls
    _, trace = traced(launch)
    written = (region for each in trace.programs[0].instructions for region in each.writes)
    tensors = {region.home for region in written if region.buffer in HBM}
    return sum(tensor.nbytes for tensor in tensors.difference(trace.operands) if tensor)


def _theirs(peers: Peers, entry: str, *arguments: nk.Spec) -> Report:
    with peers.library_importable():
        kernel = nk.load(f"{Path(__file__).with_name('loss_entry.py')}:{entry}")
        jobs = (Job(partial(kernel, *arguments, *blocks), 2, peer=True) for blocks in PEER_BLOCKS)
        return fastest(jobs).profile()
