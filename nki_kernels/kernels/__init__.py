"""Device code: NKI source that goes unchanged to AWS's compiler and to the simulator."""
