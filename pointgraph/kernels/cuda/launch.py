"""Starting a Triton kernel.

Triton's own entry binds the arguments by name, formats its options and checks its globals on every call, which takes
longer than a small kernel runs. Here that happens once for each specialisation, and later calls go to its code.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple, overload

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend
from triton.compiler import CompiledKernel, make_backend

from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.memory import all_in_memory, in_memory

TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}
PROGRAMS_TO_FILL = 512
"""Enough programs to fill a large GPU. A kernel with fewer splits its sums."""
_MOST_STAGES_ON_ROCM = 2  # Each stage holds its tiles in 64 kB of shared memory.


class _Compiled(NamedTuple):
    run: Callable[..., None]
    function: int
    metadata: object


class _OnDevice(NamedTuple):
    """What is kept for one kernel on one device."""

    backend: BaseBackend
    current_stream: Callable[[int], int]
    variables: int
    """How many parameters come before the constants."""
    variants: dict[Hashable, _Compiled | str]
    """For each specialisation, its code or the reason why there is none."""


_kept: dict[tuple[Callable[..., None], int], _OnDevice] = {}


def launch(kernel: triton.JITFunction, programs: int, like: Tensor, *arguments: object, **options: Hashable) -> None:
    """Run `programs` instances on the current stream of the device of `like`, or raise a `KernelError`.

    `arguments` are all of the kernel's, its constants last, and `options` are the compiler's. The grid has one axis,
    since only the first goes past 65,535. Nothing here syncs or allocates, so a CUDA graph can capture it.
    """
    if not programs:
        return None
    device = like.get_device()
    if device >= 0 and device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, programs, like, *arguments, **options)
    if not isinstance(kernel, triton.JITFunction):  # Triton's interpreter.
        return kernel[(programs,)](*arguments, **options)
    try:
        backend, current_stream, variables, variants = _kept.get((kernel.fn, device)) or _keep(kernel, device)
        # Triton's own rule for types, alignment, integer width, `None` and tuples, so that the two cannot disagree.
        specialisation = native_specialize_impl(backend, arguments[:variables], False, True, True)
        key = specialisation, arguments[variables:], *options.items()
        if (variant := variants.get(key)) is None:
            variant = variants[key] = _load(kernel, arguments, options)
        if not isinstance(variant, str):
            run, function, metadata = variant
            return run(programs, 1, 1, current_stream(device), function, metadata, None, None, None, *arguments)
    except Exception as error:  # The driver's errors have no type of their own.
        raise KernelError(f"{kernel.fn.__module__}.{kernel.__name__} did not launch: {error}") from error
    raise KernelError(f"{kernel.fn.__module__}.{kernel.__name__} {variant}")


def _keep(kernel: triton.JITFunction, device: int) -> _OnDevice:
    driver = triton.runtime.driver.active
    variables = len(kernel.params) - len(kernel.constexprs)
    kept = _OnDevice(make_backend(driver.get_current_target()), driver.get_current_stream, variables, {})
    return _kept.setdefault((kernel.fn, device), kept)


def _load(kernel: triton.JITFunction, arguments: tuple[object, ...], options: Mapping[str, object]) -> _Compiled | str:
    """A failure is kept like code, since finding it again could take seconds in every call."""
    try:
        compiled = compile_kernel(kernel, arguments, options)
        run = compiled.run  # This loads the code, and checks that it fits the device.
    except Exception as error:  # A compiler can raise anything.
        return f"cannot be built for this GPU: {type(error).__name__}: {error}"
    return _Compiled(run, compiled.function, compiled.packed_metadata)


def compile_kernel(
    kernel: triton.JITFunction, arguments: tuple[object, ...], options: Mapping[str, object]
) -> CompiledKernel:
    """The code for the current device. `options` are chosen for NVIDIA's GPUs, and are fitted here to AMD's."""
    count = len(kernel.params)
    if len(arguments) != count or kernel.constexprs != [*range(count - len(kernel.constexprs), count)]:
        raise TypeError("a kernel's constants must be its last parameters, and be given by position")
    if torch.version.hip:
        options = {name: value for name, value in options.items() if name != "maxnreg"}
        if options.get("num_stages") != 1:
            options["num_stages"] = _MOST_STAGES_ON_ROCM
    return kernel.warmup(*arguments, grid=(1,), **options)


def register_limit(is_large: bool) -> int | None:
    """For `maxnreg`. Left alone, the assembler spills a few of a large kernel's registers to fit one more warp."""
    return 255 if is_large else None


@overload
def packed(tensor: Tensor) -> Tensor: ...
@overload
def packed(tensor: Tensor | None) -> Tensor | None: ...
def packed(tensor: Tensor | None) -> Tensor | None:
    """`tensor` as a kernel reads it: contiguous, and really in memory."""
    return None if tensor is None else in_memory(tensor).contiguous()


def all_packed(*tensors: Tensor | None) -> list[Tensor | None]:
    """`packed` of each."""
    return [tensor if tensor is None else tensor.contiguous() for tensor in all_in_memory(tensors)]


def strided(tensor: Tensor) -> Tensor:
    """`(N, ...)`, contiguous within each row. It is copied only if it has to be."""
    tensor = in_memory(tensor)
    return (
        tensor if tensor.is_contiguous() or _has_packed_rows(tensor.shape[1:], tensor.stride()) else tensor.contiguous()
    )


@lru_cache(maxsize=1024)
def _has_packed_rows(row_shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    step = 1
    for size, stride in zip(reversed(row_shape), reversed(strides), strict=False):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def block(size: int, least: int = 1) -> int:
    """The side of a tile that holds `size` elements."""
    return max(1 << (size - 1).bit_length(), least)


@torch.compiler.assume_constant_result
def has_tensor_cores(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 and float32 tiles. A CPU stands for Triton's interpreter."""
    return device.type != "cuda" or _capability(device) >= (8, 0)


_capability = cache(torch.cuda.get_device_capability)


def product_precision(dtype: torch.dtype) -> str | None:
    """Three matmuls of TensorFloat-32 are as exact as one of float32, and faster. AMD's GPUs take float32 itself."""
    if dtype is not torch.float32:
        return None
    return "ieee" if torch.version.hip else "tf32x3"
