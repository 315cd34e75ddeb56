"""The ops that PyTorch, `verify`, `compile` and the commands' checks offer."""

from nki_kernels.ops.attention.append import APPEND_KV
from nki_kernels.ops.attention.backward import ATTENTION_BACKWARD
from nki_kernels.ops.attention.decode import DECODE_ATTENTION
from nki_kernels.ops.attention.forward import ATTENTION
from nki_kernels.ops.attention.varlen import VARLEN_ATTENTION
from nki_kernels.ops.attention.varlen_backward import VARLEN_ATTENTION_BACKWARD
from nki_kernels.ops.experts.backward import MOE_BACKWARD
from nki_kernels.ops.experts.forward import MOE
from nki_kernels.ops.experts.route import ROUTE, ROUTE_BACKWARD
from nki_kernels.ops.grouped.outer import GROUPED_OUTER
from nki_kernels.ops.grouped.product import GROUPED_MATMUL
from nki_kernels.ops.loss.backward import LINEAR_CROSS_ENTROPY_BACKWARD
from nki_kernels.ops.loss.forward import LINEAR_CROSS_ENTROPY
from nki_kernels.ops.matmul.chain import MATMUL_CHAIN
from nki_kernels.ops.matmul.product import MATMUL
from nki_kernels.ops.mlp.activation import GATED_ACTIVATION, GATED_ACTIVATION_BACKWARD
from nki_kernels.ops.mlp.backward import GATED_MLP_BACKWARD
from nki_kernels.ops.mlp.forward import GATED_MLP
from nki_kernels.ops.qkv.projection import QKV_PROJECTION
from nki_kernels.ops.rows.activation_backward import ACTIVATION_BACKWARD
from nki_kernels.ops.rows.rms_norm import RMS_NORM
from nki_kernels.ops.rows.rms_norm_backward import RMS_NORM_BACKWARD
from nki_kernels.ops.rows.rope import ROPE, ROPE_BACKWARD
from nki_kernels.ops.rows.softmax import SOFTMAX
from nki_kernels.ops.rows.softmax_backward import SOFTMAX_BACKWARD
from nki_kernels.ops.rows.swap_heads import SWAP_HEADS

OPS = {
    op.name: op
    for op in (
        MATMUL,
        MATMUL_CHAIN,
        GATED_MLP,
        GATED_MLP_BACKWARD,
        GATED_ACTIVATION,
        GATED_ACTIVATION_BACKWARD,
        GROUPED_MATMUL,
        GROUPED_OUTER,
        ROUTE,
        ROUTE_BACKWARD,
        MOE,
        MOE_BACKWARD,
        LINEAR_CROSS_ENTROPY,
        LINEAR_CROSS_ENTROPY_BACKWARD,
        SOFTMAX,
        SOFTMAX_BACKWARD,
        RMS_NORM,
        RMS_NORM_BACKWARD,
        ROPE,
        ROPE_BACKWARD,
        SWAP_HEADS,
        QKV_PROJECTION,
        ATTENTION,
        ATTENTION_BACKWARD,
        ACTIVATION_BACKWARD,
        VARLEN_ATTENTION,
        VARLEN_ATTENTION_BACKWARD,
        DECODE_ATTENTION,
        APPEND_KV,
    )
}
