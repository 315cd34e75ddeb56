"""Mixtures of experts: choosing each token's experts, and running them."""
