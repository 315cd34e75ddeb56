"""`torch.ops.nki_kernels`: every op that has a schema, with the gradients of its backward op."""

from nki_kernels.ops.registry import OPS
from nki_kernels.torch import (  # noqa: F401 (they adapt some)
    attention_ops,
    decode_ops,
    grouped_ops,
    loss_ops,
    matmul_ops,
    mlp_ops,
    qkv_ops,
)
from nki_kernels.torch.autograd import differentiate_by
from nki_kernels.torch.library import DESCRIBED, custom_op

for _op in OPS.values():
    if _op.schema and _op not in DESCRIBED:
        custom_op(_op)
for _op in OPS.values():
    if _op.backward:
        differentiate_by(_op, _op.backward)
