"""The NKI API on numpy: it runs a kernel's own source, checks the chip's rules, and traces it."""
