"""The attention custom ops, whose band is two integers.

Query i sees key j if `low <= j - i <= high`. None leaves a side open, so `high=0` alone is
PyTorch's `is_causal`. The ragged op has `left` and `right`, which count from a query's own key.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nki_kernels.ops.attention.backward import ATTENTION_BACKWARD
from nki_kernels.ops.attention.dropout import TERMS, signs_of
from nki_kernels.ops.attention.forward import ATTENTION
from nki_kernels.ops.attention.options import check_window
from nki_kernels.ops.attention.problem import Band
from nki_kernels.ops.attention.varlen import VARLEN_ATTENTION
from nki_kernels.ops.attention.varlen_backward import VARLEN_ATTENTION_BACKWARD
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, custom_op
from nki_kernels.torch.tensors import without_repeats


def window_sides(window: Any) -> list[int | None]:
    """An op's integers have 64 bits, so a side such as `sys.maxsize` becomes no limit."""
    return [None if side is None or side >= 2**62 else side for side in check_window(window)]


def seed_tensor(q: Tensor, rate: float, name: str, seed: int | None = None) -> Tensor | None:
    """The op's `seed` for this rate of dropping weights, whose argument has this `name`.

    By default it is from the CPU's generator, which `torch.manual_seed` sets and checkpoints save.
    """
    if not isinstance(rate, (int, float, np.floating, torch.SymFloat)):
        raise TypeError(f"{name} is a {type(rate).__name__}: pass a float")
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} is {rate}: pass a probability, from 0 to 1")
    if rate == 0:
        return None
    if seed is None:
        signs = 1 - 2 * torch.randint(2, (*q.shape[:2], TERMS), dtype=torch.float32, device="cpu")
    elif torch.compiler.is_compiling():
        signs = _signs_in_graph(seed // 2**32, seed % 2**32, *q.shape[:2])
    else:
        signs = _signs(seed, *q.shape[:2])
    signs = signs.to(q.device)
    if hasattr(q, "device_mesh"):  # A DTensor's ranks each draw for all heads, and keep their own.
        return q.from_local(signs, q.device_mesh, run_check=False)  # type: ignore[attr-defined]
    return signs


def _signs(seed: int, batch: int, heads: int) -> Tensor:
    return torch.tensor(signs_of(seed, (batch, heads, TERMS)), device="cpu")


@torch.library.custom_op("nki_kernels::_signs", mutates_args=())
def _signs_in_graph(high: int, low: int, batch: int, heads: int) -> Tensor:
    """As an op, so that a new seed needs no new graph. It comes in halves, to fit int64."""
    return _signs(high * 2**32 + low, batch, heads)


@_signs_in_graph.register_fake
def _(high: int, low: int, batch: int, heads: int) -> Tensor:
    return torch.empty(batch, heads, TERMS, dtype=torch.float32, device="cpu")


def _keywords(arguments: Arguments) -> dict[str, Any]:
    """Those of the numpy functions."""
    keywords = dict(arguments)
    sides = (keywords.pop(name) for name in ("low", "high"))
    keywords["window"] = Band(*(None if side is None else int(side) for side in sides))
    for name in ("mask",) if keywords.get("bias_grad") else ("mask", "bias"):
        keywords[name] = without_repeats(keywords[name])
    return keywords


def varlen_keywords(arguments: Arguments) -> dict[str, Any]:
    """The same for the ragged ops."""
    counts = ("left", "right", "max_seqlen_q", "max_seqlen_k")
    keywords = arguments | {n: int(arguments[n]) for n in counts if arguments[n] is not None}
    window = keywords.pop("left"), keywords.pop("right")
    return keywords | {"window": window}


varlen_attention = custom_op(
    VARLEN_ATTENTION,
    lambda arguments: run(VARLEN_ATTENTION.function, return_lse=True, **varlen_keywords(arguments)),
)
custom_op(
    VARLEN_ATTENTION_BACKWARD,
    lambda arguments: run(VARLEN_ATTENTION_BACKWARD.function, **varlen_keywords(arguments)),
)
attention = custom_op(
    ATTENTION, lambda arguments: run(ATTENTION.function, return_lse=True, **_keywords(arguments))
)
custom_op(
    ATTENTION_BACKWARD, lambda arguments: run(ATTENTION_BACKWARD.function, **_keywords(arguments))
)
