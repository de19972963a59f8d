"""Submodules that load on first use."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def submodules(package: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that imports the submodule asked for."""

    def load(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return import_module(f"{package}.{name}")

    return load
