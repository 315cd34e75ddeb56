"""Custom ops from schemas and descriptions: their checks, fakes, autocast and inlining."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.library import CustomOpDef
from torch.utils._pytree import tree_map_only

from nki_kernels.core.op import Op
from nki_kernels.torch.flops import count_flops
from nki_kernels.torch.launch import run
from nki_kernels.torch.profiling import counting_leftovers, is_profiling, listed_as
from nki_kernels.torch.quantized import RULES, Quantized
from nki_kernels.torch.tensors import FLOATS, check_floats, common_device

Arguments: TypeAlias = dict[str, Any]
"""All of an op's, by name."""
Body: TypeAlias = Callable[[Arguments], Any]

DESCRIBED: dict[Op, CustomOpDef] = {}
_LIBRARY = torch.library.Library("nki_kernels", "FRAGMENT")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastXLA", "AutocastPrivateUse1")  # the last is "neuron"


def custom_op(
    op: Op, body: Body | None = None, check: Callable[[Arguments], None] = lambda arguments: None
) -> CustomOpDef:
    """`torch.ops.nki_kernels.<name>` of a description. By default it runs the op's function."""

    def checked(function: Body, arguments: Arguments) -> Any:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        is_paged = arguments.get("block_table") is not None
        caches = ("k_cache", "v_cache", *("k", "v") * is_paged)
        tensors = {n: x for n, x in tensors.items() if not (n in caches and x.itemsize == 1)}
        inexact = {name: x for name, x in tensors.items() if x.is_floating_point()}
        check_floats(**dict([next(iter(tensors.items()))]) | inexact)
        check(arguments)
        with listed_as(op.name):
            return function(arguments)

    def real(arguments: Arguments) -> Any:
        if not op.results(arguments):  # It only updates, and returns what it was given.
            return run(_for_effect(op.function), **arguments)
        made = body(arguments) if body else run(op.function, **arguments)
        if not body and op.saved and not arguments["save"]:
            made = *([made] if isinstance(made, Tensor) else made), *[None] * len(op.saved)
        return made if isinstance(made, Tensor) else _filled(arguments, made)

    fake = functools.partial(_fake, op)
    bodies = functools.partial(checked, real), functools.partial(checked, fake)
    DESCRIBED[op] = define(op.name, op.schema, *bodies, autocast=op.autocast, on_host=op.on_host)
    count_flops(op, real, functools.partial(named, op.schema))
    if op.weights:
        define_quantized(op.name, op.schema, *bodies, op.weights, op.on_host)
    return DESCRIBED[op]


def _for_effect(function: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(function)
    def call(**arguments: Any) -> None:
        function(**arguments)

    return call


def define(
    name: str,
    schema: str,
    body: Body,
    fake: Body,
    autocast: bool = False,
    on_host: tuple[str, ...] = (),
) -> CustomOpDef:
    """Register an op for every device. `autocast` lowers the tensors that it can't do without.

    The op may write the tensors that its schema marks so, and then has no gradient.
    """
    written = [name for name, each in parameters(schema).items() if each.is_write]

    def by_position(function: Body) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            _refuse_forward_mode()
            arguments = named(schema, args)
            tensors = {n: x for n, x in arguments.items() if isinstance(x, Tensor)}
            common_device(**{n: x for n, x in tensors.items() if not (x.is_cpu and n in on_host)})
            with contextlib.nullcontext() if is_fake(args[0]) else counting_leftovers():
                return tree_map_only(Tensor, _no_view, function(arguments))

        return call

    def shapes(arguments: Arguments) -> Any:
        """Under a profile, meta tensors go through the op itself, which lists its launches."""
        profiled = is_profiling() and not is_fake(next(iter(arguments.values())))
        return (body if profiled else fake)(arguments)

    op = torch.library.custom_op(
        f"nki_kernels::{name}", by_position(body), mutates_args=written, schema=schema
    )
    op.register_fake(by_position(shapes))
    if not written:
        op.register_autograd(functools.partial(_refuse_derivative, name))  # until it gets its own
    op.register_torch_dispatch(FunctionalTensorMode, functools.partial(_inline, by_position(body)))
    for key in _AUTOCAST_KEYS if autocast else ():
        lowered = [str(each.type) == "Tensor" for each in parameters(schema).values()]
        _LIBRARY.impl(name, functools.partial(_under_autocast, op, lowered), key)
    return op


def _no_view(result: Tensor) -> Tensor:
    """Autograd refuses to let a view from within an op be changed in place."""
    return torch.ops.aten._unsafe_view(result, result.shape) if result._is_view() else result


def define_quantized(
    name: str,
    schema: str,
    body: Body,
    fake: Body,
    weights: tuple[str, ...],
    on_host: tuple[str, ...] = (),
) -> None:
    """Let an op take `Quantized` weights. A graph holds "<name>_quantized", of their parts."""

    def in_parts(*args: Any) -> Any:
        arguments = named(schema, args)
        for key, x in list(arguments.items()):
            if isinstance(x, Quantized) and key not in weights:
                raise TypeError(f"{key} is quantized, but {name} takes that only as a weight")
            if isinstance(x, Quantized):
                arguments |= {key: x.codes, f"{key}_scales": x.scales, f"{key}_kind": x.description}
        return op(**arguments)

    def whole(function: Body, parts: Arguments) -> Any:
        arguments = {key: parts[key] for key in parameters(schema)}
        for key in weights:
            if kind := parts[f"{key}_kind"]:
                arguments[key] = Quantized.described(parts[key], parts[f"{key}_scales"], kind)
        return function(arguments)

    more = "".join(f", Tensor? {key}_scales=None, str? {key}_kind=None" for key in weights)
    bodies = functools.partial(whole, body), functools.partial(whole, fake)
    op = define(
        f"{name}_quantized", schema.replace(") ->", f"{more}) ->"), *bodies, on_host=on_host
    )
    RULES[getattr(torch.ops.nki_kernels, name)] = in_parts


@functools.cache
def parameters(schema: str) -> dict[str, torch.Argument]:
    return {each.name: each for each in torch._C.parse_schema(f"op{schema}").arguments}


def named(schema: str, args: tuple) -> Arguments:
    """The dispatcher passes arguments by position, and leaves out the defaults at the end."""
    defaults = {name: each.default_value for name, each in parameters(schema).items()}
    return defaults | dict(zip(defaults, args, strict=False))


def result_dtype(op: Op, result: str, arguments: Arguments, dtype_of: Callable) -> torch.dtype:
    if result in op.dtypes:
        return getattr(torch, op.dtypes[result])
    if result in op.in_float32 or (op.reduction and result in op.reduction.merged_with.values()):
        return torch.float32
    like = op.source_of(result, arguments) or next(iter(arguments))
    chosen = None if result in op.saved else arguments.get("out_dtype")
    return chosen or dtype_of(arguments[like])


def _fake(op: Op, arguments: Arguments) -> Any:
    first, wanted = next(iter(arguments.values())), op.wanted(arguments)
    results = [
        first.new_empty(
            op.shape_of(name, arguments), dtype=result_dtype(op, name, arguments, lambda x: x.dtype)
        )
        if name in wanted
        else None
        for name in op.results(arguments)
    ]
    return results[0] if len(results) == 1 else _filled(arguments, results) or None


def _filled(arguments: Arguments, results: list[Tensor | None]) -> tuple[Tensor, ...]:
    """An op can't return None, so an absent result has no elements."""
    first = next(iter(arguments.values()))
    return tuple(first.new_empty(0) if result is None else result for result in results)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """That of the `torch.autocast` in force, if it would lower this tensor, or else its own."""
    lowered = x.dtype in FLOATS and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if lowered else x.dtype


def autocast_input(value: Any) -> Any:
    """A tensor in that dtype, and all else as it is."""
    if not isinstance(value, Tensor) or autocast_dtype(value) == value.dtype:
        return value
    return value.to(autocast_dtype(value))


def _refuse_derivative(name: str, ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        f"the kernels have no derivative of {name}, and so no second derivative of attention, "
        "softmax or a fused layer: compute that part with PyTorch's own functions"
    )


def _refuse_forward_mode() -> None:
    """PyTorch would give a custom op's output a tangent of zero, without a word."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "the kernels have no forward-mode derivatives (jvp, jacfwd): use backward()"
        )


def _under_autocast(op: CustomOpDef, lowered: list[bool], *args: Any) -> Any:
    inputs = [autocast_input(x) if low else x for x, low in zip(args, lowered, strict=False)]
    with torch._C._DisableAutocast():
        return op(*inputs)


def _inline(body: Callable, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Under torch.compile, put a "neuron" op's launches in the graph. Other devices keep the op."""
    if args[0].device.type != "neuron" or not all(_is_plain(kind) for kind in types):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return body(*args)


def _is_plain(kind: type) -> bool:
    """False for a wrapper such as DTensor, which must hand over its local tensors first."""
    return kind is Tensor or kind.__module__.startswith("torch._subclasses")
