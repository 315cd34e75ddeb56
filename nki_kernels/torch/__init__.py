"""The kernels in PyTorch: custom ops, drop-ins for its functions and layers, and whole models.

Tensors on "neuron" or "xla" run on the chip, and CPU tensors in the simulator.
"""

try:
    import torch as _torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "nki_kernels.torch needs PyTorch: pip install 'nki-kernels[torch]'", name="torch"
    ) from error

from nki_kernels.torch.cache import append_kv
from nki_kernels.torch.experts_ops import moe, route
from nki_kernels.torch.explaining import explain
from nki_kernels.torch.functional import (
    attention,
    decode_attention,
    linear,
    matmul,
    matmul_chain,
    rms_norm,
    rope,
    softmax,
)
from nki_kernels.torch.grouped_ops import grouped_matmul, grouped_outer
from nki_kernels.torch.loss_ops import linear_cross_entropy
from nki_kernels.torch.mlp_ops import gated_activation, gated_mlp
from nki_kernels.torch.modules import Linear, register_attention, replace_linears, use_kernels
from nki_kernels.torch.profiling import ModelProfile, profile
from nki_kernels.torch.qkv_ops import qkv_projection
from nki_kernels.torch.quantized import Quantized
from nki_kernels.torch.quantizing import quantize, quantize_linears
from nki_kernels.torch.sdpa import scaled_dot_product_attention
from nki_kernels.torch.varlen import varlen_attention

__all__ = [
    "Linear",
    "ModelProfile",
    "Quantized",
    "append_kv",
    "attention",
    "decode_attention",
    "explain",
    "gated_activation",
    "gated_mlp",
    "grouped_matmul",
    "grouped_outer",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "matmul_chain",
    "moe",
    "profile",
    "qkv_projection",
    "quantize",
    "quantize_linears",
    "register_attention",
    "replace_linears",
    "rms_norm",
    "rope",
    "route",
    "scaled_dot_product_attention",
    "softmax",
    "use_kernels",
    "varlen_attention",
]

if _torch.distributed.is_available():
    from nki_kernels.torch import dtensor  # noqa: F401 (registers the sharding rules)
    from nki_kernels.torch.ring import ring_attention, zigzag_positions

    __all__ += ["ring_attention", "zigzag_positions"]
