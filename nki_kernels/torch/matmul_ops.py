"""The custom ops of matmul and the chain, and their gradients as further matmuls."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from nki_kernels import checks
from nki_kernels.ops.matmul.chain import ACTIVATIONS, MATMUL_CHAIN
from nki_kernels.ops.matmul.product import MATMUL
from nki_kernels.ops.rows.activation_backward import ACTIVATION_BACKWARD
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.torch.arguments import shapes_of
from nki_kernels.torch.autograd import as_in_forward, differentiate, input_gradients, save
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, autocast_input, custom_op, define, parameters
from nki_kernels.torch.quantized import Quantized
from nki_kernels.torch.tensors import check_floats, with_rank

_PARAMETERS = tuple(parameters(MATMUL.schema))
_READ = tuple(name for name in _PARAMETERS if name != "residual")
"""By the backward pass."""


def _check(arguments: Arguments) -> None:
    a, b, bias = arguments["a"], arguments["b"], arguments["bias"]
    check_floats(a=a, b=b, bias=bias, residual=arguments["residual"])
    check_one_dtype(a, b)
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(f"a and b have {a.ndim} and {b.ndim} dimensions: each needs 2 or more")
    if bias is not None and bias.ndim != 1:
        raise ValueError(f"bias has shape {tuple(bias.shape)}: give it one value for each column")


def check_one_dtype(a: Tensor, *others: Tensor) -> None:
    for other in others:
        if isinstance(other, Quantized) and not a.dtype == other.dtype != torch.float32:
            raise TypeError(
                f"the input has dtype {a.dtype} and a quantized weight {other.dtype}: give both "
                "bfloat16 or both float16, as model.bfloat16() does, or use torch.autocast"
            )
        if a.dtype != other.dtype:
            raise TypeError(
                f"the operands have dtypes {a.dtype} and {other.dtype}: "
                "convert one of them, or use torch.autocast"
            )


def _check_chain(arguments: Arguments) -> None:
    """For the fake too, which never reaches the checks of the numpy function."""
    a, b0, b1 = (arguments[name] for name in ("a", "b0", "b1"))
    check_one_dtype(a, b0, b1)
    if arguments["activation"] is not None:
        checks.choice("activation", arguments["activation"], ACTIVATIONS)
    if min(b0.ndim, b1.ndim) < 2 or a.shape[-1] != b0.shape[-2] or b0.shape[-1] != b1.shape[-2]:
        raise ValueError(f"{shapes_of(a=a, b0=b0, b1=b1)}: pass (M, K), (K, H) and (H, N)")


def _matmul(arguments: Arguments) -> Tensor:
    keywords = dict(arguments)
    for name in "ab":
        # Undo a view such as `weight.T`: the kernel reads either layout without a copy.
        if not keywords[name].is_contiguous() and keywords[name].mT.is_contiguous():
            keywords[name] = keywords[name].mT
            keywords[f"transpose_{name}"] = not keywords[f"transpose_{name}"]
    return run(MATMUL.function, **keywords)


def _epilogue(arguments: Arguments) -> Tensor:
    """`activation(sums + bias) + residual` of a float32 product that was summed across devices."""
    keywords = dict(arguments)
    return run(sum_partials, [keywords.pop("sums")], **keywords)


def like_first(arguments: Arguments) -> Tensor:
    """The fake of an elementwise op."""
    first = next(iter(arguments.values()))
    return first.new_empty(first.shape, dtype=arguments["out_dtype"])


matmul = custom_op(MATMUL, _matmul, _check)
matmul_chain = custom_op(MATMUL_CHAIN, check=_check_chain)
activation_backward = custom_op(ACTIVATION_BACKWARD)
epilogue = define(
    "epilogue",
    "(Tensor sums, Tensor? bias, ScalarType out_dtype, str? activation, Tensor? residual=None) "
    "-> Tensor",
    _epilogue,
    like_first,
)


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The matmul op, which for DTensors sharded along K also finishes the sum across devices."""
    options = (bias, out_dtype, transpose_a, transpose_b, activation, residual)
    if sharded_on(a, -2 if transpose_a else -1) or sharded_on(b, -1 if transpose_b else -2):
        return _ProductAcrossDevices.apply(autocast_input(a), autocast_input(b), *options)
    return matmul(a, b, *options)


def column_sums(x: Tensor, out_dtype: torch.dtype) -> Tensor:
    """(..., M, N) summed to (..., 1, N), in float32, as a product with ones."""
    return matmul(x.new_ones((1, x.shape[-2])), x, None, out_dtype)


def finished(
    sums: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """The epilogue of a DTensor of partial sums. With nothing to do, they are left open."""
    if bias is None and activation is None and residual is None and out_dtype == torch.float32:
        return sums
    return epilogue(summed(sums, like=residual), bias, out_dtype, activation, residual)


def summed(x: Tensor, like: Tensor | None = None) -> Tensor:
    """`x` with any open sums finished: by an all-reduce, or scattered as `like` is sharded."""
    if not hasattr(x, "placements"):
        return x
    from torch.distributed.tensor import DTensor, Replicate

    assert isinstance(x, DTensor)
    placements = list(x.placements)
    for axis, wanted in enumerate(getattr(like, "placements", placements)):
        if placements[axis].is_partial():
            is_free = wanted.is_shard() and wanted not in placements
            placements[axis] = wanted if is_free else Replicate()
    return x.redistribute(placements=placements)


def beside(weight: Any, axis: int, tokens: Any) -> Tensor:
    """The tokens, whole on the devices that share this axis of a weight."""
    if not sharded_on(weight, axis):
        return tokens
    from torch.distributed.tensor import Replicate

    pairs = zip(weight.placements, tokens.placements, strict=True)
    placements = [Replicate() if w.is_shard(axis) else own for w, own in pairs]
    return tokens.redistribute(placements=placements)


def dtype_with(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    """Of a result plus its residual, as `+` promotes: under autocast, a float32 stream stays so."""
    return dtype if residual is None else torch.promote_types(dtype, residual.dtype)


def sharded_on(x: Tensor, axis: int) -> bool:
    placements = getattr(x, "placements", ())
    return any(getattr(place, "dim", None) in (axis, x.ndim + axis) for place in placements)


def _gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    a, b, bias, d_out = saved["a"], saved["b"], saved.get("bias"), saved["d_out"]
    flip_a, flip_b = saved.get("transpose_a", False), saved.get("transpose_b", False)
    if saved.get("activation") is not None:
        # The fused forward never stored the activation's input, so it is computed again.
        sums = product(a, b, bias, torch.float32, flip_a, flip_b)
        d_out = activation_backward(sums, d_out, a.dtype, saved["activation"])
    d_out = d_out.to(a.dtype)

    found = {"residual": saved["d_out"]}
    if "a" in wanted:
        terms = (b, d_out, flip_b, True) if flip_a else (d_out, b, False, not flip_b)
        found["a"] = _gradient(a, *terms)
    if "b" in wanted:
        terms = (d_out, a, True, flip_a) if flip_b else (a, d_out, not flip_a, False)
        found["b"] = _gradient(b, *terms)
    if bias is not None and "bias" in wanted:
        rows = d_out.reshape(d_out.numel(), 1) if bias.numel() == 1 else d_out.flatten(0, -2)
        found["bias"] = column_sums(rows, bias.dtype).reshape(bias.shape)
    return found


def _chain_gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    """Those of two matmuls, whose middle is computed again."""
    a, activation, d_out = saved["a"], saved["activation"], saved["d_out"]
    rows, d_out = (a, d_out) if a.ndim > 1 else (a[None], d_out.unsqueeze(-2))
    first = ["a"] * ("a" in wanted) + ["b"] * ("b0" in wanted)
    second = ["a"] * bool(first) + ["b"] * ("b1" in wanted)
    middle = product(rows, saved["b0"], activation=activation)
    outer = _gradients({"a": middle, "b": saved["b1"], "d_out": d_out}, second)
    inner = {"a": rows, "b": saved["b0"], "activation": activation, "d_out": outer.get("a")}
    inner = _gradients(inner, first) if first else {}
    found = {"a": inner.get("a"), "b0": inner.get("b"), "b1": outer.get("b")}
    return {name: x.reshape(saved[name].shape) for name, x in found.items() if x is not None}


def _gradient(of: Tensor, x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    """`x @ y`, summed over the batch axes along which `of` was broadcast.

    Those axes become part of K, so that one launch makes the whole sum in float32. Across devices
    the sum is left open, as PyTorch leaves it, so that several gradients can share a collective.
    """
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    own = (1,) * (len(batch) + 2 - of.ndim) + tuple(of.shape)
    summed = [axis for axis, size in enumerate(batch) if own[axis] == 1 and size != 1]
    if summed:
        x, y = (with_rank(t, len(own)) for t in (x, y))
        x, y = _fold(x, summed, k_first=transpose_x), _fold(y, summed, k_first=not transpose_y)
    return matmul(x, y, None, x.dtype, transpose_x, transpose_y).reshape(of.shape)


def _fold(x: Tensor, axes: list[int], k_first: bool) -> Tensor:
    """Merge batch axes into K, which is the first or the second of the last two axes."""
    kept = [axis for axis in range(x.ndim - 2) if axis not in axes]
    rows, columns = [x.ndim - 2], [x.ndim - 1]
    rows, columns = (axes + rows, columns) if k_first else (rows, axes + columns)
    matrix = [math.prod([x.shape[axis] for axis in group]) for group in (rows, columns)]
    return x.permute(kept + rows + columns).reshape([x.shape[axis] for axis in kept] + matrix)


differentiate(MATMUL, _gradients, _READ)
differentiate(MATMUL_CHAIN, _chain_gradients, parameters(MATMUL_CHAIN.schema))


class _ProductAcrossDevices(torch.autograd.Function):
    """Partial sums travel as float32; bias, activation and rounding follow their sum, once."""

    @staticmethod
    def forward(
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        transpose_a: bool,
        transpose_b: bool,
        activation: str | None,
        residual: Tensor | None,
    ) -> Tensor:
        sums = matmul(a, b, None, torch.float32, transpose_a, transpose_b)
        return finished(sums, out_dtype or a.dtype, bias, activation, residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        arguments = dict(zip(_PARAMETERS, inputs, strict=True))
        save(ctx, _PARAMETERS, {name: arguments[name] for name in _READ})

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return input_gradients(ctx, _gradients, {"d_out": d_out})
