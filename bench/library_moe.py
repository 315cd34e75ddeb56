"""nki-library's kernels for experts, called as its tests call them."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import nki_kernels as nk
from nki_kernels.kernels.spans import ceil_div, round_up

from .harness import Job
from .peers import LIBRARY_2_29, Peers

FOLDER = "src/nkilib_src/nkilib/core/moe"


@dataclass(frozen=True)
class Layer:
    experts: int
    top_k: int
    hidden: int
    inner: int
    is_gpt_oss: bool = False

    @property
    def padded(self) -> tuple[int, int]:
        """Hidden and inner as the library's tests have them: 3072 and 384 for 2880 and 360."""
        return round_up(self.hidden, 512), round_up(self.inner, 64)


def bfloat16(*shape: int) -> nk.Spec:
    return nk.Spec(shape, "bfloat16")


def prefill(peers: Peers, layer: Layer, ids: np.ndarray, block: int) -> Job:
    """`bwmm_shard_on_block`. The host sorts the tokens into its blocks, at no cost."""
    kernel, module = _loaded(peers, "moe_cte/bwmm_shard_on_block.py:bwmm_shard_on_block")
    (hidden, inner), count, types = layer.padded, layer.experts, module.common_types
    blocks = ceil_div(ids.size - (count - 1), block) + count - 1
    tokens, experts = np.full((blocks, block), -1, np.int32), np.full(blocks, count - 1, np.int32)
    first = 0
    for expert in range(count):
        own = np.nonzero(ids == expert)[0]
        tokens[first:].reshape(-1)[: own.size] = own
        experts[first : first + ceil_div(own.size, block)] = expert
        first += ceil_div(own.size, block)
    arguments = {
        "hidden_states": bfloat16(len(ids), hidden),
        "expert_affinities_masked": bfloat16(len(ids) * count, 1),
        "gate_up_proj_weight": bfloat16(count, hidden, 2, inner),
        "down_proj_weight": bfloat16(count, inner, hidden),
        "block_size": block,
        "token_position_to_id": tokens.reshape(-1),
        "block_to_expert": experts.reshape(-1, 1),
        "skip_dma": module.SkipMode(True, True),
    }
    if layer.is_gpt_oss:
        arguments |= {"gate_and_up_proj_bias": bfloat16(count, 2, inner), **_CLAMPS}
        arguments |= {"down_proj_bias": bfloat16(count, hidden)}
        arguments |= {"activation_function": types.ActFnType.Swish}
    return Job(partial(kernel, **arguments), lnc=2, peer=True)


def decode(peers: Peers, layer: Layer, ids: np.ndarray, all_experts: bool) -> Job:
    """`moe_tkg`, which runs every expert or each token's own."""
    kernel, module = _loaded(peers, "moe_tkg/moe_tkg.py:moe_tkg")
    (hidden, inner), count = layer.padded, layer.experts
    arguments = {
        "hidden_input": bfloat16(len(ids), hidden),
        "expert_gate_up_weights": bfloat16(count, hidden, 2, inner),
        "expert_down_weights": bfloat16(count, inner, hidden),
        "expert_affinities": nk.Spec((len(ids), count), "float32"),
        "expert_index": ids,
        "is_all_expert": all_experts,
        "rank_id": np.zeros((1, 1), np.int32) if all_experts else None,
        "expert_affinities_scaling_mode": module.ExpertAffinityScaleMode.POST_SCALE,
    }
    if layer.is_gpt_oss:
        arguments |= {"expert_gate_up_bias": bfloat16(count, 2, inner), **_CLAMPS}
        arguments |= {"expert_down_bias": bfloat16(count, hidden)}
        arguments |= {"activation_fn": module.ActFnType.Swish}
    return Job(partial(kernel, **arguments), lnc=2, peer=True)


_CLAMPS = {"gate_clamp_upper_limit": 7.0, "up_clamp_upper_limit": 8.0, "up_clamp_lower_limit": -6.0}


@cache
def _loaded(peers: Peers, reference: str) -> tuple[Any, Any]:
    kernel = nk.load(f"{peers.tree_at('nki-library', LIBRARY_2_29) / FOLDER}/{reference}")
    return kernel, kernel.source.imported(simulated=True)
