"""What padding, caches and packing cost through transformers, beside the direct call."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

import nki_kernels as nk
import nki_kernels.torch as nkt
from nki_kernels.torch.models.buckets import cache_argument

from .harness import Section, Table, Target
from .peers import Peers
from .whole_models import LLAMA, LONG, one_layer

CHUNK, DRAFTS, SAMPLES = 512, 8, 8
RATIO, LENGTHS, KERNELS = 1.15, 500, 60
METHOD = (
    "Attention's time in one layer of Llama-3.1-8B through `use_kernels`, on trn2 at LNC 2. The "
    "direct call is the op on the real tokens alone. Lengths reach the timing model as data, as "
    "they would reach a chip. A compiled model can't read its mask, so it always takes the kernel "
    "that follows the data. Static caches have 8,192 slots."
)
Inputs = Callable[[Any], dict[str, Any]]


def _ints(values: Any) -> Tensor:
    """On the meta device, where the open profile keeps their values."""
    return torch.as_tensor(values).to("meta")


def _ids(tokens: int) -> dict[str, Any]:
    return {"input_ids": _ints(torch.ones(1, tokens, dtype=torch.int64)), "logits_to_keep": 1}


def _padded(count: int) -> Inputs:
    def inputs(model: Any) -> dict[str, Any]:
        real = _ints(torch.arange(LONG)[None] >= count)
        return _ids(LONG) | {"attention_mask": real, "use_cache": False}

    return inputs


def _packed(declared: bool) -> Inputs:
    def inputs(model: Any) -> dict[str, Any]:
        bounds = _ints(torch.arange(0, LONG + 1, LONG // SAMPLES).int())
        more = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds} if declared else {}
        positions = _ints(torch.arange(LONG)[None] % (LONG // SAMPLES))
        return _ids(LONG) | more | {"position_ids": positions, "use_cache": False}

    return inputs


def _cached(static: bool, tokens: int) -> Inputs:
    """`tokens` more, which bring the cache to its full length."""

    def inputs(model: Any) -> dict[str, Any]:
        cache: Any = StaticCache(model.config, 2 * LONG) if static else DynamicCache()
        if static:
            cache.early_initialization(1, 8, 128, torch.bfloat16, torch.device("meta"))
            cache.layers[0].cumulative_length = _ints(LONG - tokens)
        elif tokens < LONG:
            held = torch.empty(1, 8, LONG - tokens, 128, dtype=torch.bfloat16, device="meta")
            cache.update(held, held, 0)
        return _ids(tokens) | cache_argument(model, cache)

    return inputs


def _direct(queries: int, keys: int, batch: int = 1) -> float:
    q = nk.Spec((batch, LLAMA.num_attention_heads, queries, 128), "bfloat16")
    k = nk.Spec((batch, LLAMA.num_key_value_heads, keys, 128), "bfloat16")
    if queries <= DRAFTS:
        return nk.profile(nk.decode_attention, q, k, k, [keys]).latency_us
    return nk.profile(nk.attention, q, k, k, causal=True).latency_us


CASES: dict[str, tuple[Inputs, tuple[int, ...]]] = {
    "A prompt of 4,096": (lambda _: _ids(LONG) | {"use_cache": False}, (LONG, LONG)),
    "with 3 pad tokens": (_padded(3), (LONG - 3, LONG - 3)),
    "with 1,024 pad tokens": (_padded(1024), (LONG - 1024, LONG - 1024)),
    "into a static cache": (_cached(True, LONG), (LONG, LONG)),
    "8 samples, by `position_ids`": (_packed(False), (CHUNK, CHUNK, SAMPLES)),
    "8 samples, by `cu_seq_lens`": (_packed(True), (CHUNK, CHUNK, SAMPLES)),
    "The last chunk of 512": (_cached(False, CHUNK), (CHUNK, LONG)),
    "the same, static": (_cached(True, CHUNK), (CHUNK, LONG)),
    "The last 8 tokens, as a draft": (_cached(False, DRAFTS), (DRAFTS, LONG)),
    "the same, static ": (_cached(True, DRAFTS), (DRAFTS, LONG)),
}


def _through(model: Any, inputs: Inputs, compiled: bool) -> float:
    torch.compiler.reset()
    call = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    with nkt.profile() as launches:
        call(**inputs(model))
    return sum(row.total_us for row in launches.rows if "attention" in row.op)


def _kernels_for_prompts() -> int:
    model = one_layer(pad_prompts=True)
    with nkt.profile() as launches:
        for length in random.Random(0).sample(range(1, LONG + 1), LENGTHS):
            model(**_ids(length))
    return launches.distinct


@torch.no_grad()
def run(peers: Peers) -> Section:
    rows, ratios = [], []
    with nk.using(target="trn2", lnc=2):
        model = one_layer()
        for name, (inputs, sizes) in CASES.items():
            direct = _direct(*sizes)
            both = [_through(model, inputs, compiled) / direct for compiled in (False, True)]
            rows.append((name, f"{direct:,.0f}", *(f"{ratio:.2f}x" for ratio in both)))
            ratios.append(both)
        kernels = _kernels_for_prompts()
    targets = [
        Target(f"The worst case, {how}", max(column), RATIO, "{:.2f}x", at_most=True)
        for how, column in zip(("eager", "compiled"), zip(*ratios, strict=True), strict=True)
    ]
    what = f"Kernels for {LENGTHS} prompt lengths up to {LONG:,}, with `pad_prompts`"
    targets.append(Target(what, kernels, KERNELS, "{:.0f}", at_most=True))
    columns = ("Batch", "Direct call (us)", "Through the model", "Compiled")
    return Section(
        "Real batches", METHOD, [Table("Attention (modelled)", columns, rows)], [], targets
    )
