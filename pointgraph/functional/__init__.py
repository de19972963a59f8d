"""The attention function and its back ends."""

from pointgraph.functional.backends import attention_backend
from pointgraph.functional.interface import attention

__all__ = ["attention", "attention_backend"]
