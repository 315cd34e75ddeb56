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
HEADS, KEY_HEADS = LLAMA.num_attention_heads, LLAMA.num_key_value_heads
RATIO, LENGTHS, KERNELS = 1.15, 500, 60
METHOD = (
    "Attention's time in one layer of Llama-3.1-8B through `use_kernels`, on trn2 at LNC 2. Static "
    "caches have 8,192 slots. *Dense* is the op on the real tokens alone, compiled for their "
    "number. The *direct call* is the op that one would call by hand. That is the dense one, "
    "except where one kernel has to serve any lengths: `varlen_attention` for 1,024 pad tokens, "
    "samples and a chunk in a static cache, and for a draft there, `decode_attention` with its "
    "length on the device. Lengths reach the timing model as data, as they would reach a chip."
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


def _heads(*shape: int) -> Tensor:
    return torch.empty(*shape, LLAMA.head_dim, dtype=torch.bfloat16, device="meta")


def _dense(queries: int, keys: int, batch: int = 1) -> None:
    q, k = _heads(batch, HEADS, queries), _heads(batch, KEY_HEADS, keys)
    if queries <= DRAFTS:
        nkt.decode_attention(q, k, k, [keys])
    else:
        nkt.attention(q, k, k, causal=True)


def _ragged(queries: int, keys: int, batch: int = 1) -> None:
    q, k = _heads(batch * queries, HEADS), _heads(batch * keys, KEY_HEADS)
    ends = (_ints(torch.arange(batch + 1).int() * length) for length in (queries, keys))
    nkt.varlen_attention(q, k, k, *ends, max_seqlen_q=queries, max_seqlen_k=keys, causal=True)


def _in_static_cache(queries: int, keys: int) -> None:
    cache = _heads(1, KEY_HEADS, 2 * LONG)
    nkt.decode_attention(_heads(1, HEADS, queries), cache, cache, _ints([keys]).int())


PLAIN = {"use_cache": False}
CASES: dict[str, tuple[Inputs, Callable[..., None], tuple[int, ...]]] = {
    "A prompt of 4,096": (lambda _: _ids(LONG) | PLAIN, _dense, (LONG, LONG)),
    "with 3 pad tokens": (_padded(3), _dense, (LONG - 3, LONG - 3)),
    "with 1,024 pad tokens": (_padded(1024), _ragged, (LONG - 1024, LONG - 1024)),
    "into a static cache": (_cached(True, LONG), _dense, (LONG, LONG)),
    "8 samples, by `position_ids`": (_packed(False), _ragged, (CHUNK, CHUNK, SAMPLES)),
    "8 samples, by `cu_seq_lens`": (_packed(True), _ragged, (CHUNK, CHUNK, SAMPLES)),
    "The last chunk of 512": (_cached(False, CHUNK), _dense, (CHUNK, LONG)),
    "into a static cache ": (_cached(True, CHUNK), _ragged, (CHUNK, LONG)),
    "The last 8 tokens, as a draft": (_cached(False, DRAFTS), _dense, (DRAFTS, LONG)),
    "into a static cache  ": (_cached(True, DRAFTS), _in_static_cache, (DRAFTS, LONG)),
}


def _direct(call: Callable[..., None], sizes: tuple[int, ...]) -> float:
    with nkt.profile() as launches:
        call(*sizes)
    return launches.total_us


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
        for name, (inputs, call, sizes) in CASES.items():
            both = [_through(model, inputs, compiled) for compiled in (False, True)]
            times = _direct(_dense, sizes), _direct(call, sizes), *both
            rows.append((name.strip(), *(f"{us:,.0f}" for us in times)))
            ratios.append([us / times[1] for us in both])
        kernels = _kernels_for_prompts()
    targets = [
        Target(
            f"Against the direct call at worst, {how}", max(column), RATIO, "{:.2f}x", at_most=True
        )
        for how, column in zip(("eager", "compiled"), zip(*ratios, strict=True), strict=True)
    ]
    what = f"Kernels for {LENGTHS} prompt lengths up to {LONG:,}, with `pad_prompts`"
    targets.append(Target(what, kernels, KERNELS, "{:.0f}", at_most=True))
    columns = ("Batch", "Dense", "Direct call", "Through the model", "Compiled")
    return Section(
        "Real batches", METHOD, [Table("Attention (modelled, us)", columns, rows)], [], targets
    )
