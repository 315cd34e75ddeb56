"""The projection of a layer's input to queries, keys and values."""
