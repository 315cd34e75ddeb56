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
from nki_kernels.torch.autograd import as_in_forward, input_gradients, save
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, autocast_input, custom_op
from nki_kernels.torch.matmul_ops import (
    beside,
    check_one_dtype,
    column_sums,
    dtype_with,
    finished,
    sharded_on,
    summed,
)
from nki_kernels.torch.sums import add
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
    x, w_gate, w_up, w_down = (autocast_input(each) for each in (x, w_gate, w_up, w_down))
    tensors = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down} | terms
    check_shapes(tensors)
    learns = any(each is not None and each.requires_grad for each in tensors.values())
    if not (learns and torch.is_grad_enabled()):
        return _forward(tensors | options, save=False)[0]
    options["adds_x"] = residual is x
    tensors["residual"] = None if residual is x else residual
    return _GatedMlp.apply(*tensors.values(), options)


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
    check_gating(arguments)


def _three_results(arguments: Arguments) -> tuple[Tensor | None, ...]:
    made = run(GATED_MLP.function, **arguments)
    return made if arguments["save"] else (made, None, None)


def _check_activation(arguments: Arguments) -> None:
    check_one_dtype(arguments["gate"], arguments["up"])
    check_shape(arguments, "up", tuple(arguments["gate"].shape), "gate")
    check_gating(arguments)


_mlp = custom_op(GATED_MLP, _three_results, _check_mlp)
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
    x, norm_weight, d_out = saved["x"], saved["norm_weight"], summed(saved["d_out"], saved["x"])
    norm = (saved["eps"], saved["norm_offset"])
    normed = x
    if norm_weight is not None and ("w_gate" in wanted or "w_up" in wanted):
        normed = _OPS.rms_norm(x, norm_weight, *norm)
    needs_normed = "x" in wanted or "norm_weight" in wanted
    found = _product_gradients(saved, normed, d_out.to(x.dtype), wanted, needs_normed)
    if needs_normed:
        d_normed, around = summed(found["x"], like=x), d_out if saved["adds_x"] else None
        if norm_weight is not None:
            both = _OPS.rms_norm_backward(x, norm_weight, d_normed, *norm, around)
            found["x"], found["norm_weight"] = both
        elif around is not None:
            found["x"] = add(d_normed, around, x.dtype)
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


class _GatedMlp(torch.autograd.Function):
    """It keeps x, gate and up. The backward pass norms and gates again, but repeats no product."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        tensors, options = dict(zip(_TENSORS, inputs, strict=False)), inputs[-1]
        arguments = tensors | options
        if arguments.pop("adds_x"):
            arguments["residual"] = arguments["x"]
        out, gate, up = _forward(arguments, save=True)
        kept = {"gate": gate, "up": up, "residual": None}
        save(ctx, (*_TENSORS, "options"), tensors | options | kept)
        return out

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return input_gradients(ctx, _gradients, {"d_out": d_out})
