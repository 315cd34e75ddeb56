"""Planners: from a problem and a chip to blocks, buffers and splits, in closed form."""
