"""Making quantized weights: of a tensor, of a model's layers, and of a checkpoint's entries."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nki_kernels.arrays import Array, Spec
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.ops.matmul import quantize as on_host
from nki_kernels.ops.matmul.weights import stored
from nki_kernels.torch.arguments import check_optional, check_rank
from nki_kernels.torch.quantized import Quantized
from nki_kernels.torch.stacking import EXPERT_WEIGHTS, stack_experts
from nki_kernels.torch.tensors import FLOATS, from_numpy, numpy_dtype, to_numpy

Model = TypeVar("Model", bound=nn.Module)

SCALE_SUFFIXES = ("_scale", "_scale_inv")
"""What checkpoints call the scales of channels, and of blocks. Both multiply the codes."""
_SAVED_AS = {"float8_e4m3": "float8_e4m3fn"}
"""The two spell the numbers up to 240 alike."""


def quantize(
    weight: Tensor, dtype: Any = None, *, block: Any = None, scales: Tensor | None = None
) -> Quantized:
    """`nki_kernels.quantize` of a tensor. The host does it, and the result is on the same device.

    Of a DTensor, each device quantizes its own shard. Given `scales`, the result has dtype
    bfloat16, and `.half()` changes that at no cost.
    """
    check_rank(2, weight=weight)
    check_optional(scales=scales)
    if hasattr(weight, "to_local"):
        return _of_shards(weight, dtype, block, scales)
    if isinstance(weight, Quantized):
        raise TypeError("weight is quantized already: pass weight.dequantize() to do it anew")

    def as_array(x: Tensor) -> Array:
        return Spec(x.shape, numpy_dtype(x.dtype)) if weight.is_meta else to_numpy(x.cpu())

    def as_tensor(x: Array, dtype: torch.dtype) -> Tensor:
        if isinstance(x, Spec):
            return torch.empty(x.shape, dtype=dtype, device="meta")
        return from_numpy(x.view(numpy_dtype(dtype))).to(weight.device)

    dtype = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
    given = None if scales is None else as_array(scales)
    made = on_host.quantize(as_array(weight), dtype, block=block, scales=given)
    parts = map(as_tensor, stored(made), (torch.uint8, torch.float32))
    like = weight.dtype if weight.dtype in FLOATS else torch.bfloat16
    return Quantized(next(parts), next(parts), made.format, like)


def _of_shards(weight: Any, dtype: Any, block: Any, scales: Tensor | None) -> Any:
    if scales is not None or any(place.is_partial() for place in weight.placements):
        raise ValueError(
            "weight is a DTensor of codes or of partial sums: "
            "quantize the whole tensor, and distribute that with src_data_rank=None"
        )
    shard = quantize(weight.to_local().detach(), dtype, block=block)
    where = weight.device_mesh, weight.placements
    return type(weight).from_local(shard, *where, shape=weight.shape, stride=weight.stride())


def quantize_linears(
    model: Model, dtype: Any, *, block: Any = None, skip: tuple[str, ...] | list[str] = ()
) -> Model:
    """Give every linear layer, and every layer of experts, a frozen weight in 8 bits.

    A weight that an embedding shares stays as it is for the embedding. The state dict then holds
    plain tensors, as published checkpoints do: codes, and "weight_scale" or "weight_scale_inv".
    `load_state_dict` takes those, or floats, which it quantizes. A DTensor's entry stays a DTensor
    of quantized shards.

    Args:
        model: It is changed in place, and may be on the meta device.
        dtype: As in `quantize`.
        block: As in `quantize`.
        skip: The modules to leave alone, with all within them, by the end of their names.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: pass a torch.nn.Module")
    format = quantize(torch.empty(1, 1, device="meta"), dtype, block=block).format
    made: dict[Tensor, nn.Parameter] = {}
    modules = _chosen(model, skip)
    layers = [(module, name) for module in modules for name in _weights_of(module)]
    others = (
        w for each in modules for w in _quantized_weights(each).values() if w.format != format
    )
    if not layers and (other := next(others, None)) is not None:
        raise ValueError(f"the layers are quantized already, as {other!r}: start from floats")
    for module, name in layers:  # No layer changes until all have been quantized.
        if (weight := getattr(module, name)) not in made:
            made[weight] = nn.Parameter(quantize(weight, dtype, block=block), requires_grad=False)
    for module, name in layers:
        setattr(module, name, made[getattr(module, name)])
    for module in dict(layers):
        module.register_state_dict_post_hook(_save_codes)
        module.register_load_state_dict_pre_hook(_load_codes)
    for module in model.modules():
        if hasattr(type(module), "get_expanded_tied_weights_keys"):
            _untie(module)
        if hasattr(getattr(module, "config", None), "save_pretrained"):
            _mark_config(module, format)
    return model


def _quantized_names(module: nn.Module) -> set[str]:
    weights = module.named_parameters(remove_duplicate=False)
    return {name for name, x in weights if isinstance(getattr(x, "_local_tensor", x), Quantized)}


def _untie(model: Any) -> None:
    """Keep transformers from tying a quantized head to floats again."""
    if not (names := _quantized_names(model)):
        return
    tied = {"_tied_weights_keys": model.get_expanded_tied_weights_keys()}
    tied["all_tied_weights_keys"] = getattr(model, "all_tied_weights_keys", {})
    for field, pairs in tied.items():
        setattr(model, field, {name: to for name, to in pairs.items() if name not in names})


def _mark_config(module: Any, format: Format) -> None:
    """Keep transformers from loading the codes as floats. A model's parts share its config."""
    if not _quantized_names(module):
        return
    # `from_pretrained` refuses an entry without a "quant_method", but skips an unknown method.
    module.config.quantization_config = {
        "dtype": format.dtype,
        "block": format.block[1] or None,
        "load_with": "nki_kernels.torch.quantize_linears, and then load_state_dict",
    }


def _chosen(model: nn.Module, skip: Any) -> list[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    left: set[nn.Module] = set()
    for ending in [skip] if isinstance(skip, str) else skip:
        found = [module for name, module in modules.items() if f".{name}".endswith(f".{ending}")]
        if not found:
            raise ValueError(f"skip has {ending!r}, but no module's name ends so: leave it out")
        left.update(inner for module in found for inner in module.modules())
    return [module for module in model.modules() if module not in left]


def _weights_of(module: nn.Module) -> list[str]:
    """Those that are still floats. A weight that is computed, as by `weight_norm`, is none."""
    names: tuple[str, ...] = ("weight",) if isinstance(module, nn.Linear) else ()
    if type(module).__name__.endswith("Experts"):
        names = tuple(EXPERT_WEIGHTS)
    own = dict(module.named_parameters(recurse=False))
    local = {name: getattr(x, "_local_tensor", x) for name, x in own.items() if name in names}
    return [name for name, x in local.items() if not isinstance(x, Quantized)]


def _quantized_weights(module: nn.Module) -> dict[str, Quantized]:
    own = module.named_parameters(recurse=False)
    return {name: weight for name, weight in own if isinstance(weight, Quantized)}


def _save_codes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, weight in _quantized_weights(module).items():
        format = weight.format
        if not _fits_a_checkpoint(weight):
            raise ValueError(
                f"{prefix}{name} is transposed, or begins or is cut within a block, which a "
                "checkpoint's scales can't describe: quantize its dequantize() again"
            )
        dtype = getattr(torch, _SAVED_AS.get(format.dtype, format.dtype))
        state[prefix + name] = weight.codes.mT.contiguous().view(dtype)
        state[prefix + name + SCALE_SUFFIXES[format.in_blocks]] = weight.scales.detach()


def _fits_a_checkpoint(weight: Quantized) -> bool:
    """Whether its scales are those of channels, or of square blocks from its first element on."""
    (height, width), offsets = weight.format.block, weight.format.offset
    axes = zip(offsets, weight.shape[-2:], strict=True)
    is_aligned = height == width and all(not start or start + n <= width for start, n in axes)
    return not weight.transposed and (is_aligned or not weight.format.in_blocks)


def _load_codes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, weight in _quantized_weights(module).items():
        key, format = prefix + name, weight.format
        stack_experts(state, prefix, name, weight, SCALE_SUFFIXES[format.in_blocks])
        if key not in state or isinstance(state[key], Quantized):
            continue
        scales = next((state.pop(key + end) for end in SCALE_SUFFIXES if key + end in state), None)
        _check_entry(key, state[key], scales, weight)
        try:
            found = quantize(state[key], format.dtype, block=format.block[1] or None, scales=scales)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{key} doesn't load into {weight!r}: {error}") from None
        state[key] = found.to(weight.dtype)


def _check_entry(key: str, entry: Tensor, scales: Tensor | None, weight: Quantized) -> None:
    """In the words of a checkpoint."""
    if entry.itemsize != 1:
        return
    if scales is None:
        names = " or ".join(key + end for end in SCALE_SUFFIXES)
        raise ValueError(f"{key} holds codes, but the checkpoint has no {names}: add their scales")
    dtype, own = str(entry.dtype).removeprefix("torch."), weight.format.dtype
    if dtype != _SAVED_AS.get(own, own):
        raise ValueError(
            f"{key} holds codes in {dtype}, and the model has {weight!r}: "
            f"pass {dtype!r} to quantize_linears"
        )
