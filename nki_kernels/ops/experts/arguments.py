"""The operands that `moe` and its backward pass share: their checks, axes and shapes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, Names
from nki_kernels.core.op import Call, Positions
from nki_kernels.core.partition import split
from nki_kernels.ops.matmul.weights import check_weight, format_of, stored
from nki_kernels.ops.mlp.arguments import check_gating
from nki_kernels.runtime.launches import note_assumption

MAX_HIDDEN = 2**14
"""A tile of whole tokens must fit on chip."""
MAX_TOP_K = 1024
MAX_ID = 2**23
"""The kernels compare ids in float32."""
MOST_DRAWN = 2**24
"""Choices, for a profile that has none."""
LONGEST = {"experts": 1024}
CUTS = [{"m": 32 * PARTITIONS}, {"inner": PARTITIONS}, {"experts": 1}, {"m": 1}]
ID_DTYPES = ("int32", "int64", "int16", "int8", "uint32", "uint16", "uint8")
WEIGHTS = ("w_gate_up", "w_down")
BIASES = ("gate_up_bias", "down_bias")

ADDED_ONCE = Positions(
    axes=("inner",),
    shifted=lambda call, spans: {},
    reach=lambda call, spans: call.whole["inner"],
    shares=lambda call, count: [{"inner": some} for some in split(call.whole["inner"], count)],
    once=("down_bias", "ddown_bias"),
    only_adds=True,
)


def check_moe(given: Mapping[str, Any], *like_x: str, **floats: Array | None) -> dict[str, Any]:
    """The arguments of a call. `like_x` names further arrays in x's dtype, and `floats` others."""
    names = ("x", *like_x, *(name for name in BIASES if given[name] is not None))
    arrays = {name: checks.array(name, given[name]) for name in names}
    checks.same_dtype(**arrays)
    arrays |= {name: check_weight(name, given[name], arrays["x"]) for name in WEIGHTS}
    floats["expert_weights"] = given["expert_weights"]
    arrays |= {n: None if x is None else checks.array(n, x) for n, x in floats.items()}
    held = given["held_ids"]
    arguments = arrays | {name: arrays.get(name) for name in BIASES}
    arguments["expert_ids"] = check_ids("expert_ids", given["expert_ids"])
    arguments["held_ids"] = None if held is None else check_ids("held_ids", held)
    arguments |= {name: checks.flag(name, given[name]) for name in ("transposed", "interleaved")}
    check_shapes(arguments)
    arguments["held_ids"] = _checked_held(arguments["held_ids"], arrays["w_down"].shape[0])
    if isinstance(arrays["x"], Spec) and isinstance(arguments["expert_ids"], Spec):
        arguments["expert_ids"] = _typical_ids(arguments["expert_ids"], arguments["held_ids"])
    if not (arguments["transposed"] and format_of(arguments["w_gate_up"])):
        arguments |= in_halves(arguments)
    elif getattr(given["mesh"], "inner", 1) > 1:
        raise ValueError(
            f"mesh={given['mesh']} can't cut a transposed weight in 8 bits along inner: "
            "quantize the weights as (experts, out, in), or share the experts instead"
        )
    return arguments | check_gating(given)


def check_ids(name: str, value: Any) -> Array:
    """As int32."""
    ids = checks.array(name, value, ID_DTYPES)
    if isinstance(ids, np.ndarray) and ids.dtype != np.int32:
        # An id that int32 can't hold is outside the experts, and must not wrap into them.
        return ids.astype(np.int64).clip(-1, np.iinfo(np.int32).max).astype(np.int32)
    return Spec(ids.shape, "int32") if isinstance(ids, Spec) else checks.array(name, ids, ["int32"])


def check_shapes(arguments: Mapping[str, Any]) -> None:
    """It reads only shapes, so PyTorch's fakes use it too."""
    x, w_down, ids = arguments["x"], arguments["w_down"], arguments["expert_ids"]
    checks.rank("x", x, "tokens", "hidden")
    checks.rank("w_down", w_down, *_stored(arguments, ("hidden",), ("inner",)))
    checks.rank("expert_ids", ids, "tokens", "top_k")
    (tokens, hidden), count, inner = x.shape, w_down.shape[0], inner_of(arguments)
    if hidden > MAX_HIDDEN:
        raise ValueError(f"x has rows of {hidden} elements: pass rows of at most {MAX_HIDDEN}")
    if ids.shape[1] > MAX_TOP_K:
        raise ValueError(f"expert_ids has {ids.shape[1]} choices a token: pass at most {MAX_TOP_K}")
    both = _halves(arguments, inner) if arguments["w_gate_up"].ndim == 4 else (2 * inner,)
    expected = {
        "w_down": _stored(arguments, (hidden,), (inner,), count),
        "w_gate_up": _stored(arguments, both, (hidden,), count),
        "gate_up_bias": (count, *both),
        "down_bias": (count, hidden),
        "held_ids": (count,),
        **dict.fromkeys(("expert_ids", "expert_weights"), (tokens, ids.shape[1])),
        **dict.fromkeys(("gate", "up"), (tokens, ids.shape[1], inner)),
        **dict.fromkeys(("residual", "d_out"), (tokens, hidden)),
    }
    for name, shape in expected.items():
        if arguments.get(name) is not None and tuple(arguments[name].shape) != shape:
            way = "(out, in)" if arguments["transposed"] else "(in, out)"
            hint = f". A weight stored as {way} needs transposed={not arguments['transposed']}"
            raise ValueError(
                f"{name} has shape {tuple(arguments[name].shape)}: for x of shape {tuple(x.shape)} "
                f"and {count} experts with {inner} inner columns it must be {shape}"
                + (hint if name in WEIGHTS else "")
            )


def inner_of(arguments: Mapping[str, Any]) -> Any:
    return arguments["w_down"].shape[1 if arguments["transposed"] else 2]


def in_halves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Views in which the gate and the other factor are an axis, so that inner can be cut."""
    count, hidden = arguments["w_down"].shape[0], arguments["x"].shape[1]
    both = _halves(arguments, inner_of(arguments))
    shapes = {
        "w_gate_up": _stored(arguments, both, (hidden,), count),
        "gate_up_bias": (count, *both),
    }
    return {
        n: arguments[n].reshape(shape) for n, shape in shapes.items() if arguments[n] is not None
    }


def operands(arguments: Mapping[str, Any]) -> Axes:
    """Unless the arrays are `in_halves`, none follows the inner axis, so that it can't be cut."""
    is_split = arguments["w_gate_up"].ndim == 4
    inner = "inner" if is_split else inner_of(arguments)
    both = _halves(arguments, inner) if is_split else (2 * inner,)
    return {
        **dict.fromkeys(("x", "residual", "d_out"), ("m", "columns")),
        "w_gate_up": _stored(arguments, both, ("columns",)),
        "w_down": _stored(arguments, ("columns",), (inner,)),
        **dict.fromkeys(("expert_ids", "expert_weights"), ("m", "top_k")),
        "held_ids": ("experts",),
        "gate_up_bias": ("experts", *both),
        "down_bias": ("experts", "columns"),
        **dict.fromkeys(("gate", "up"), ("m", "top_k", inner)),
        "": ("inner",),
    }


def without_empty_axes(call: Call) -> Call:
    """A kernel takes no empty tensor, so an empty axis gets a zero, or a choice that is skipped."""
    shapes = {name: tensor.shape for name, tensor in call.operands.items()}
    if all(all(shape) for shape in shapes.values()):
        return call
    filled = {name: [size or 1 for size in shape] for name, shape in shapes.items() if 0 in shape}
    if call.w_gate_up.ndim == 3 and not inner_of(call.arguments):
        for name in filled.keys() & {"w_gate_up", "gate_up_bias"}:
            filled[name][-1] = 2  # They are not `in_halves`, so this axis is 2 x inner.
    arrays = {name: call.zeros(tuple(filled[name]), _plain_dtype(call, name)) for name in filled}
    if 0 in (*shapes["expert_ids"], call.sizes["experts"]):
        arrays["expert_ids"] = np.full([size or 1 for size in shapes["expert_ids"]], -1, np.int32)
    dtypes = {name: dtype for name, dtype in call.dtypes.items() if call.results[name].nbytes}
    return replace(call.given(**arrays), dtypes=dtypes)


def for_kernel(call: Call) -> dict[str, Array | None]:
    """The experts' arrays as matrices, and biases as matrices of one row."""
    count, hidden = call.sizes["experts"], call.sizes["columns"]
    both, held = (2 * inner_of(call.arguments),), call.held_ids
    shapes = {"w_gate_up": _stored(call.arguments, both, (hidden,), count)}
    shapes |= dict.fromkeys(BIASES, (count, 1, -1))
    arrays = {n: x if (x := call.arguments[n]) is None else x.reshape(s) for n, s in shapes.items()}
    from_zero = isinstance(held, np.ndarray) and held[0] == 0
    for name, weight in zip(WEIGHTS, (arrays["w_gate_up"], call.w_down), strict=True):
        arrays[name], arrays[f"{name}_scales"] = stored(weight)
    return arrays | {"held_ids": None if from_zero else held.reshape(1, -1)}


def in_use(call: Call) -> tuple[int, int]:
    """The pairs that are not skipped, and their experts: all, if the host can't tell."""
    ids, held = call.expert_ids, call.held_ids
    if isinstance(ids, np.ndarray) and isinstance(held, np.ndarray):
        kept = ids[np.isin(ids, held)]
        return kept.size, np.unique(kept).size
    return ids.size, min(ids.size, held.size)


def _plain_dtype(call: Call, name: str) -> Any:
    return call.arguments["x" if name in WEIGHTS else name].dtype


def _checked_held(held: Array | None, count: int) -> Array:
    if held is None:
        return np.arange(count, dtype=np.int32)
    is_readable = isinstance(held, np.ndarray) and count
    if is_readable and ((np.diff(held) != 1).any() or not 0 <= held[0] <= MAX_ID - count):
        raise ValueError(
            f"held_ids begins {held[:4].tolist()}: pass consecutive ids from 0 to {MAX_ID:,}, "
            "such as np.arange(32, 64)"
        )
    return held


def _typical_ids(ids: Spec, held: Array) -> Array:
    """For a profile. Without values it would count every row and weight that a kernel skips."""
    if not isinstance(held, np.ndarray) or not held.size or not 0 < ids.size <= MOST_DRAWN:
        return ids
    note_assumption("each token chooses its experts at random, and all are as likely")
    first = np.random.default_rng(0).integers(held.size, size=(ids.shape[0], 1))
    places = (first + np.arange(ids.shape[1])) % held.size
    return held[places.astype(np.intp)]


def _halves(arguments: Mapping[str, Any], inner: Any) -> Names:
    return (inner, 2) if arguments["interleaved"] else (2, inner)


def _stored(arguments: Mapping[str, Any], out: Names, in_: Names, count: Any = "experts") -> Any:
    """The axes or the shape of a weight."""
    return (count, *in_, *out) if arguments["transposed"] else (count, *out, *in_)
