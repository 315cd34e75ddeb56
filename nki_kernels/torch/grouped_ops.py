"""The grouped matmul on tensors. Its gradients are a grouped matmul and a grouped outer product."""

from collections.abc import Collection

import torch
from torch import Tensor

from nki_kernels.ops.grouped.outer import GROUPED_OUTER, check_sides
from nki_kernels.ops.grouped.product import GROUPED_MATMUL, check_shapes
from nki_kernels.torch.arguments import check_optional, check_rank
from nki_kernels.torch.autograd import differentiate
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, custom_op, parameters
from nki_kernels.torch.matmul_ops import activation_backward, check_one_dtype, column_sums


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    group_sizes: Tensor,
    *,
    transpose_b: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nki_kernels.grouped_matmul` on tensors, with gradients for a, b and the bias."""
    check_rank(1, a=a, b=b, group_sizes=group_sizes)
    check_optional(bias=bias)
    return _product(a, b, group_sizes, bias, out_dtype, transpose_b, activation)


def grouped_outer(
    left: Tensor, right: Tensor, group_sizes: Tensor, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`nki_kernels.grouped_outer` on tensors, with gradients for both sides."""
    check_rank(1, left=left, right=right, group_sizes=group_sizes)
    return _outer(left, right, group_sizes, out_dtype)


def _check_product(arguments: Arguments) -> None:
    check_one_dtype(arguments["a"], arguments["b"])
    check_shapes(arguments["a"], arguments["b"], arguments["group_sizes"], arguments["transpose_b"])


def _check_outer(arguments: Arguments) -> None:
    check_one_dtype(arguments["left"], arguments["right"])
    check_sides(arguments["left"], arguments["right"])


def _multiply(arguments: Arguments) -> Tensor:
    b = arguments["b"]
    if not b.is_contiguous() and b.mT.is_contiguous():  # The kernel reads either layout in place.
        arguments = arguments | {"b": b.mT, "transpose_b": not arguments["transpose_b"]}
    return run(GROUPED_MATMUL.function, **arguments)


_product = custom_op(GROUPED_MATMUL, _multiply, _check_product)
_outer = custom_op(GROUPED_OUTER, check=_check_outer)


def _product_gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    a, b, sizes, bias = (saved[name] for name in ("a", "b", "group_sizes", "bias"))
    d_out, flipped = saved["d_out"], saved["transpose_b"]
    if saved["activation"] is not None:
        # The fused forward never stored the activation's input, so it is computed again.
        sums = _product(a, b, sizes, bias, torch.float32, flipped)
        d_out = activation_backward(sums, d_out, a.dtype, saved["activation"])
    d_out, found = d_out.to(a.dtype), {}
    if "a" in wanted:
        found["a"] = _product(d_out, b, sizes, None, a.dtype, not flipped)
    if "b" in wanted:
        found["b"] = _outer(*((d_out, a) if flipped else (a, d_out)), sizes, b.dtype)
    if "bias" in wanted:
        found["bias"] = _bias_gradient(bias, d_out, sizes)
    return found


def _bias_gradient(bias: Tensor, d_out: Tensor, sizes: Tensor) -> Tensor:
    """Each group's sums of columns, which leave out the spare rows; then along what broadcasts."""
    ones, shape = torch.ones_like(d_out[:, :1]), (sizes.shape[0], d_out.shape[1])
    if tuple(bias.shape) == shape:
        return _outer(ones, d_out, sizes, bias.dtype).squeeze(1)
    sums = _outer(ones, d_out, sizes, torch.float32).squeeze(1)
    if bias.numel() == 1:
        sums = sums.reshape(-1, 1)
    elif bias.shape[-1] == 1:
        sums = sums.T
    return column_sums(sums, bias.dtype).reshape(bias.shape)


def _outer_gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    sizes, d_out = saved["group_sizes"], saved["d_out"].to(saved["left"].dtype)
    others = {"left": saved["right"], "right": saved["left"]}
    return {x: _product(others[x], d_out, sizes, None, d_out.dtype, x == "left") for x in wanted}


differentiate(GROUPED_MATMUL, _product_gradients, parameters(GROUPED_MATMUL.schema))
differentiate(GROUPED_OUTER, _outer_gradients, parameters(GROUPED_OUTER.schema))
