"""The formulas of the kernels in plain float64 numpy. Installed as `nki_kernels_reference`."""
