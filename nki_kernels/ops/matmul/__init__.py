"""Matmul, and two of them in a chain."""

from nki_kernels.ops.matmul.product import matmul, matmul_plan

__all__ = ["matmul", "matmul_plan"]
