"""What the examples share: holding a model on the kernels against stock PyTorch."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OnlyKernels(TorchDispatchMode):
    """Within this, a matmul or an attention call that PyTorch computes itself is an error."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "aten":
            is_product = name in ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul")
            # Rotary embeddings make their table as an outer product, which sums nothing.
            if (is_product and args[0].shape[-1] > 1) or "scaled_dot_product" in name:
                raise RuntimeError(f"{op} ran in PyTorch, not in a kernel")
        return op(*args, **(kwargs or {}))


def relative_error(ours: torch.Tensor, stock: torch.Tensor) -> float:
    """The largest difference, relative to the largest of the stock values."""
    return ((ours.double() - stock.double()).abs().max() / stock.double().abs().max()).item()


def require(holds: bool, claim: str) -> None:
    """Print the claim, or end the program with an error if it is false."""
    if not holds:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}")
