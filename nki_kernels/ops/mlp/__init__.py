"""The gated MLP and its backward pass."""
