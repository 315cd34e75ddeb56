"""The search over legal plans, and the cache that keeps its winners."""
