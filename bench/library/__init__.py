"""nki-library's kernels, launched and judged by its own tests."""
