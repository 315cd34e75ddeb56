"""The matmul kernels."""
