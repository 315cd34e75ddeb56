"""Serve a Llama-like model with continuous batching on a paged cache, and compare with stock.

python examples/serve.py [HuggingFaceTB/SmolLM2-135M-Instruct] [--new-tokens 12]

Each step packs the next tokens of all running requests: one of each that is decoding, and as much
of the prompts as fits. A request that ends frees its pages, and a waiting one takes its place.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from comparison import OnlyKernels, require
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import nki_kernels.torch as nkt

PROMPTS = [
    "The capital of France is",
    "A matrix can be multiplied quickly by cutting it into tiles, which is why a chip that has",
    "Once upon a time",
    "Water boils at",
]
ROWS = PAGE_SIZE = 16
"""Every step is padded to so many tokens, so its matmuls compile once. Padding writes page 0."""
MOST_RUNNING = 3


@dataclass
class Request:
    tokens: list[int]
    """The prompt, and then what has been generated."""
    most: int
    """How long that may get."""
    cached: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def pages_needed(self) -> int:
        return -(-self.most // PAGE_SIZE)


class Server:
    def __init__(self, model: Any, pages: int) -> None:
        self.model, self.config, self.free = model, model.config, list(range(1, pages))
        shape = (pages, self.config.num_key_value_heads, PAGE_SIZE, self.config.head_dim)
        self.pools = [
            [model.lm_head.weight.new_empty(shape) for _ in "kv"] for _ in model.model.layers
        ]

    def serve(self, requests: list[Request], end: int | None = None) -> None:
        """Extend each request greedily, until it is full or has the token `end`."""
        if any(each.pages_needed > len(self.free) for each in requests):
            raise ValueError("a request is longer than the whole cache: give the server more pages")
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            while (
                waiting
                and len(running) < MOST_RUNNING
                and waiting[0].pages_needed <= len(self.free)
            ):
                running.append(new := waiting.popleft())
                new.pages = [self.free.pop() for _ in range(new.pages_needed)]
            for request in self._step(running):
                if len(request.tokens) == request.most or request.tokens[-1] == end:
                    running = [each for each in running if each is not request]
                    self.free += request.pages

    def _step(self, running: list[Request]) -> list[Request]:
        """Run one batch, those that decode first. Gives the requests that got a token."""
        batch, room = [], ROWS
        for request in sorted(running, key=lambda each: len(each.tokens) - each.cached):
            if count := min(room, len(request.tokens) - request.cached):
                batch.append((request, count))
                room -= count
        chosen, answered = self._logits(batch).argmax(-1).tolist(), []
        for (request, count), end in zip(batch, accumulate(n for _, n in batch), strict=True):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(chosen[end - 1])
                answered.append(request)
        return answered

    def _logits(self, batch: list[tuple[Request, int]]) -> Tensor:
        """To the projection, which writes the cache, every token is a sequence of its own."""
        width, base = max(len(request.pages) for request, _ in batch), self.model.model
        table = [request.pages + [0] * (width - len(request.pages)) for request, _ in batch]
        rows = [
            (request.tokens[position], position, pages)
            for (request, count), pages in zip(batch, table, strict=True)
            for position in range(request.cached, request.cached + count)
        ]
        rows += [(0, slot, [0] * width) for slot in range(len(rows), ROWS)]
        ids, positions, pages_by_row = (torch.tensor(each) for each in zip(*rows, strict=True))
        x, eps = base.embed_tokens(ids[:, None].to(self.model.device)), self.config.rms_norm_eps
        cos, sin = base.rotary_emb(x, positions[:, None].to(x.device))
        for layer, (k_pool, v_pool) in zip(base.layers, self.pools, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            q, _, _ = nkt.qkv_projection(
                x, attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight,
                head_dim=self.config.head_dim, norm_weight=layer.input_layernorm.weight, eps=eps,
                cos=cos, sin=sin, k_cache=k_pool, v_cache=v_pool, positions=positions,
                block_table=pages_by_row,
            )  # fmt: skip
            mixed = _attend(q, k_pool, v_pool, batch, table)
            x = nkt.linear(mixed.reshape(ROWS, 1, -1), attention.o_proj.weight, residual=x)
            x = nkt.gated_mlp(
                x, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight,
                norm_weight=layer.post_attention_layernorm.weight, eps=eps, residual=x,
            )  # fmt: skip
        return nkt.linear(
            nkt.rms_norm(x[:, 0], base.norm.weight, eps=eps), self.model.lm_head.weight
        )


def _attend(
    q: Tensor, k_pool: Tensor, v_pool: Tensor, batch: list[tuple[Request, int]], table: list
) -> Any:
    """Decode if every request has one token, and else a batch that mixes that with prefill."""
    counts, lengths = [n for _, n in batch], [request.cached + n for request, n in batch]
    if max(counts) == 1:
        spare = ROWS - len(batch)
        lengths, table = lengths + [0] * spare, table + table[:1] * spare
        return nkt.decode_attention(q, k_pool, v_pool, lengths, block_table=table)
    cu_seqlens = ([0, *accumulate(each)] for each in (counts, lengths))
    return nkt.varlen_attention(
        q[:, :, 0], k_pool, v_pool, *cu_seqlens, block_table=table, causal=True
    )


@torch.no_grad()
def compare(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    """Requests ask for different numbers of tokens, so that they end at different steps."""
    requests = [
        Request(list(prompt), len(prompt) + max(1, new_tokens >> index % 2))
        for index, prompt in enumerate(prompts)
    ]
    pages = 1 + MOST_RUNNING * max(each.pages_needed for each in requests)
    server, end = Server(model, pages), model.config.eos_token_id
    with OnlyKernels():
        server.serve(requests, end)
    stock = [
        model.generate(
            torch.tensor([prompt]), do_sample=False, max_length=request.most, pad_token_id=end
        )
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    served = [request.tokens for request in requests]
    require(
        served == [each[0].tolist() for each in stock], "the tokens are those of stock generation"
    )
    require(sorted(server.free) == list(range(1, pages)), "every page is free again")
    return served


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("model", nargs="?", default=default, help="name or folder")
    parser.add_argument("--new-tokens", type=int, default=12, help="the most of a request")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    loaded = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    for tokens in compare(loaded, tokenizer(PROMPTS).input_ids, options.new_tokens):
        print(repr(tokenizer.decode(tokens)))
