"""Matmuls over groups of rows whose sizes are data. Start at table.py."""
