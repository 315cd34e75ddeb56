"""Whole models through `use_kernels`, on the meta device, beside two measured engines."""

import copy
from typing import Any

import torch
from transformers import LlamaConfig, Qwen3MoeConfig

import nki_kernels as nk
import nki_kernels.torch as nkt
from nki_kernels.chips import TRN2
from nki_kernels.torch.models.estimate import Estimate, Step

from .harness import Section, Table, Target
from .peers import Peers

LLAMA: Any = LlamaConfig(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, vocab_size=128256,
    max_position_embeddings=131072,
)  # fmt: skip
QWEN: Any = Qwen3MoeConfig(
    hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48,
    num_attention_heads=32, num_key_value_heads=4, vocab_size=151936,
    num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
)  # fmt: skip
QWEN.head_dim = 128
LONG = 4096
# Tokens: our target, and the measured times of NxD Inference and of the hand-built engine, in ms.
PREFILL = {256: (32, 69, 28.4), 1024: (108, 242, 104), LONG: (435, 606, 419)}
DECODE, DECODE_IN_8_BITS, TRAINING_SHARE = (27, 31.4, 23.5), 17, 0.85
METHOD = (
    "Batch 1 in bfloat16, on logical cores of trn2 at LNC 2, as `nki-kernels model` prints them. "
    "Our times are modelled: they add up the launches, and leave out the host and PyTorch's work "
    "outside the layers, which is the embedding and RoPE's angles. The engines were measured on "
    "a chip by xuanfeiren/enginesmith-llama8b-round011, whose own engine is written for this one "
    "model. So the columns compare a model with measurements. Qwen's times include two modelled "
    "all-reduces a layer, and each of its tokens chooses its experts at random, all equally likely."
)


def run(peers: Peers) -> Section:
    with nk.using(target="trn2", lnc=2):
        return _section()


def _section() -> Section:
    llama, qwen = Estimate(LLAMA), Estimate(QWEN, ways=4)
    rows: list[tuple] = []
    targets = []

    def add(what: str, step: Step, of_qwen: Step, bound: float, *measured: Any) -> None:
        rows.append((what, f"{step.us / 1e3:.1f}", *measured, f"{of_qwen.us / 1e3:.1f}"))
        targets.append(Target(f"Llama-3.1-8B, {what}", step.us / 1e3, bound, "{:.1f} ms", True))

    for tokens, figures in PREFILL.items():
        add(f"prefill of {tokens}", llama.prefill(1, tokens), qwen.prefill(1, tokens), *figures)
    add(f"decode at {LONG}", llama.decode(1, LONG), qwen.decode(1, LONG), *DECODE)
    small = [Estimate(*each).decode(1, LONG) for each in ((LLAMA, "fp8"), (QWEN, "fp8", 4))]
    add("the same with fp8 weights", small[0], small[1], DECODE_IN_8_BITS, "", "")

    step = _training_step_of_a_layer()
    arithmetic = sum(x.count for x in step.launches.pytorch if x.kind == "arithmetic")
    what = f"A layer's training step at {LONG} tokens"
    share = _useful_flops() / step.us * 1e6 / (2 * TRN2.peak_flops())
    targets.append(Target(f"{what}: share of peak", share, TRAINING_SHARE, "{:.1%}"))
    targets.append(Target("PyTorch's arithmetic ops in that step", arithmetic, 0, "{:.0f}", True))
    columns = ("Step", "Llama-3.1-8B, ours (modelled)", "NxD Inference (measured)")
    more = ("Hand-built (measured)", "Qwen3-30B-A3B split 4 ways, ours (modelled)")
    training = Table(
        "A layer's training step (modelled)",
        ("Time (ms)", "Of peak", "Launches", "PyTorch's arithmetic ops"),
        [(f"{step.us / 1e3:.1f}", f"{share:.0%}", step.launches.count, arithmetic)],
    )
    tables = [Table("Times (ms)", columns + more, rows), training]
    return Section("Whole models", METHOD, tables, [], targets)


def one_layer(**options: Any) -> Any:
    """Llama-3.1-8B with a single layer."""
    config = copy.deepcopy(LLAMA)
    config.num_hidden_layers = 1
    return nkt.use_kernels(Estimate(config).model, **options)


def _training_step_of_a_layer() -> Step:
    model = one_layer().model
    x = torch.empty(1, LONG, LLAMA.hidden_size, dtype=torch.bfloat16, device="meta")
    angles = model.rotary_emb(x, torch.empty(1, LONG, device="meta"))
    with nkt.profile() as launches:
        out = model.layers[0](x.requires_grad_(), position_embeddings=angles)
        torch.autograd.grad(out, [x, *model.layers[0].parameters()], torch.empty_like(out))
    return Step(LONG, launches, 0.0, 0)


def _useful_flops() -> float:
    """Three times the forward pass's, with half of attention's square. Nothing repeated counts."""
    hidden, keys = LLAMA.hidden_size, LLAMA.num_key_value_heads * LLAMA.head_dim
    weights = hidden * (2 * hidden + 2 * keys + 3 * LLAMA.intermediate_size)
    return 3 * (2 * LONG * weights + 2 * LONG * LONG * hidden)
