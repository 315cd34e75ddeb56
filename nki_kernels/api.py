"""All that `import nki_kernels as nk` offers."""

from .arrays import Spec
from .errors import KernelError, KernelWarning
from .ops.attention import attention
from .ops.attention_backward import Gradients, attention_backward
from .ops.decode_attention import decode_attention
from .ops.matmul import matmul
from .ops.matmul_chain import matmul_chain
from .ops.softmax import softmax
from .ops.tune import tune
from .plan.attention import AttentionPlan
from .plan.attention_backward import AttentionBackwardPlan
from .plan.matmul import MatmulPlan
from .runtime.benchmarking import benchmark
from .runtime.kernel import load
from .runtime.modes import baremetal, simulate
from .runtime.profiling import profile
from .runtime.report import Report
from .runtime.settings import using
from .runtime.timeline import timeline
from .sharding.describe import layout
from .sharding.dispatch import ShardError
from .sharding.layout import Layout
from .sharding.mesh import Mesh
from .sim.inexact import chip_errors
from .sim.rules import rules
from .tuning.cache import TuningWarning

__all__ = [
    "AttentionBackwardPlan",
    "AttentionPlan",
    "Gradients",
    "KernelError",
    "KernelWarning",
    "Layout",
    "MatmulPlan",
    "Mesh",
    "Report",
    "ShardError",
    "Spec",
    "TuningWarning",
    "attention",
    "attention_backward",
    "baremetal",
    "benchmark",
    "chip_errors",
    "decode_attention",
    "layout",
    "load",
    "matmul",
    "matmul_chain",
    "profile",
    "rules",
    "simulate",
    "softmax",
    "timeline",
    "tune",
    "using",
]
