"""`gated_mlp` and `gated_activation` on tensors: their custom ops, gradients and DTensors."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops.mlp.activation import GATED_ACTIVATION
from nki_kernels.ops.mlp.arguments import GATING, WEIGHTS, check_gating, check_shape, check_shapes
from nki_kernels.ops.mlp.backward import GATED_MLP_BACKWARD
from nki_kernels.ops.mlp.forward import GATED_MLP, TERMS
from nki_kernels.torch.arguments import check_numbers, check_optional, check_rank
from nki_kernels.torch.autograd import (
    as_in_forward,
    differentiate_saving,
    input_gradients,
    learns,
    save,
)
from nki_kernels.torch.library import Arguments, autocast_dtype, autocast_input, custom_op
from nki_kernels.torch.matmul_ops import (
    beside,
    check_one_dtype,
    column_sums,
    dtype_with,
    finished,
    sharded_on,
    summed,
)
from nki_kernels.torch.normed import norm_gradients, normed_again
from nki_kernels.torch.sums import unshared
from nki_kernels.torch.tensors import check_floats

_TENSORS = ("x", *WEIGHTS, *TERMS)
_OPS = torch.ops.nki_kernels


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    residual: Tensor | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`nki_kernels.gated_mlp` on tensors, with a gradient for each of them.

    If `residual` is x itself, a kernel also adds its two gradients.
    """
    check_rank(1, x=x, w_gate=w_gate, w_up=w_up, w_down=w_down)
    terms = {"norm_weight": norm_weight, "residual": residual}
    terms |= {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    check_optional(**terms)
    check_floats(**terms)
    options: Arguments = {"eps": eps, "norm_offset": norm_offset}
    options |= {"limit": limit, "alpha": alpha, "up_offset": up_offset}
    check_numbers(**options)
    options["activation"] = activation
    weights = dict(zip(WEIGHTS, map(autocast_input, (w_gate, w_up, w_down)), strict=True))
    tensors = {"x": x} | weights | terms
    check_shapes(tensors)
    if not learns(*tensors.values()):
        return _forward(tensors | options | {"x": autocast_input(x)}, save=False)[0]
    tensors["residual"] = None if residual is x else residual
    return _GatedMlp.apply(*unshared(*tensors.values()), options, autocast_dtype(x), residual is x)


def gated_activation(
    gate: Tensor,
    up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`nki_kernels.gated_activation` on tensors, with gradients for both."""
    check_rank(0, gate=gate, up=up)
    check_numbers(limit=limit, alpha=alpha, up_offset=up_offset)
    return _OPS.gated_activation(gate, up, activation, limit, alpha, up_offset)


def _check_mlp(arguments: Arguments) -> None:
    check_one_dtype(*(arguments[name] for name in ("x", *WEIGHTS)))
    check_shapes(arguments)
    check_gating(arguments)


def _check_activation(arguments: Arguments) -> None:
    check_one_dtype(arguments["gate"], arguments["up"])
    check_shape(arguments, "up", tuple(arguments["gate"].shape), "gate")
    check_gating(arguments)


_mlp = custom_op(GATED_MLP, check=_check_mlp)
_mlp_backward = custom_op(GATED_MLP_BACKWARD)
custom_op(GATED_ACTIVATION, check=_check_activation)


def _forward(arguments: Arguments, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The result, gate and up. Devices that share the inner dimension sum in float32, once."""
    x, residual = arguments["x"], arguments["residual"]
    out_dtype = dtype_with(x.dtype, residual)
    if not sharded_on(arguments["w_down"], -1):
        return _mlp(**arguments, save=save, out_dtype=None if out_dtype == x.dtype else out_dtype)
    own = {"x": beside(arguments["w_down"], 1, x), "residual": None, "down_bias": None}
    sums, gate, up = _mlp(**arguments | own, save=save, out_dtype=torch.float32)
    return finished(sums, out_dtype, arguments["down_bias"], None, residual), gate, up


def _gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    x, d_out = saved["x"], summed(saved["d_out"], saved["x"])
    normed = normed_again(saved) if "w_gate" in wanted or "w_up" in wanted else x
    needs_normed = "x" in wanted or "norm_weight" in wanted
    found = _product_gradients(saved, normed, d_out.to(x.dtype), wanted, needs_normed)
    if needs_normed:
        found |= norm_gradients(saved, found["x"], d_out if saved.get("adds_x") else None)
    if "down_bias" in wanted:
        rows = beside(saved["w_down"], 1, d_out)[None].flatten(0, -2)
        found["down_bias"] = column_sums(rows, saved["down_bias"].dtype).flatten()
    return found | {"residual": d_out}


def _product_gradients(
    saved: Arguments, normed: Tensor, d_out: Tensor, wanted: Collection[str], x_grad: bool
) -> dict[str, Tensor]:
    """Those of the normed tokens, the weights, and the biases of gate and up."""
    biases = {name: saved[name] if name in wanted else None for name in ("gate_bias", "up_bias")}
    made = _mlp_backward(
        x=beside(saved["w_down"], 1, normed),
        d_out=beside(saved["w_down"], 1, d_out),
        x_grad=x_grad,
        **{name: saved[name] for name in (*WEIGHTS, "gate", "up", *GATING)},
        **{f"{name}_grad": name in wanted for name in WEIGHTS},
        **biases,
    )
    return dict(zip(("x", *WEIGHTS, *biases), made, strict=True))


differentiate_saving(GATED_MLP, _gradients)


class _GatedMlp(torch.autograd.Function):
    """It keeps x, gate and up. The backward pass norms and gates again, but repeats no product."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, options, dtype, adds_x = inputs
        x = tensors[0]  # It is lowered here, so that its two gradients meet in its own dtype.
        arguments = dict(zip(_TENSORS, tensors, strict=True)) | options | {"x": x.to(dtype)}
        out, gate, up = _forward(arguments | {"residual": x} if adds_x else arguments, save=True)
        kept = {"gate": gate, "up": up, "residual": None, "adds_x": adds_x}
        save(ctx, (*_TENSORS, "options", "dtype", "adds_x"), arguments | kept)
        return out

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return input_gradients(ctx, _gradients, {"d_out": d_out})
