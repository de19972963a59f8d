"""Starting a Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.memory import in_memory

TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


def launch(kernel: triton.JITFunction, programs: int, like: Tensor, *arguments: object, **options: object) -> None:
    """Run `programs` instances on the device of `like`, which need not be the current one.

    The grid has one axis, since only the first goes past 65,535.
    """
    if programs:
        with torch.cuda.device_of(like):
            kernel[(programs,)](*arguments, **options)


def register_limit(is_large: bool) -> int | None:
    """For `maxnreg`. Left alone, the assembler spills a few of a large kernel's registers to fit one more warp."""
    return 255 if is_large else None


def packed(tensor: Tensor | None) -> Tensor | None:
    """`tensor` as a kernel reads it: contiguous, and really in memory."""
    return None if tensor is None else in_memory(tensor).contiguous()


def strided(tensor: Tensor) -> Tensor:
    """`(N, ...)`, contiguous within each row. It is copied only if it has to be."""
    tensor = in_memory(tensor)
    return tensor if tensor.is_contiguous() or tensor[:1].is_contiguous() else tensor.contiguous()


def block(size: int, least: int = 1) -> int:
    """The side of a tile that holds `size` elements."""
    return max(1 << (size - 1).bit_length(), least)


@torch.compiler.assume_constant_result
def has_tensor_cores(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 and TensorFloat-32 tiles. A CPU stands for Triton's interpreter."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def product_precision(dtype: torch.dtype) -> str | None:
    """Three products of TensorFloat-32 are as exact as one of float32, and faster."""
    return "tf32x3" if dtype is torch.float32 else None
