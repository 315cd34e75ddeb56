"""The activations that a matmul's epilogue can apply."""

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
