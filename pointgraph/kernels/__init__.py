"""Compiled loops: Numba in `cpu`, Triton in `cuda`. Files of one name offer the same functions.

Both packages load their files on first use, so importing the library compiles nothing.
"""

from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.kernels import cpu, cuda, memory

_BY_DEVICE = {"cpu": cpu, "cuda": cuda} if find_spec("triton") else {"cpu": cpu}


def for_device(device: torch.device) -> ModuleType | None:
    """The kernels that run on `device`, if there are any."""
    return _BY_DEVICE.get(device.type)


def empty(shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on `like`'s device, for a kernel to fill."""
    if type(like) is Tensor and like.is_cpu:
        return memory.empty(shape, dtype or like.dtype)
    return like.new_empty(shape, dtype=dtype)


def dropout_scale(p: float) -> float:
    """What multiplies the values that dropout keeps."""
    return 1 / (1 - p) if p < 1 else 0.0


class Adjacency(NamedTuple):
    """Edges grouped by one of their ends, in int32: node `n` owns slots `ptr[n]` to `ptr[n + 1]`."""

    ptr: Tensor
    neighbor: Tensor
    """The other end of the edge in each slot."""
    edge_id: Tensor
    """The caller's number for the edge in each slot."""
