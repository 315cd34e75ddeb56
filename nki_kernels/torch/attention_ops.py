"""The attention custom ops, whose band is two integers.

Query i sees key j if `low <= j - i <= high`. None leaves a side open, so `high=0` alone is
PyTorch's `is_causal`.
"""

from typing import Any

from nki_kernels.ops.attention.backward import ATTENTION_BACKWARD
from nki_kernels.ops.attention.forward import ATTENTION
from nki_kernels.ops.attention.problem import Band
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, custom_op
from nki_kernels.torch.tensors import without_repeats


def _keywords(arguments: Arguments) -> dict[str, Any]:
    """Those of the numpy functions."""
    keywords = dict(arguments)
    sides = (keywords.pop(name) for name in ("low", "high"))
    keywords["window"] = Band(*(None if side is None else int(side) for side in sides))
    for name in ("mask",) if keywords.get("bias_grad") else ("mask", "bias"):
        keywords[name] = without_repeats(keywords[name])
    return keywords


attention = custom_op(
    ATTENTION, lambda arguments: run(ATTENTION.function, return_lse=True, **_keywords(arguments))
)
custom_op(
    ATTENTION_BACKWARD, lambda arguments: run(ATTENTION_BACKWARD.function, **_keywords(arguments))
)
