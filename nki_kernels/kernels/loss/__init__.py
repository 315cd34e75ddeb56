"""The cross entropy of a linear layer, as epilogues of its matmul. Start at forward.py."""
