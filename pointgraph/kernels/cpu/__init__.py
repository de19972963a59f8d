"""Numba kernels. Submodules load on first use, as in `cpu.attention.forward`, because importing Numba is slow."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")
