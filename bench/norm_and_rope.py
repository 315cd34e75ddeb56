"""`rms_norm` and `rope` at Llama-3-8B's sizes, beside the roofline and nki-library."""

from functools import partial
from pathlib import Path
from typing import Any

import nki_kernels as nk
from nki_kernels.runtime.report import Report

from .harness import LIBRARY, Job, Section, Table, Target
from .peers import Peers

HIDDEN, HEADS, KV_HEADS, DIM, PROMPT = 4096, 32, 8, 128, 2048
WAYS = {"whole": 1, "split 4 ways": 4, "split 8 ways": 8}
SHARE = 0.8
METHOD = (
    "Llama-3-8B in bfloat16, on trn2 at LNC 2. The roofline moves each operand and result once. "
    "Splitting the model divides RoPE's heads. It leaves the norm whole, unless the tokens are "
    "divided too, as in sequence parallelism: those are the rows of 512 and 256 tokens, "
    "which have no target. At 256 the launch and one round trip to HBM take most of the time. "
    "The library's `rmsnorm_tkg` gives its result transposed, and `rmsnorm_quant_kernel` in fp8. "
    "Its `rope_hf` takes q and k in one launch, from 256 tokens, and for fewer its `RoPE` takes "
    f"them as one array with the dim first. {LIBRARY}"
)


def run(peers: Peers) -> Section:
    norms, norm_targets = _norms(peers)
    ropes, rope_targets = _ropes(peers)
    return Section("RMSNorm and RoPE", METHOD, [norms, ropes], targets=norm_targets + rope_targets)


def _norms(peers: Peers) -> tuple[Table, list[Target]]:
    rows, targets = [], []
    for tokens in (*(PROMPT // ways for ways in WAYS.values()), 32, 1):
        ours = _ours(nk.rms_norm, (tokens, HIDDEN), (HIDDEN,))
        shapes = (1, tokens, HIDDEN), (1, HIDDEN)
        for_decode = _theirs(peers, "norm_for_decode", *shapes)
        to_fp8 = _theirs(peers, "norm_to_fp8", *shapes) if tokens > 1 else "refused"
        rows.append((tokens, *_cells(ours), for_decode, to_fp8))
        if tokens == PROMPT:
            targets.append(_target(f"`rms_norm`, {tokens} tokens", ours))
    columns = ("Tokens", "Ours", "Of roofline", "Limit", "`rmsnorm_tkg`", "`rmsnorm_quant_kernel`")
    return Table("RMSNorm (modelled, us)", columns, rows), targets


def _ropes(peers: Peers) -> tuple[Table, list[Target]]:
    rows, targets = [], []
    for tokens in (PROMPT, 32, 1):
        for name, ways in WAYS.items():
            counts, tables = (HEADS // ways, KV_HEADS // ways), [(1, tokens, DIM)] * 2
            shapes = [(1, heads, tokens, DIM) for heads in (*counts, sum(counts))]
            q, k, both = (_ours(nk.rope, shape, *tables) for shape in shapes)
            if tokens == PROMPT:
                theirs = _theirs(peers, "rope_for_prefill", *shapes[:2], *tables)
                targets.append(_target(f"`rope` of q, {tokens} tokens, {name}", q))
            else:
                halves = [(DIM // 2, 1, tokens)] * 2
                theirs = _theirs(peers, "rope_for_decode", (DIM, 1, sum(counts), tokens), *halves)
            times = (f"{us:.1f}" for us in (q.latency_us + k.latency_us, both.latency_us))
            rows.append((tokens, name, *_cells(q), *times, theirs))
    columns = ("Tokens", "Model", "Ours, q", "Of roofline", "Limit")
    together = ("q and k, two calls", "q and k, one array", "Library, q and k")
    return Table("RoPE (modelled, us)", columns + together, rows), targets


def _job(function: Any, shapes: tuple, peer: bool) -> Job:
    return Job(partial(function, *(nk.Spec(shape, "bfloat16") for shape in shapes)), 2, peer=peer)


def _ours(op: Any, *shapes: tuple[int, ...]) -> Report:
    return _job(op, shapes, peer=False).profile()


def _theirs(peers: Peers, entry: str, *shapes: tuple[int, ...]) -> str:
    return f"{library_report(peers, f'norm_and_rope_entry.py:{entry}', *shapes).latency_us:.1f}"


def library_report(peers: Peers, entry: str, *shapes: tuple[int, ...]) -> Report:
    """Of an entry point in this folder, as "file.py:name", that calls into nki-library."""
    with peers.library_importable():
        kernel = nk.load(str(Path(__file__).with_name(entry)))
        return _job(kernel, shapes, peer=True).profile()


def _cells(report: Report) -> tuple[str, ...]:
    return f"{report.latency_us:.1f}", f"{report.roofline_share:.0%}", report.limiting_engine


def _target(what: str, report: Report) -> Target:
    return Target(f"{what}: share of roofline", report.roofline_share, SHARE, "{:.1%}")
