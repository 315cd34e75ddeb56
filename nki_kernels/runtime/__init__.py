"""Where a kernel runs: loading, launching, profiling, compiling and benchmarking."""
