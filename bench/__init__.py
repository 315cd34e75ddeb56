"""Benchmarks: our kernels beside their peers, and the targets that they are held to."""
