"""The backward pass through the norm that a fused layer begins with."""

import torch
from torch import Tensor

from nki_kernels.torch.library import Arguments
from nki_kernels.torch.matmul_ops import summed
from nki_kernels.torch.sums import add

_OPS = torch.ops.nki_kernels


def normed_again(saved: Arguments) -> Tensor:
    """The tokens as the layer's products had them."""
    if saved["norm_weight"] is None:
        return saved["x"]
    return _OPS.rms_norm(saved["x"], saved["norm_weight"], saved["eps"], saved["norm_offset"])


def norm_gradients(saved: Arguments, d_normed: Tensor, around: Tensor | None) -> dict[str, Tensor]:
    """Those of x and the norm's weight. `around` is what reaches x past the layer, as a residual.

    Under autocast that is wider than the x which the layer had, and the sum stays as wide.
    """
    x, weight = saved["x"], saved["norm_weight"]
    found = {"x": summed(d_normed, like=x)}
    if weight is not None:
        fused, around = (None, around) if _is_wider(around, x) else (around, None)
        options = saved["eps"], saved["norm_offset"], fused
        found["x"], found["norm_weight"] = _OPS.rms_norm_backward(x, weight, found["x"], *options)
    if around is not None:
        found["x"] = add(found["x"], around, around.dtype)
    return found


def _is_wider(around: Tensor | None, x: Tensor) -> bool:
    return around is not None and around.dtype != x.dtype
