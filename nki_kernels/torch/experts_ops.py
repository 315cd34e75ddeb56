"""`route` and `moe` on tensors: their custom ops, gradients and DTensors."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops.experts.arguments import BIASES, WEIGHTS, check_shapes, in_halves
from nki_kernels.ops.experts.backward import MOE_BACKWARD, MoeGradients
from nki_kernels.ops.experts.forward import MOE
from nki_kernels.ops.experts.route import ROUTE, ROUTE_BACKWARD, check_choice
from nki_kernels.ops.mlp.arguments import check_gating
from nki_kernels.torch.arguments import check_numbers, check_optional, check_rank
from nki_kernels.torch.autograd import as_in_forward, input_gradients, learns, note_settings, save
from nki_kernels.torch.library import Arguments, autocast_input, custom_op, named, parameters
from nki_kernels.torch.matmul_ops import check_one_dtype, dtype_with, finished, summed
from nki_kernels.torch.sums import unshared
from nki_kernels.torch.tensors import check_floats

_TENSORS = ("x", *WEIGHTS, "expert_ids", "expert_weights", "held_ids", *BIASES, "residual")


def route(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`nki_kernels.route` on tensors. The weights have a gradient, which goes to the logits."""
    check_rank(2, logits=logits)
    check_optional(bias=bias)
    check_numbers(scale=scale)
    return _route(logits, bias, top_k, normalize, scoring, groups, top_groups, scale)


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    transposed: bool = False,
    interleaved: bool = False,
    held_ids: Tensor | None = None,
) -> Tensor:
    """`nki_kernels.moe` on tensors, with a gradient for each of the floats.

    DTensors may be sharded by tokens, by experts or along the inner axis. For that one, split the
    gate from the other factor first: `w_gate_up.unflatten(1, (2, -1))`.
    """
    tensors: Arguments = {"x": x, "w_gate_up": w_gate_up, "w_down": w_down}
    tensors |= {"expert_ids": expert_ids, "expert_weights": expert_weights}
    check_rank(2, **tensors)
    terms = {"held_ids": held_ids, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
    check_optional(**terms, residual=residual)
    check_floats(residual=residual)
    options: Arguments = {"limit": limit, "alpha": alpha, "up_offset": up_offset}
    check_numbers(**options)
    options |= {"activation": activation, "transposed": transposed, "interleaved": interleaved}
    tensors |= terms | {"residual": residual}
    tensors |= {name: autocast_input(tensors[name]) for name in ("x", *WEIGHTS, *BIASES)}
    check_shapes(tensors | options)
    if _is_sharded(w_down):
        tensors |= in_halves(tensors | options) | {"held_ids": _held_ids(w_down, held_ids)}
    if learns(*tensors.values()):
        return _Moe.apply(*unshared(*tensors.values()), options)
    return _forward(tensors | options, save=False)[0]


def _check_ids(**tensors: Tensor | None) -> None:
    for name, ids in tensors.items():
        if ids is not None and (ids.is_floating_point() or ids.dtype == torch.bool):
            raise TypeError(f"{name} has dtype {ids.dtype}: pass torch.int32 or torch.int64")


def _check_moe(arguments: Arguments) -> None:
    like_x = (arguments[name] for name in ("x", *WEIGHTS, *BIASES))
    check_one_dtype(*(each for each in like_x if each is not None))
    check_floats(expert_weights=arguments["expert_weights"])
    _check_ids(expert_ids=arguments["expert_ids"], held_ids=arguments["held_ids"])
    check_gating(arguments)


_route = custom_op(ROUTE, check=check_choice)
_route_backward = custom_op(ROUTE_BACKWARD)
_moe = custom_op(MOE, check=_check_moe)
_moe_backward = custom_op(MOE_BACKWARD, check=_check_moe)


def _keep_choice(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    arguments = named(ROUTE.schema, inputs)
    ctx.save_for_backward(arguments["logits"], output[1])
    ctx.weighting = {name: arguments[name] for name in ("normalize", "scoring", "scale")}
    ctx.set_materialize_grads(False)
    note_settings(ctx)


@as_in_forward
def _route_gradients(ctx: Any, d_weights: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    others = [None] * (len(ctx.needs_input_grad) - 1)
    if d_weights is None:
        return None, *others
    return _route_backward(*ctx.saved_tensors, d_weights, **ctx.weighting), *others


_route.register_autograd(_route_gradients, setup_context=_keep_choice)


def _is_sharded(w_down: Tensor) -> bool:
    return any(place.is_shard() for place in getattr(w_down, "placements", ()))


def _held_ids(w_down: Any, given: Tensor | None) -> Tensor:
    """They are sharded with the experts, and so tell each device which it has."""
    from torch.distributed.tensor import DTensor

    if given is not None:
        return given
    ids = torch.arange(len(w_down), dtype=torch.int32, device=w_down.device)
    return DTensor.from_local(ids, w_down.device_mesh, run_check=False)


def _beside(w_down: Any, by_token: Any) -> Tensor:
    """A tensor with a row for each token, whole on the devices that share the experts."""
    if not _is_sharded(w_down):
        return by_token
    from torch.distributed.tensor import Replicate

    pairs = zip(w_down.placements, by_token.placements, strict=True)
    return by_token.redistribute(placements=[Replicate() if w.is_shard() else p for w, p in pairs])


def _whole_tokens(arguments: Arguments, *others: str) -> Arguments:
    names = ("x", "expert_ids", "expert_weights", *others)
    return arguments | {name: _beside(arguments["w_down"], arguments[name]) for name in names}


def _forward(arguments: Arguments, save: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The result, gate and up. Devices that share the experts sum in float32, once."""
    x, residual = arguments["x"], arguments["residual"]
    out_dtype = dtype_with(x.dtype, residual)
    if not _is_sharded(arguments["w_down"]):
        return _moe(**arguments, save=save, out_dtype=None if out_dtype == x.dtype else out_dtype)
    own = _whole_tokens(arguments) | {"residual": None}
    sums, gate, up = _moe(**own, save=save, out_dtype=torch.float32)
    return summed(finished(sums, out_dtype, None, None, residual)), _unsummed(gate), _unsummed(up)


def _unsummed(saved: Any) -> Tensor:
    """A device's backward pass reads only the rows that it has written, so no sum is needed."""
    from torch.distributed.tensor import DTensor, Replicate

    places = [Replicate() if place.is_partial() else place for place in saved.placements]
    layout = {"shape": saved.shape, "stride": saved.stride(), "run_check": False}
    return DTensor.from_local(saved.to_local(), saved.device_mesh, places, **layout)


def _gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    x, d_out = saved["x"], summed(saved["d_out"], saved["x"])
    arguments = _whole_tokens(saved | {"d_out": d_out.to(x.dtype)}, "d_out")
    arguments |= {f"{name}_grad": name in wanted for name in _TENSORS}
    made = _moe_backward(**{name: arguments[name] for name in _BACKWARD_PARAMETERS})
    found = dict(zip((name.removeprefix("d") for name in MoeGradients._fields), made, strict=True))
    by_token = {name: summed(found[name], saved[name]) for name in ("x", "expert_weights")}
    return found | by_token | {"residual": d_out}


_BACKWARD_PARAMETERS = tuple(parameters(MOE_BACKWARD.schema))


class _Moe(torch.autograd.Function):
    """It keeps each pair's gate and up, so the backward pass repeats no product."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        arguments = dict(zip(_TENSORS, inputs, strict=False)) | inputs[-1]
        out, gate, up = _forward(arguments, save=True)
        save(ctx, (*_TENSORS, "options"), arguments | {"gate": gate, "up": up, "residual": None})
        return out

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return input_gradients(ctx, _gradients, {"d_out": d_out})
