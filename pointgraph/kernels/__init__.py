"""Compiled loops: Numba in `cpu`, Triton in `cuda`."""
