"""The public functions: each validates, plans and launches."""
