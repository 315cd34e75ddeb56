"""Ops that make a pass or two over rows."""
