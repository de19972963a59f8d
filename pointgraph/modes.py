"""How torch is running the current call: eagerly, traced, transformed or under autocast."""

import torch
from torch import Tensor


def is_exporting() -> bool:
    """Whether the call is being recorded for another runtime, which has none of our kernels."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_traced() -> bool:
    """Whether the call is being compiled or exported, so that values cannot be read."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Only plain tensor operations serve those."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_eager_cpu(tensor: Tensor) -> bool:
    """Whether `tensor` is an ordinary CPU tensor in an ordinary call, so that a kernel may read it directly."""
    return not is_traced() and tensor.is_cpu and type(tensor) in (Tensor, torch.nn.Parameter) and not is_transformed()


def needs_plain_backward(*upstream: Tensor | None) -> bool:
    """Whether a backward is itself recorded, or is given batched gradients, which have no memory for a kernel."""
    return torch.is_grad_enabled() or not all(grad is None or torch._C._has_storage(grad) for grad in upstream)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives `tensor` in a matrix product, or `None` if it leaves it alone."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type  # Building a `device` is slow.
    active = kind != "meta" and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if active else None
