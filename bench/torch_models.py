"""How long GPT-2 takes in the simulator, beside stock PyTorch. Measured on this host."""

import copy
import os
import platform
import sys
import time
from typing import Any

from threadpoolctl import threadpool_limits

from .harness import Section, Table, Target
from .peers import Peers

TOKENS = 128
REPEATS = 3


def preparations() -> int:
    """How often, so far, a planner or the kernel loader has missed its cache."""
    homes = ("nki_kernels.core.plans", "nki_kernels.runtime.source")
    modules = [module for name, module in sys.modules.items() if name.startswith(homes)]
    caches = {x for module in modules for x in vars(module).values() if hasattr(x, "cache_info")}
    return sum(cache.cache_info().misses for cache in caches)


def _seconds(model: Any, tokens: Any) -> float:
    start = time.process_time()
    model(tokens)
    return time.process_time() - start


def run(peers: Peers) -> Section:
    import torch
    from transformers import AutoModelForCausalLM, GPT2Config

    import nki_kernels.torch as nkt

    torch.set_num_threads(1)
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(GPT2Config()).eval()
    model = nkt.use_kernels(copy.deepcopy(stock))
    tokens = torch.randint(stock.config.vocab_size, (1, TOKENS))
    with torch.no_grad(), threadpool_limits(1):
        with nkt.profile() as launches:
            first = _seconds(model, tokens)
        prepared = preparations()
        ours = min(_seconds(model, tokens) for _ in range(REPEATS))
        again = preparations() - prepared
        theirs = min(_seconds(stock, tokens) for _ in range(REPEATS))

    times = {"Stock PyTorch": theirs, "Simulated, first call": first, "Simulated, repeated": ours}
    host = f"{platform.machine()}, {os.cpu_count()} cores"
    return Section(
        title="GPT-2 in PyTorch",
        method=(
            f"A forward pass of GPT-2 (124M, random weights, float32) over {TOKENS} tokens, with "
            f"every linear layer and attention call in the simulator: {launches.count} launches. "
            f"Times are CPU time on one thread, the best of {REPEATS} but for the first call."
        ),
        tables=[
            Table(
                f"Measured on the host ({host}).",
                ("Forward pass", "Seconds", "Times stock"),
                [(name, f"{value:.2f}", f"{value / theirs:.1f}") for name, value in times.items()],
            )
        ],
        targets=[
            Target(
                "GPT-2 simulated, over stock PyTorch",
                ours / theirs,
                30,
                "{:.1f}x",
                True,
                "measured",
            ),
            Target("Plans and loads in a repeated call", again, 0, "{:.0f}", True, "measured"),
        ],
    )
