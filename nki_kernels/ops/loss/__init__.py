"""The cross entropy of a linear layer, and its gradients."""
