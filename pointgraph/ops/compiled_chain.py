"""A chain of per-token steps on the kernel that runs it whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.modes import autocast_dtype, is_eager_cpu
from pointgraph.ops.steps import Step

MAX_WIDTH = 256
"""Wider layers' weights leave the cache between one tile of tokens and the next, so libraries serve them better."""


def suits(x: Tensor) -> bool:
    """Whether the kernel takes chains that start from `x`."""
    return x.dtype is torch.float32 and x.shape[1] <= MAX_WIDTH and x.numel() > 0 and autocast_dtype(x) is None


def serves(steps: Sequence[Step], tensors: Sequence[Tensor | None], x: Tensor, residual: Tensor | None) -> bool:
    """Whether the kernel may read these tensors by their addresses."""
    for index, tensor in enumerate(tensors):
        if tensor is not None and not (tensor.dtype is steps[index // 2].dtype and tensor.is_cpu):
            return False
    if residual is not None and residual is not x:
        shape = x.shape[0], steps[-1].outputs
        if residual.dtype is not torch.float32 or residual.shape != shape or not is_eager_cpu(residual):
            return False
    return suits(x)


def forward(
    steps: Sequence[Step], tensors: Sequence[Tensor | None], x: Tensor, residual: Tensor | None, pieces: int
) -> tuple[Tensor, ...]:
    """`residual + steps(x)`, in `pieces`."""
    shape, empty = (x.shape[0], steps[-1].outputs // pieces), kernels.memory.empty
    outs = tuple([empty(shape, torch.float32) for _ in range(pieces)])
    kernels.cpu.chain.forward(steps, tensors, x, residual, outs)
    return outs


def backward(
    steps: Sequence[Step], tensors: Sequence[Any], x: Tensor, upstream: Sequence[Tensor], adds_input: bool
) -> list[Tensor | None]:
    """The gradients of `x` and of every step's tensors."""
    grads = [
        tensor.new_empty(tensor.shape) if tensor is not None and tensor.requires_grad else None for tensor in tensors
    ]
    grad_x = kernels.memory.empty(x.shape, torch.float32)
    kernels.cpu.chain.backward(steps, tensors, x, upstream, adds_input, grad_x, grads)
    return [grad_x, *grads]
