"""For every op, a strategy that draws each argument on its own.

Only sizes depend on one another: they share a budget, so that a case takes a fraction of a second.
`effort` multiplies that budget.
"""

import functools

from tests.checks.strategies.attention import attentions, gradients
from tests.checks.strategies.caches import appends, decodes
from tests.checks.strategies.experts import (
    grouped_matmuls,
    grouped_outers,
    mixture_gradients,
    mixtures,
    routing_gradients,
    routings,
)
from tests.checks.strategies.loss import losses
from tests.checks.strategies.matmul import chains, matmuls
from tests.checks.strategies.mlp import gatings, mlp_gradients, mlps
from tests.checks.strategies.qkv import projections
from tests.checks.strategies.rows import (
    norms,
    rotations,
    slopes,
    softmax_gradients,
    softmaxes,
    swaps,
)
from tests.checks.strategies.varlen import ragged_batches, ragged_gradients

STRATEGIES = {
    "matmul": matmuls,
    "matmul_chain": chains,
    "gated_mlp": mlps,
    "gated_mlp_backward": mlp_gradients,
    "gated_activation": gatings,
    "gated_activation_backward": functools.partial(gatings, op="gated_activation_backward"),
    "grouped_matmul": grouped_matmuls,
    "grouped_outer": grouped_outers,
    "route": routings,
    "route_backward": routing_gradients,
    "moe": mixtures,
    "moe_backward": mixture_gradients,
    "linear_cross_entropy": losses,
    "linear_cross_entropy_backward": functools.partial(losses, op="linear_cross_entropy_backward"),
    "softmax": softmaxes,
    "softmax_backward": softmax_gradients,
    "rms_norm": norms,
    "rms_norm_backward": functools.partial(norms, op="rms_norm_backward"),
    "rope": rotations,
    "rope_backward": functools.partial(rotations, op="rope_backward"),
    "swap_heads": swaps,
    "qkv_projection": projections,
    "activation_backward": slopes,
    "attention": attentions,
    "attention_backward": gradients,
    "decode_attention": decodes,
    "append_kv": appends,
    "varlen_attention": ragged_batches,
    "varlen_attention_backward": ragged_gradients,
}
