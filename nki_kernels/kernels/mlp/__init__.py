"""The gated MLP and its backward pass, as sources and sinks of the matmul's main loop."""
