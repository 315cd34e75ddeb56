"""A layer of experts, beside its roofline and nki-library's kernels."""

from functools import partial
from typing import Any

import numpy as np

import nki_kernels as nk

from . import library_moe
from .harness import Job, Section, Table, Target
from .library_moe import Layer, bfloat16
from .peers import Peers

WHOLE = "Qwen3-30B-A3B"
LAYERS = {
    WHOLE: Layer(128, 8, 2048, 768),
    "Qwen3-30B-A3B / 4": Layer(128, 8, 2048, 192),
    "gpt-oss-20b / 8": Layer(32, 4, 2880, 360, is_gpt_oss=True),
}
BUSIEST = 4
DECODE, PREFILL, TRAINED_TOKENS = (1, 32), (2048, 4096), 2048
METHOD = (
    'On trn2 at LNC 2 in bfloat16. "/ 4" is one device\'s share of the inner dimension. Tokens '
    "choose at random; skewed, the busiest expert has 4 times the mean. The roofline counts the "
    "real tokens and the experts in use. The peers are `moe_tkg` and `bwmm_shard_on_block` of "
    "nki-library's branch 2.29_release, with gpt-oss padded to 3072 x 384 as in its tests. The "
    "first runs only the chosen experts for one token, and all for 32. The second has the block "
    "that was fastest under even routing: 256 rows for gpt-oss, and else 128. Our times include "
    "the sort, which the host does for it at no cost. Targets take the worst case."
)


def routing(layer: Layer, tokens: int, skewed: bool) -> np.ndarray:
    """Random choices. If `skewed`, by a power law whose busiest expert has 4 times the mean."""
    noise = np.random.default_rng(0).gumbel(size=(tokens, layer.experts))
    for power in np.arange(0, 2, 0.01):
        ids = np.argsort(noise - power * np.log1p(np.arange(layer.experts)))[:, -layer.top_k :]
        if not skewed or np.bincount(ids.flat).max() >= BUSIEST * ids.size / layer.experts:
            return ids.astype(np.int32)
    raise ValueError(f"no routing of {tokens} tokens is so uneven")


def arguments(layer: Layer, ids: np.ndarray) -> dict[str, Any]:
    """Each model's weights lie as transformers stores them."""
    count, hidden, inner = layer.experts, layer.hidden, layer.inner
    way = -1 if layer.is_gpt_oss else 1
    given: dict[str, Any] = {
        "x": bfloat16(len(ids), hidden),
        "w_gate_up": bfloat16(count, *(2 * inner, hidden)[::way]),
        "w_down": bfloat16(count, *(hidden, inner)[::way]),
        "expert_ids": ids,
        "expert_weights": nk.Spec(ids.shape, "float32"),
    }
    if layer.is_gpt_oss:
        given |= {"gate_up_bias": bfloat16(count, 2 * inner), "down_bias": bfloat16(count, hidden)}
        given |= {"limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
        given |= {"transposed": True, "interleaved": True}
    return given


def peer_us(peers: Peers, layer: Layer, ids: np.ndarray) -> float:
    if len(ids) <= 128:
        job = library_moe.decode(peers, layer, ids, all_experts=len(ids) > 1)
    else:
        job = library_moe.prefill(peers, layer, ids, 256 if layer.is_gpt_oss else 128)
    return job.profile().latency_us


def training_us(layer: Layer) -> float:
    given = arguments(layer, routing(layer, TRAINED_TOKENS, skewed=False))

    def step() -> None:
        out, gate, up = nk.moe(**given, save=True)
        nk.moe_backward(**given, gate=gate, up=up, d_out=out)

    return Job(step, lnc=2).profile().latency_us


def run(peers: Peers) -> Section:
    rows, shares, speedups, times = [], {}, {}, {}
    for name, layer in LAYERS.items():
        for tokens in (*DECODE, *PREFILL):
            for skewed in (False, True) if tokens > 1 else (False,):
                ids, case = routing(layer, tokens, skewed), (name, tokens, skewed)
                ours = Job(partial(nk.moe, **arguments(layer, ids)), lnc=2).profile()
                shares[case] = ours.roofline_share
                row = [name, tokens, "skewed" if skewed else "even", f"{ours.latency_us:.0f}"]
                row += [f"{shares[case]:.0%}", "", ""]
                if name != WHOLE or tokens in DECODE:
                    theirs = peer_us(peers, layer, ids)
                    speedups[case] = theirs / ours.latency_us
                    row[-2:] = f"{theirs:.0f}", f"{speedups[case]:.2f}x"
                if (tokens, skewed) == (TRAINED_TOKENS, False):
                    times[name] = ours.latency_us, training_us(layer)
                rows.append(row)
    columns = ("Layer", "Tokens", "Routing", "Ours (us)", "Of roofline", "AWS (us)", "Speed-up")
    table = Table("`moe` (modelled)", columns, rows)
    targets = _targets(shares, speedups, times)
    return Section("Mixtures of experts", METHOD, [table, _training(times)], targets=targets)


def _training(times: dict[str, tuple[float, float]]) -> Table:
    rows = [(name, f"{one:.0f}", f"{both:.0f}") for name, (one, both) in times.items()]
    caption = f"Training `moe` on {TRAINED_TOKENS} tokens (modelled, us)"
    return Table(caption, ("Layer", "Forward", "Forward with `save`, and backward"), rows)


def _targets(shares: dict, speedups: dict, times: dict[str, tuple[float, float]]) -> list[Target]:
    def worst(figures: dict, names: Any, tokens: tuple[int, ...]) -> float:
        return min(
            x for (name, count, _), x in figures.items() if name in names and count in tokens
        )

    long, short, faster = "2048 and 4096 tokens", "1 and 32 tokens", "{:.2f}x"
    targets = [
        Target(f"{WHOLE}, {long}: of roofline", worst(shares, [WHOLE], PREFILL), 0.55, "{:.1%}"),
        Target(f"{WHOLE}, {short}: of roofline", worst(shares, [WHOLE], DECODE), 0.85, "{:.1%}"),
        Target(f"Every layer, {short}: speed-up", worst(speedups, LAYERS, DECODE), 1, faster),
    ]
    for name in (name for name in LAYERS if name != WHOLE):
        speedup = worst(speedups, [name], PREFILL)
        targets.append(Target(f"{name}, {long}: speed-up", speedup, 2, faster))
    for name, (one, both) in times.items():
        what = f"{name}: forward and backward over forward"
        targets.append(Target(what, both / one, 3.6, faster, at_most=True))
    return targets
