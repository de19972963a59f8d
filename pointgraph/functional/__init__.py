"""The attention function and its back ends."""

from pointgraph.functional.interface import attention
from pointgraph.functional.backends import attention_backend

__all__ = ["attention", "attention_backend"]
