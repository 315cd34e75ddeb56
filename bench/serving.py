"""Serving: ragged batches, fp8 caches, appending, and how many kernels a server compiles."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import nki_kernels as nk
from bench.decode import LLAMA, Shape, ours, their_best
from bench.harness import LIBRARY, Job, Section, Table, Target
from bench.peers import Peers
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.launches import intercepting
from nki_kernels.runtime.profiling import launches_of, outputs_of, report_of

RAGGED = np.array([512] * 31 + [8192])
PAGE_SIZE, LONGEST, CHUNK, STEPS = 16, 8192, 512, 1000
Draw = Callable[[np.random.Generator, int], np.ndarray]
DRAWS: dict[str, Draw] = {
    "uniform": lambda rng, batch: rng.integers(1, LONGEST + 1, batch),
    "log-uniform": lambda rng, batch: np.ceil(LONGEST ** rng.random(batch)).astype(int),
    "uniform up to a log-uniform bound": lambda rng, batch: rng.integers(
        1, int(LONGEST ** rng.random()) + 1, batch
    ),
}


def on_device_us(job: Job) -> float:
    """The time of a decode whose lengths the host can't read, though the model follows them."""
    call: Any = job.call
    *arrays, lengths = call.args
    record = launches_of(lambda: None)

    def launch(each: Launch) -> Any:
        each = replace(each, arguments=each.arguments | {"lengths": lengths.astype("i4")[None]})
        record.phases[0].append(each.recorded())
        return outputs_of(each)

    with nk.using(target=job.target, lnc=job.lnc), intercepting(launch):
        call.func(*arrays, nk.Spec(lengths.shape, "int32"), **call.keywords)
        return report_of(record).latency_us


def _ragged(peers: Peers) -> tuple[Table, list[Target]]:
    drawn = DRAWS["log-uniform"](np.random.default_rng(0), 32)
    rows, targets = [], []
    batches = {
        "31 x 512 and 1 x 8192": RAGGED,
        "31 x 600 and 1 x 8192": np.maximum(RAGGED, 600),
        "31 empty and 1 x 8192": RAGGED * (RAGGED > 512),
        "32 log-uniform": drawn,
    }
    for name, lengths in batches.items():
        for page_size in (0, PAGE_SIZE) if lengths is RAGGED else (PAGE_SIZE,):
            shape = Shape(batch=len(lengths), page_size=page_size)
            job = ours(shape, length=lengths)
            report, hidden_us = job.profile(), on_device_us(job)
            shares = report.roofline_share, report.roofline_us / hidden_us
            title = name + f", pages of {page_size}" * (page_size > 0)
            times = (
                f"{us:.0f} ({share:.0%})"
                for us, share in zip((report.latency_us, hidden_us), shares, strict=True)
            )
            rows.append([title, *times, f"{_by_length_us(shape, peers):.0f}" * (lengths is RAGGED)])
            if lengths is RAGGED:
                targets += [
                    Target(f"{title}: share of roofline", shares[0], 0.7, "{:.1%}"),
                    Target("The same with lengths on the device", shares[1], 0.6, "{:.1%}"),
                ]
    columns = ["Keys", "Ours, us", "Lengths on the device, us", "`attention_tkg`, two calls, us"]
    return Table(
        "Ragged batches, with the share of the roofline (modelled)", columns, rows
    ), targets


def _by_length_us(shape: Shape, peers: Peers) -> float:
    """The peer reads one length of every sequence, so it is given a call for each."""
    groups = zip(*np.unique(RAGGED, return_counts=True), strict=True)
    shapes = (shape._replace(batch=int(count), keys=int(keys)) for keys, count in groups)
    return sum(their_best(each, peers).profile().latency_us for each in shapes)


def _fp8_targets() -> Iterator[Target]:
    for shape in (LLAMA, LLAMA._replace(page_size=PAGE_SIZE)):
        wide, narrow = (ours(shape, stored=x).profile() for x in ("bfloat16", "float8_e4m3"))
        yield Target(
            f"{shape}: speed-up of fp8", wide.latency_us / narrow.latency_us, 1.5, "{:.2f}x"
        )


def _heads(batch: int, heads: int, tokens: int) -> nk.Spec:
    return nk.Spec((batch, heads, tokens, LLAMA.dim), "bfloat16")


POOL = _heads(8192, LLAMA.kv_heads, PAGE_SIZE)


def _append(table: np.ndarray, positions: Any, tokens: int) -> None:
    new = _heads(len(table), LLAMA.kv_heads, tokens)
    nk.append_kv(POOL, POOL, new, new, positions, block_table=table)


def _table(lengths: np.ndarray) -> np.ndarray:
    """Each sequence writes to pages of its own."""
    entries = np.arange(-(-lengths.max() // PAGE_SIZE))
    own = POOL.shape[0] // len(lengths)
    return entries % own + own * np.arange(len(lengths))[:, None]


def _step(rng: np.random.Generator, draw: Draw) -> None:
    """A batch appends a token and decodes, and one prompt gets a chunk further."""
    lengths = draw(rng, int(rng.integers(1, 65)))
    _append(table := _table(lengths), lengths - 1, 1)
    nk.decode_attention(
        _heads(len(lengths), LLAMA.heads, 1), POOL, POOL, lengths, block_table=table
    )
    (keys,) = prompt = draw(rng, 1)
    queries, q = (keys - 1) % CHUNK + 1, nk.Spec((CHUNK, LLAMA.heads, LLAMA.dim), "bfloat16")
    _append(table := _table(prompt), prompt - queries, queries)
    nk.varlen_attention(q, POOL, POOL, [0, queries], [0, keys], block_table=table, causal=True)


def kernels_compiled(draw: Draw, steps: int = STEPS) -> dict[str, int]:
    """By the kernel's name. No launch is traced: each gives what stands in for its results."""
    keys: dict[str, set] = {}

    def launch(each: Launch) -> Any:
        keys.setdefault(each.source.name, set()).add(each.key)
        return each.arguments.get("q")

    rng = np.random.default_rng(0)
    with nk.using(target="trn2", lnc=2), intercepting(launch):
        for _ in range(steps):
            _step(rng, draw)
    return {name: len(found) for name, found in sorted(keys.items())}


def _appends() -> Table:
    rows = []
    for batch, tokens in ((1, 1), (64, 1), (1, 512), (1, 4096)):
        lengths = np.full(batch, tokens)
        report = Job(partial(_append, _table(lengths), lengths - tokens, tokens), lnc=2).profile()
        rows.append(
            [f"{batch} x {tokens}", f"{report.latency_us:.0f}", f"{report.roofline_share:.0%}"]
        )
    return Table(
        "`append_kv` to pages of 16 (modelled)",
        ["Sequences x tokens", "Time, us", "Of roofline"],
        rows,
    )


def run(peers: Peers) -> Section:
    ragged, targets = _ragged(peers)
    counts = {name: kernels_compiled(draw) for name, draw in DRAWS.items()}
    names = list(counts["uniform"])
    compiled = Table(
        f"Distinct kernels in {STEPS:,} steps, by how the lengths are drawn",
        ["Lengths", *(f"`{name}`" for name in names)],
        [[draw, *(found[name] for name in names)] for draw, found in counts.items()],
    )
    most = max(sum(found.values()) for found in counts.values())
    what = f"Kernels that {STEPS:,} serving steps compile, at worst"
    return Section(
        "Serving",
        "32/8 heads of 128 in bfloat16, on trn2 at LNC 2, in a cache of 8,192 slots a sequence. "
        "The roofline counts only the keys in use. In a serving step 1 to 64 sequences append a "
        f"token and decode, and one prompt appends a chunk and attends, in a q of {CHUNK} rows. "
        f"{LIBRARY}",
        tables=[ragged, _appends(), compiled],
        targets=[*targets, *_fp8_targets(), Target(what, most, 40, "{:.0f}", True, "counted")],
    )
