"""The `nki-kernels` command."""
