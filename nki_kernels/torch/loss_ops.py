"""`linear_cross_entropy` on tensors: its reductions, and a vocabulary that devices share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.loss.arguments import check_options, check_shapes
from nki_kernels.ops.loss.backward import LINEAR_CROSS_ENTROPY_BACKWARD, gradients
from nki_kernels.ops.loss.forward import LINEAR_CROSS_ENTROPY, losses, merge_losses
from nki_kernels.ops.matmul.product import matmul
from nki_kernels.torch.arguments import check_numbers, check_optional, check_rank
from nki_kernels.torch.autograd import as_in_forward, note_settings
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, autocast_input, custom_op, define
from nki_kernels.torch.matmul_ops import check_one_dtype
from nki_kernels.torch.tensors import without_repeats

REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    divisor: Tensor | float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`cross_entropy(linear(x, weight, bias), labels)` in float32, without the logits.

    `x` is (..., hidden) and `labels` (...). A `divisor` divides the result; under "mean" it takes
    the place of the count of labels. `return_lse` adds each token's log-sum-exp, with its gradient.
    """
    check_rank(1, x=x, weight=weight)
    check_rank(0, labels=labels)
    check_optional(bias=bias)
    check_numbers(softcap=softcap, label_smoothing=label_smoothing, divisor=divisor)
    is_mean = checks.choice("reduction", reduction, REDUCTIONS) == "mean" and divisor is None
    if is_mean:
        divisor = (labels.long() != ignore_index).sum()  # In uint8, -100 would equal 156.
    elif isinstance(divisor, Tensor):
        divisor = divisor.to(x.device)
    elif divisor is not None:
        divisor = torch.full((), divisor, dtype=torch.float32, device=x.device)
    operation = _on_dtensors if hasattr(x, "placements") or hasattr(weight, "placements") else _loss
    out, lse = operation(x, weight, labels, bias, divisor, ignore_index, softcap, label_smoothing)
    out = out if reduction == "none" else total(out)
    if is_mean and not labels.numel():
        out = out * torch.nan  # As PyTorch's mean of nothing.
    return (out, lse) if return_lse else out


def _check(arguments: Arguments) -> None:
    """For the fakes too, which never reach the checks of the numpy functions."""
    x, weight, labels = (arguments[name] for name in ("x", "weight", "labels"))
    check_one_dtype(x, weight)
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"labels has dtype {labels.dtype}: pass each token's class as an integer")
    check_shapes(x, weight, labels, arguments["bias"])
    check_options(arguments, arguments["classes"] or weight.shape[0])


def _gradients(arguments: Arguments) -> Any:
    """The gradient of a sum is one number, expanded, and the kernel takes it as it is stored."""
    upstream = {name: arguments[name] for name in ("d_out", "d_lse")}
    single = {
        n: without_repeats(x) for n, x in upstream.items() if x is not None and not any(x.stride())
    }
    return run(gradients, **arguments | single)


def _sum(values: Array) -> Array:
    ones = np.full_like(values, 1, shape=(values.size,))
    return matmul(ones, values.reshape(values.size))


def _merged(arguments: Arguments) -> Any:
    return run(merge_losses, **arguments | {"labels": arguments["labels"].int(), "softcap": None})


def _like_labels(arguments: Arguments) -> tuple[Tensor, ...]:
    return tuple(arguments["out"].new_empty(arguments["labels"].shape) for _ in range(2))


_loss = custom_op(LINEAR_CROSS_ENTROPY, lambda arguments: run(losses, **arguments), _check)
_backward = custom_op(LINEAR_CROSS_ENTROPY_BACKWARD, _gradients, _check)
_merge = define(
    "merge_losses",
    "(Tensor out, Tensor lse, Tensor labels, Tensor? divisor, int classes, int ignore_index, "
    "float label_smoothing) -> (Tensor, Tensor)",
    _merged,
    _like_labels,
)
total = define(
    "total",
    "(Tensor x) -> Tensor",
    lambda arguments: run(_sum, arguments["x"]).reshape(()),
    lambda arguments: arguments["x"].new_empty(()),
)
total.register_autograd(
    lambda ctx, d_out: d_out.expand(ctx.shape),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
)


def _on_dtensors(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Plain tensors count as replicated. A weight that is sharded by classes stays where it is."""
    from torch.distributed.tensor import DTensor, Shard

    mesh = next(each.device_mesh for each in arguments if isinstance(each, DTensor))
    tensors = [
        each if isinstance(each, DTensor | None) else DTensor.from_local(each, mesh)
        for each in arguments[:5]
    ]
    weight: Any = tensors[1]
    for axis in reversed(range(mesh.ndim)):
        share = ceil_div(weight.shape[0], mesh.size(axis))
        if weight.placements[axis] == Shard(0) and share * (mesh.size(axis) - 1) < weight.shape[0]:
            place = mesh.get_local_rank(axis) * share, weight.shape[0]
            return _sharing_classes(axis, (*arguments[5:], *place), *tensors)
    return _loss(*tensors, *arguments[5:])


def _sharing_classes(axis: int, options: tuple, *tensors: Any) -> tuple[Tensor, Tensor]:
    """That axis of the mesh shares the classes. The others keep any shards of the tokens."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x, weight, labels, bias, divisor = tensors
    check_shapes(x, weight, labels, bias)
    mesh, whole = weight.device_mesh, Replicate()

    def placed(own: Any, others: list) -> list:
        return [*others[:axis], own, *others[axis + 1 :]]

    def local(tensor: Any, placements: list, gradients: list | None = None) -> Any:
        moved = None if tensor is None else tensor.redistribute(mesh, placements)
        return None if moved is None else moved.to_local(grad_placements=gradients)

    kept = [p if type(p) is Shard and p.dim < labels.ndim else whole for p in x.placements]
    tokens, classes = placed(whole, kept), placed(Shard(0), [whole] * mesh.ndim)
    sums = placed(Shard(0), [Partial() if p.is_shard() else whole for p in tokens])
    made = _AcrossVocabulary.apply(
        local(autocast_input(x), tokens, placed(Partial(), tokens)),
        local(autocast_input(weight), classes, sums),
        local(labels, tokens),
        local(bias, classes, sums),
        local(divisor, [whole] * mesh.ndim),
        options,
        mesh.get_group(axis),
    )
    shape, stride = labels.shape, torch.empty(labels.shape, device="meta").stride()
    out, lse = (DTensor.from_local(y, mesh, tokens, shape=shape, stride=stride) for y in made)
    return out, lse


class _AcrossVocabulary(torch.autograd.Function):
    """On local tensors. The ranks exchange four numbers for each token, and each merges them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None,
        divisor: Tensor | None,
        options: tuple,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        from torch.distributed._functional_collectives import all_gather_tensor

        ignore_index, _, smoothing, _, classes = ctx.options = options
        own = torch.stack(_loss(x, weight, labels, bias, None, *options, True))
        terms = all_gather_tensor(own[None], 0, group).unbind(1)
        out, lse = _merge(*terms, labels, divisor, classes, ignore_index, smoothing)
        ctx.save_for_backward(x, weight, labels, lse, bias, divisor)
        note_settings(ctx)
        return out, lse

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias, divisor = ctx.saved_tensors
        flags = [ctx.needs_input_grad[index] for index in (0, 1, 3)]
        made = _backward(*saved, d_out, d_lse, bias, divisor, *ctx.options, *flags)
        dx, dweight, dbias = (
            each if flag else None for each, flag in zip(made, flags, strict=True)
        )
        return dx, dweight, None, dbias, None, None, None
