"""`qkv_projection` at Llama-3-8B's sizes, beside the roofline and nki-library."""

from functools import partial
from typing import Any

import nki_kernels as nk
from nki_kernels.runtime.report import Report

from .harness import LIBRARY, Job, Section, Table, Target
from .norm_and_rope import DIM, HEADS, HIDDEN, KV_HEADS, WAYS, library_report
from .peers import Peers

SHARE, CAPACITY, LIBRARY_COLUMNS = 0.8, 4096, 4096
TOKENS, PROMPTS = (1, 32, 2048), (256, 1024, 4096)
METHOD = (
    "Llama-3-8B in bfloat16 with its norm and RoPE, on trn2 at LNC 2. The roofline counts each "
    "operand and result once. The library's `qkv` has the norm but no RoPE, takes the three "
    "weights as one transposed array, and leaves the heads side by side. For a prompt it takes "
    f"up to {LIBRARY_COLUMNS:,} columns, so the whole model's are two launches. {LIBRARY}"
)


def run(peers: Peers) -> Section:
    rows, targets = [], []
    for name, ways in WAYS.items():
        for tokens in sorted((*TOKENS, *PROMPTS * (ways == 1))):
            ours, cached = (_ours(tokens, ways, is_cached) for is_cached in (False, True))
            share, limit, theirs = ours.roofline_share, ours.limiting_engine, "-"
            if tokens in TOKENS:
                count = "1 token" if tokens == 1 else f"{tokens} tokens"
                what = f"`qkv_projection`, {count}, {name}: share of roofline"
                targets.append(Target(what, share, SHARE, "{:.1%}"))
                theirs = f"{_theirs_us(peers, tokens, ways):.1f}"
            times = (f"{report.latency_us:.1f}" for report in (ours, cached))
            rows.append((name, tokens, next(times), f"{share:.0%}", limit, next(times), theirs))
    columns = ("Model", "Tokens", "Ours", "Of roofline", "Limit", "Into a cache", "Library")
    table = Table("The QKV projection (modelled, us)", columns, rows)
    return Section("The QKV projection", METHOD, [table], targets=targets)


def _spec(*shape: int) -> nk.Spec:
    return nk.Spec(shape, "bfloat16")


def _ours(tokens: int, ways: int, is_cached: bool) -> Report:
    weights = (_spec(heads // ways * DIM, HIDDEN) for heads in (HEADS, KV_HEADS, KV_HEADS))
    options: dict[str, Any] = {"head_dim": DIM, "norm_weight": _spec(HIDDEN)}
    options |= dict.fromkeys(("cos", "sin"), _spec(1, tokens, DIM))
    if is_cached:
        options |= dict.fromkeys(("k_cache", "v_cache"), _spec(1, KV_HEADS // ways, CAPACITY, DIM))
        options["positions"] = nk.Spec((1,), "int32")
    return Job(
        partial(nk.qkv_projection, _spec(1, tokens, HIDDEN), *weights, **options), 2
    ).profile()


def _theirs_us(peers: Peers, tokens: int, ways: int) -> float:
    columns = (HEADS + 2 * KV_HEADS) // ways * DIM
    launches = 2 if columns > LIBRARY_COLUMNS and tokens > 32 else 1
    shapes = (1, tokens, HIDDEN), (HIDDEN, columns // launches), (1, HIDDEN)
    return launches * library_report(peers, "qkv_entry.py:normed_qkv", *shapes).latency_us
