"""A tiny kernel that shows whether Triton works here: it needs a C compiler, and a GPU that it supports."""

from functools import cache

import torch
import triton
import triton.language as tl

from pointgraph.kernels.cuda import launch


@triton.jit
def _fill(out):
    tl.store(out, 1)


@cache
def run(device: str) -> None:
    """Raise unless kernels compile and launch."""
    launch.launch(_fill, 1, out := torch.empty(1, dtype=torch.int32, device=device), out)
