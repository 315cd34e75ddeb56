"""Decoding, beside the roofline and nki-library's `attention_tkg`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nki_kernels as nk
from bench.harness import LIBRARY, Job, Plot, Section, Table, Target, bars, fastest
from bench.peers import Peers
from bench.tuning import planner_gaps
from nki_kernels.runtime.kernel import Kernel


class Shape(NamedTuple):
    batch: int = 8
    heads: int = 32
    kv_heads: int = 8
    keys: int = 8192
    dim: int = 128
    tokens: int = 1
    page_size: int = 0

    def __str__(self) -> str:
        notes = f", {self.tokens} new" * (self.tokens > 1)
        notes += f", pages of {self.page_size}" * (self.page_size > 0)
        return f"{self.batch} x {self.heads}/{self.kv_heads} x {self.keys} x {self.dim}{notes}"


LLAMA = Shape()
PAGED = Shape(page_size=16)
DRAFTS = Shape(batch=4, keys=4096, tokens=16)
SHAPES = (
    LLAMA,
    PAGED,
    Shape(batch=1),
    Shape(batch=1, keys=4096),
    Shape(batch=1, heads=8, kv_heads=1, keys=32768),
    Shape(batch=32, heads=4, kv_heads=1, keys=2048),
    Shape(batch=32, heads=4, kv_heads=1, keys=2048, page_size=32),
    Shape(batch=32, heads=4, kv_heads=1, keys=512),
    Shape(batch=4, heads=64, keys=4096, dim=64),
    Shape(batch=4, heads=64, keys=4096, dim=64, page_size=16),
    Shape(batch=4, keys=4096, tokens=4),
    DRAFTS,
)
TUNED = (*SHAPES[2:], Shape(batch=2, heads=16, kv_heads=1, keys=4096, dim=576))


def ours(
    shape: Shape,
    lnc: int = 2,
    length: Any = None,
    target: str = "trn2",
    dtype: str = "bfloat16",
    stored: str | None = None,
    **options: Any,
) -> Job:
    q = nk.Spec((shape.batch, shape.heads, shape.tokens, shape.dim), dtype)
    slots = shape.page_size or shape.keys
    cache = nk.Spec(
        (shape.batch * shape.keys // slots, shape.kv_heads, slots, shape.dim), stored or dtype
    )
    if shape.page_size:
        options["block_table"] = np.arange(cache.shape[0]).reshape(shape.batch, -1)
    lengths = np.full(shape.batch, shape.keys if length is None else length)
    return Job(partial(nk.decode_attention, q, cache, cache, lengths, **options), lnc, target)


def theirs(shape: Shape, peers: Peers, transposed_keys: bool = False) -> Job:
    """It knows one key head, so each of ours is a sequence of its own. It makes its own mask."""
    batch, heads = shape.batch * shape.kv_heads, shape.heads // shape.kv_heads
    tokens, dim, paged = shape.tokens, shape.dim, shape.page_size > 0
    config = {
        "bs": batch,
        "q_head": heads,
        "s_active": tokens,
        "curr_sprior": shape.keys,
        "full_sprior": shape.keys,
        "d_head": dim,
        "block_len": shape.page_size,
        "tp_k_prior": not transposed_keys,
        "strided_mm1": not paged,
        "use_pos_id": True,
        "qk_in_sb": True,
    }
    pages = shape.keys // shape.page_size if paged else 1
    cache = (batch * pages, shape.page_size, dim) if paged else (batch, 1, shape.keys, dim)
    arguments = {
        "q": nk.Spec((dim, batch * heads * tokens), "bfloat16"),
        "k_active": nk.Spec((dim, batch * tokens), "bfloat16"),
        "v_active": nk.Spec((batch, 1, tokens, dim), "bfloat16"),
        "k_prior": nk.Spec((batch, 1, dim, shape.keys) if transposed_keys else cache, "bfloat16"),
        "v_prior": nk.Spec(cache, "bfloat16"),
        "mask": nk.Spec((tokens, batch, heads, tokens), "uint8"),
        "rope_pos_ids": nk.Spec((batch, tokens), "float32"),
        "active_blocks_table": nk.Spec((batch, pages), "uint32") if paged else None,
    }
    return Job(partial(tkg_kernel(peers), cfg=config, **arguments), lnc=2, peer=True)


def their_best(shape: Shape, peers: Peers) -> Job:
    layouts = (False,) if shape.page_size else (False, True)
    return fastest(theirs(shape, peers, transposed) for transposed in layouts)


def tkg_kernel(peers: Peers) -> Kernel:
    library = str(peers.path("nki-library", "src/nkilib_src"))
    sys.path.insert(0, library)
    try:
        return nk.load(f"{Path(__file__).with_name('tkg_entry.py')}:decode")
    finally:
        sys.path.remove(library)


def _targets() -> list[Target]:
    targets = []
    for lnc in (1, 2):
        full = ours(LLAMA, lnc).profile()
        paged = ours(PAGED, lnc).profile().latency_us
        short = ours(LLAMA, lnc, 1024).profile().latency_us
        targets += [
            Target(f"{LLAMA}, LNC {lnc}: share of roofline", full.roofline_share, 0.85, "{:.1%}"),
            Target(
                f"Pages of 16, LNC {lnc}: time over contiguous",
                *(paged / full.latency_us, 1.15, "{:.2f}x"),
                at_most=True,
            ),
            Target(
                f"1024 keys in that cache, LNC {lnc}: share of the time",
                *(short / full.latency_us, 0.30, "{:.1%}"),
                at_most=True,
            ),
        ]
    drafts = ours(DRAFTS).profile().roofline_share
    return [*targets, Target(f"{DRAFTS}: share of roofline", drafts, 0.75, "{:.1%}")]


def _options_table() -> Table:
    variants: dict[str, dict[str, Any]] = {
        "none": {},
        "`return_lse`": {"return_lse": True},
        "`sinks`": {"sinks": nk.Spec((LLAMA.heads,), "float32")},
        "`softcap`": {"softcap": 50.0},
        "`window=1024`": {"window": 1024},
        "`splits=2`": {"splits": 2},
        "1024 keys in the cache": {"length": 1024},
        "fp8 cache": {"stored": "float8_e4m3"},
        "float32": {"dtype": "float32"},
        "at LNC 1": {"lnc": 1},
        "on trn1": {"target": "trn1", "lnc": 1},
        "on trn3": {"target": "trn3"},
    }
    reports = {name: ours(LLAMA, **options).profile() for name, options in variants.items()}
    return Table(
        f"Options at {LLAMA} (modelled)",
        ("Option", "Time (us)", "Of roofline", "Limit"),
        [
            (name, f"{r.latency_us:.0f}", f"{r.roofline_share:.0%}", r.limiting_engine)
            for name, r in reports.items()
        ],
    )


def run(peers: Peers) -> Section:
    rows = []
    shares: dict[str, list[float]] = {"nki-kernels": [], "attention_tkg, its best layout": []}
    for shape in SHAPES:
        report, same = ours(shape).profile(), theirs(shape, peers).profile().latency_us
        turned = same if shape.page_size else theirs(shape, peers, True).profile().latency_us
        best = min(same, turned)
        rows.append(
            (
                str(shape),
                f"{report.latency_us:.0f}",
                f"{report.least_hbm_bytes / report.latency_us / 1e3:.0f}",
                f"{report.roofline_share:.0%}",
                f"{same:.0f}",
                "" if shape.page_size else f"{turned:.0f}",
                f"{best / report.latency_us:.2f}x",
            )
        )
        for series, time in zip(shares.values(), (report.latency_us, best), strict=True):
            series.append(100 * report.roofline_us / time)
    columns = ["Shape", "Ours (us)", "GB/s", "Of roofline", "`attention_tkg` (us)"]
    columns += ["With K stored transposed (us)", "Speed-up on the faster"]
    gaps, gap_target = planner_gaps("Decode", {shape: ours(shape) for shape in TUNED})
    labels = [str(shape) for shape in SHAPES]
    return Section(
        "Decode",
        "Shapes are batch x heads/key heads x keys x dim, in bfloat16 on trn2 at LNC 2, with one "
        "new token and a full cache unless stated. The peer is nki-library's `attention_tkg`, "
        "unmodified and in the same model. It is handed its queries scaled and transposed, and is "
        f"timed both on our layout of K and on the transposed one that it prefers. {LIBRARY}",
        tables=[Table("Decoding one step (modelled)", columns, rows), _options_table(), gaps],
        plots=[
            Plot(
                "decode",
                "Decode's share of the roofline (modelled)",
                lambda figure: bars(figure.subplots(), labels, {**shares}, "% of the roofline"),
                (8.0, 5.0),
            )
        ],
        targets=[*_targets(), gap_target],
    )
