"""Attention: the pieces that its kernels share, and the kernels."""
