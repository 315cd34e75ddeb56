"""8-bit weights: what they gain at Llama-3-8B's sizes, and what they cost SmolLM2 in perplexity.

It downloads that model from Hugging Face.
"""

import math
import platform
from collections.abc import Callable
from functools import partial
from itertools import product
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import nki_kernels as nk

from .harness import Job, Section, Table, Target
from .mlp import library_report
from .peers import MissingPeer, Peers

HIDDEN, INNER, VOCABULARY = 4096, 14336, 128_256
FORMATS: dict[str, Any] = {
    f"{dtype}{' in blocks' if block else ''}": {"dtype": dtype, "block": block}
    for block, dtype in product((None, 128), ("fp8", "int8"))
}
TOKENS, SPEED_UP = 8, 1.6
MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
CHAPTERS = ("execmodel", "objects", "import", "calls")

Convert = Callable[[nk.Spec], Any]


def run(peers: Peers) -> Section:
    times = {name: _times(call) for name, call in _workloads().items()}
    plain, *narrow = times[f"MLP, {TOKENS} tokens"]
    targets = [
        Target(f"The MLP at {TOKENS} tokens, {name} over bfloat16", plain / us, SPEED_UP, "{:.2f}x")
        for name, us in zip(FORMATS, narrow, strict=True)
    ]
    rows = [(name, *(f"{us:,.1f}" for us in each)) for name, each in times.items()]
    reports = (library_report(peers, TOKENS, INNER, codes) for codes in ("NONE", "ROW"))
    theirs = (f"{report.latency_us:.1f}" if report else "refused" for report in reports)
    rows.insert(1, ("The same in nki-library 2.29", *theirs, "", "", ""))
    speed = Table("Llama-3-8B on trn2 at LNC 2 (modelled, us)", ("", "bfloat16", *FORMATS), rows)
    method = (
        "Scales are for each channel, or for blocks of 128 x 128. The library's `mlp` has no "
        "residual, and takes the fastest of its tilings. Perplexity is that of "
        f"{MODEL} on the first {WINDOW} tokens of each of four topics of Python's reference "
        f"({', '.join(CHAPTERS)}, from `pydoc_data` of Python {platform.python_version()}), which "
        "it may have been trained on. Every linear layer is quantized, the head too. PyTorch then "
        "runs the model in float32 on the weights' values, so this is the cost of the weights' "
        "rounding alone: the kernels are held to "
        "[their own bounds](../../docs/quantization.md#accuracy)."
    )
    return Section("8-bit weights", method, [speed, _perplexities()], targets=targets)


def _spec(*shape: int) -> nk.Spec:
    return nk.Spec(shape, "bfloat16")


def _mlp(tokens: int, convert: Convert) -> None:
    x, shapes = _spec(tokens, HIDDEN), ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
    weights = (convert(_spec(*shape)) for shape in shapes)
    nk.gated_mlp(x, *weights, norm_weight=_spec(HIDDEN), residual=x)


def _linear(tokens: int, outputs: int, convert: Convert) -> None:
    nk.matmul(_spec(tokens, HIDDEN), convert(_spec(outputs, HIDDEN)), transpose_b=True)


def _qkv(convert: Convert) -> None:
    weights = (convert(_spec(rows, HIDDEN)) for rows in (HIDDEN, HIDDEN // 4, HIDDEN // 4))
    terms: dict[str, Any] = {
        "norm_weight": _spec(HIDDEN),
        "cos": _spec(1, 1, 128),
        "sin": _spec(1, 1, 128),
    }
    nk.qkv_projection(_spec(1, 1, HIDDEN), *weights, head_dim=128, **terms)


def _experts(convert: Convert) -> None:
    weights = convert(_spec(128, 2 * 768, 2048)), convert(_spec(128, 2048, 768))
    nk.moe(_spec(1, 2048), *weights, np.arange(8, dtype=np.int32)[None], _spec(1, 8))


def _workloads() -> dict[str, Callable[[Convert], None]]:
    return {
        f"MLP, {TOKENS} tokens": partial(_mlp, TOKENS),
        "MLP, 100 tokens": partial(_mlp, 100),
        "QKV projection, 1 token": _qkv,
        "Output projection, 1 token": partial(_linear, 1, HIDDEN),
        "Output projection, 128 tokens": partial(_linear, 128, HIDDEN),
        "Output projection, 2048 tokens": partial(_linear, 2048, HIDDEN),
        "Head, 1 token": partial(_linear, 1, VOCABULARY),
        "Qwen3-30B-A3B's experts, 1 token": _experts,
    }


def _times(call: Callable[[Convert], None]) -> list[float]:
    converts: list[Convert] = [
        lambda w: w,
        *(partial(nk.quantize, **each) for each in FORMATS.values()),
    ]
    return [Job(partial(call, convert), 2).profile().latency_us for convert in converts]


def _perplexities() -> Table:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import nki_kernels.torch as nkt

    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    except OSError as error:
        raise MissingPeer(f"{MODEL} could not be downloaded: {error}") from error
    windows = [torch.tensor(tokenizer(topics[name])["input_ids"][:WINDOW]) for name in CHAPTERS]
    wanted = torch.cat([window[1:] for window in windows])
    weights = {layer: layer.weight for layer in model.modules() if type(layer) is torch.nn.Linear}

    @torch.no_grad()
    def predictions() -> Any:
        return torch.cat([model(ids[None]).logits[0, :-1].log_softmax(-1) for ids in windows])

    def row(name: str, found: Any) -> tuple[str, ...]:
        perplexity = math.exp(torch.nn.functional.nll_loss(found, wanted))
        same = (found.argmax(-1) == likeliest).float().mean()
        return name, f"{perplexity:.3f}", f"{same:.1%}"

    likeliest = (before := predictions()).argmax(-1)
    rows = [row("As published", before)]
    for name, format in FORMATS.items():
        for layer, weight in weights.items():
            layer.weight = torch.nn.Parameter(nkt.quantize(weight, **format).dequantize())
        rows.append(row(name, predictions()))
    caption = f"SmolLM2 on {len(wanted):,} predicted tokens (measured)"
    return Table(caption, ("Weights", "Perplexity", "Same likeliest token"), rows)
