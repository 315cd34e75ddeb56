"""Matmul and attention kernels for AWS Trainium, written in NKI, with a simulator for any CPU."""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Spec": "arrays",
    "KernelError": "errors",
    "KernelWarning": "errors",
    "using": "runtime.settings",
    "load": "runtime.kernel",
    "simulate": "runtime.modes",
    "baremetal": "runtime.modes",
    "profile": "runtime.profiling",
    "timeline": "runtime.timeline",
    "Report": "runtime.report",
    "benchmark": "runtime.benchmarking",
    "Mesh": "sharding.mesh",
    "MatmulPlan": "plan.matmul",
    "AttentionPlan": "plan.attention",
    "AttentionBackwardPlan": "plan.attention_backward",
    "Gradients": "ops.attention_backward",
    "matmul": "ops.matmul",
    "matmul_chain": "ops.matmul_chain",
    "softmax": "ops.softmax",
    "attention": "ops.attention",
    "attention_backward": "ops.attention_backward",
    "decode_attention": "ops.decode_attention",
    "tune": "ops.tune",
    "layout": "sharding.describe",
    "Layout": "sharding.layout",
    "ShardError": "sharding.dispatch",
    "TuningWarning": "tuning.cache",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nki_kernels' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nki_kernels.{_HOMES[name]}"), name)
