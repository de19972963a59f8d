"""Compile Numba kernels on first use and keep them on disk."""

import contextlib
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import binding
from numba import types

from pointgraph.kernels.cpu.threads import parallel_for

# No flag may assume that values are finite: -inf is how masks shut pairs out, and NaN must stay visible.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# Numba notices edits only in a kernel's own file, so the cache key covers the whole folder.
_BUILD = hashlib.sha1(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    + f"{binding.get_host_cpu_name()} {numba.config.CPU_NAME} {numba.config.BOUNDSCHECK}".encode()
).hexdigest()

helper = numba.njit(error_model="numpy", forceinline=True, no_cfunc_wrapper=True, no_cpython_wrapper=True)
"""Decorator for a function that only kernels call."""


class Const(int):
    """An integer argument that is compiled into the kernel."""


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    # NumPy has no bfloat16; `simd` reads and writes its bits as uint16.
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def as_rows(tensor: torch.Tensor | None) -> np.ndarray | None:
    """`(N, ...)` as a matrix with adjacent columns, which is what `simd` reads. It is copied only if it has to be."""
    if tensor is None:
        return None
    array = _as_array(tensor)
    array = array.reshape(len(array), math.prod(array.shape[1:]))
    return array if array.strides[1] == array.itemsize else np.ascontiguousarray(array)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, "C" if argument.flags.c_contiguous else "A")
    return types.literal(int(argument)) if isinstance(argument, Const) else numba.typeof(argument)


class Kernel:
    """Decorator for a Numba entry point. It takes CPU tensors, arrays, numbers, `Const`s and `None`."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], tuple[Callable[..., Any], Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Run on the calling thread."""
        run, values = self._bind(arguments)
        return run(*values)

    def parallel(self, size: int, grain: int, *arguments: Any) -> None:
        """Run `kernel(start, stop, *arguments)` over `range(size)`, `grain` items at a time, on all threads."""
        if size > grain:
            run, (_, _, *values) = self._bind((0, 0, *arguments))
            parallel_for(lambda start, stop: run(start, stop, *values), size, grain)
        elif size:
            self(0, size, *arguments)

    def _bind(self, arguments: tuple[Any, ...]) -> tuple[Callable[..., Any], list[Any]]:
        """The machine code for these arguments, and the arguments as it takes them."""
        values = [_as_array(value) if isinstance(value, torch.Tensor) else value for value in arguments]
        key = tuple(
            [
                (value.dtype, value.ndim, value.flags.c_contiguous) if (kind := type(value)) is np.ndarray
                else value if kind is Const else kind
                for value in values
            ]
        )  # fmt: skip
        entry = self._compiled.get(key) or self._compiled.setdefault(
            key, self._compile(tuple(map(_numba_type, values)))
        )
        return entry[0], values

    def _compile(self, signature: tuple[Any, ...]) -> tuple[Callable[..., Any], Any]:
        # Numba numbers a function's cache files without a lock, so two processes that compile different signatures
        # can swap them. One function name for each signature leaves nothing to swap.
        original = self._function
        function = FunctionType(original.__code__, original.__globals__)
        function.__qualname__ += "_" + hashlib.sha1(f"{_BUILD}{signature}".encode()).hexdigest()[:16]
        dispatcher = numba.njit(**_OPTIONS)(function)
        with contextlib.suppress(RuntimeError):  # With no writable folder anywhere, each process compiles.
            dispatcher.enable_caching()
        return dispatcher.compile(signature), dispatcher  # The dispatcher owns the machine code.
