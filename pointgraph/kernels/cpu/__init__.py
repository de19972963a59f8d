"""Numba kernels."""

from pointgraph.kernels.lazy import submodules

__getattr__ = submodules(__name__)
