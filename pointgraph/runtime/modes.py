"""How torch is running the current call: eagerly, traced, watched, transformed or under autocast."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch._C import _len_torch_dispatch_stack as dispatch_modes
from torch._C import _len_torch_function_stack as function_modes
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.modules import module as all_modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext


class Modes(NamedTuple):
    """How a call on one device is being run. `kernels.read_modes` reads it once, for all of the call's operations."""

    kernels: ModuleType | None
    """The device's package of kernels, unless they are disabled, unusable, or barred by export or `torch.func`."""
    is_watched: bool
    """As `is_watched` says."""
    autocast_dtype: torch.dtype | None
    attention_backend: str | None
    may_fuse: bool
    """Whether nothing expects to see each module, or each of torch's functions."""


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether the call is being recorded for another runtime, which has none of our kernels."""
    # Whenever torch 2.11's compiler traces `torch.compiler.is_exporting`, it takes that for true.
    return torch.compiler._is_exporting_flag or _is_tracing()


def has_mode() -> bool:
    """Whether a function mode or a dispatch mode sees each tensor operation. A default device does not count."""
    if not is_dynamo_compiling() and dispatch_modes():
        return True
    return function_modes() > 0 and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def has_global_hook() -> bool:
    """Whether a hook is registered for all modules."""
    return bool(
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def is_traced() -> bool:
    """Whether the call is being recorded, or run on fake tensors, so that values cannot be read."""
    if is_compiling() or _is_tracing():
        return True
    if not dispatch_modes() and not function_modes():
        return False
    return bool(get_proxy_mode() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE))


def is_watched() -> bool:
    """Whether some tool would miss work that does not pass through torch's dispatcher."""
    if is_compiling() or _is_tracing() or torch.autograd._profiler_enabled():
        return True
    return bool(dispatch_modes() or function_modes()) and has_mode()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Only plain tensor operations serve those."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read what `tensor` holds."""
    return not (is_traced() or tensor.is_meta or type(tensor) is FakeTensor)


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on `tensors`."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives `tensor` in a matrix product, or `None` if it leaves it alone."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type  # Building a `device` is slow.
    active = kind != "meta" and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if active else None
