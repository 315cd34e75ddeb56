"""All that `import nki_kernels as nk` offers."""

from .arrays import Spec
from .core.quantized import Quantized
from .errors import KernelError, KernelWarning
from .ops.attention.append import append_kv
from .ops.attention.backward import Gradients, attention_backward
from .ops.attention.backward_plan import AttentionBackwardPlan
from .ops.attention.decode import decode_attention
from .ops.attention.forward import attention
from .ops.attention.forward_plan import AttentionPlan
from .ops.attention.varlen import varlen_attention
from .ops.attention.varlen_backward import varlen_attention_backward
from .ops.attention.varlen_plan import VarlenPlan
from .ops.experts.backward import MoeGradients, moe_backward
from .ops.experts.forward import moe
from .ops.experts.route import route, route_backward
from .ops.grouped.outer import grouped_outer
from .ops.grouped.product import grouped_matmul
from .ops.loss.backward import linear_cross_entropy_backward
from .ops.loss.forward import linear_cross_entropy
from .ops.matmul.chain import matmul_chain
from .ops.matmul.plan import MatmulPlan
from .ops.matmul.product import matmul
from .ops.matmul.quantize import quantize
from .ops.mlp.activation import gated_activation, gated_activation_backward
from .ops.mlp.backward import gated_mlp_backward
from .ops.mlp.forward import gated_mlp
from .ops.qkv.projection import qkv_projection
from .ops.rows.rms_norm import rms_norm
from .ops.rows.rms_norm_backward import rms_norm_backward
from .ops.rows.rope import rope, rope_backward
from .ops.rows.softmax import softmax
from .ops.rows.softmax_backward import softmax_backward
from .runtime.benchmarking import benchmark
from .runtime.kernel import load
from .runtime.modes import baremetal, simulate
from .runtime.profiling import profile
from .runtime.report import Report
from .runtime.settings import using
from .runtime.timeline import timeline
from .sharding.dispatch import ShardError
from .sharding.layout import Layout
from .sharding.mesh import Mesh
from .sharding.run import layout
from .sim.inexact import chip_errors
from .sim.looping import worst_case
from .sim.rules import rules
from .tuning.cache import TuningWarning
from .tuning.tune import tune

__all__ = [
    "AttentionBackwardPlan",
    "AttentionPlan",
    "Gradients",
    "KernelError",
    "KernelWarning",
    "Layout",
    "MatmulPlan",
    "Mesh",
    "MoeGradients",
    "Quantized",
    "Report",
    "ShardError",
    "Spec",
    "TuningWarning",
    "VarlenPlan",
    "append_kv",
    "attention",
    "attention_backward",
    "baremetal",
    "benchmark",
    "chip_errors",
    "decode_attention",
    "gated_activation",
    "gated_activation_backward",
    "gated_mlp",
    "gated_mlp_backward",
    "grouped_matmul",
    "grouped_outer",
    "layout",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "load",
    "matmul",
    "matmul_chain",
    "moe",
    "moe_backward",
    "profile",
    "qkv_projection",
    "quantize",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "route",
    "route_backward",
    "rules",
    "simulate",
    "softmax",
    "softmax_backward",
    "timeline",
    "tune",
    "using",
    "varlen_attention",
    "varlen_attention_backward",
    "worst_case",
]
