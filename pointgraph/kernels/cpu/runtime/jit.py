"""Compile Numba kernels on first use and keep them on disk."""

import contextlib
import gc
import hashlib
import math
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from numba.core.caching import FunctionCache

from pointgraph.kernels.cpu.runtime import target, threads
from pointgraph.kernels.memory import in_memory
from pointgraph.runtime.checks import warn_once

# No flag may assume that values are finite: -inf is how masks shut pairs out, and NaN must stay visible.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# Numba notices edits only in a kernel's own file, so the cache key covers the whole folder.
_BUILD = hashlib.sha1(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    + f"{target.DESCRIPTION} {numba.config.BOUNDSCHECK}".encode()
).hexdigest()

DTYPES = torch.float32, torch.float64, torch.bfloat16
"""The floating-point types that kernels read. Numba has no float16."""

_array_kind = operator.attrgetter("dtype", "ndim", "flags.c_contiguous")
"""What decides an array's Numba type, and is far quicker to find."""
_TASKS_BETWEEN_SIGNALS = 64  # For each thread. Ctrl-C is noticed only in Python.


def helper(function: Any, inline: bool = True) -> Any:
    """Decorator for a function that only kernels call. Its integers cannot be the lengths of vectors."""
    dispatcher = numba.njit(**_OPTIONS, forceinline=inline, no_cpython_wrapper=True)(function)
    resolve = dispatcher.get_call_template
    # Numba would compile it again for each literal that it is given.
    dispatcher.get_call_template = lambda arguments, keywords: resolve(tuple(map(types.unliteral, arguments)), keywords)
    return dispatcher


def routine(function: Any) -> Any:
    """Like `helper`, for a long function that is called from several places."""
    return helper(function, inline=False)


class Const(int):
    """An integer argument that is compiled into the kernel."""


def _as_bits(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so `simd` reads and writes its bits as uint16."""
    return in_memory(tensor).view(torch.uint16).numpy(force=True)


def as_rows(*tensors: torch.Tensor | None) -> list[np.ndarray | None]:
    """Each `(N, ...)` as a matrix with adjacent columns, which `simd` reads. It is copied only if it has to be."""
    arrays: list[np.ndarray | None] = []
    for tensor in tensors:
        if tensor is None:
            arrays.append(None)
            continue
        array = _as_bits(tensor) if tensor.dtype is torch.bfloat16 else tensor.numpy(force=True)
        array = array if array.ndim == 2 else array.reshape(len(array), math.prod(array.shape[1:]))
        arrays.append(array if array.strides[1] == array.itemsize else np.ascontiguousarray(array))
    return arrays


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, "C" if argument.flags.c_contiguous else "A")
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([*map(_numba_type, argument)], type(argument))
    return types.literal(int(argument)) if isinstance(argument, Const) else numba.typeof(argument)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Numba makes many objects, and each full collection that they set off walks all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Cache(FunctionCache):
    """Numba's, for which a damaged file or a full disk only costs a compilation."""

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception as error:  # Unpickling damaged bytes can raise anything.
            _warn_of_cache(error)
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, code: object) -> None:
        try:
            super().save_overload(signature, code)
        except Exception as error:
            _warn_of_cache(error)


def _warn_of_cache(cause: Exception) -> None:
    warn_once("cache", "the kernel cache is unusable, so kernels compile afresh; NUMBA_CACHE_DIR moves it", cause)


def _compile(original: Any, signature: tuple[Any, ...]) -> Any:
    """A dispatcher, which owns the machine code, for this one signature."""
    # Numba numbers a function's cache files without a lock, so two processes that compile different signatures
    # can swap them. One function name for each signature leaves nothing to swap.
    function = FunctionType(original.__code__, original.__globals__)
    function.__qualname__ += "_" + hashlib.sha1(f"{_BUILD}{signature}".encode()).hexdigest()[:16]
    dispatcher = numba.njit(**_OPTIONS)(function)
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError as error:  # There is no writable folder anywhere.
        _warn_of_cache(error)
    with _gc_paused():
        dispatcher.compile(signature)
    return dispatcher


class Code:
    """A kernel, compiled for one signature."""

    def __init__(self, function: Any, signature: tuple[Any, ...]) -> None:
        self._dispatchers = [_compile(function, signature)]
        (self._compiled,) = self._dispatchers[0].overloads.values()
        self.run = self._compiled.entry_point

    def parallel(self, size: int, grain: int, values: tuple[Any, ...]) -> None:
        """As `Kernel.parallel`, with arrays in place of tensors. The caller vouches for their types."""
        if size <= grain or (count := threads.available()) == 1:
            for start in range(0, size, grain or 1):
                self.run(start, min(start + grain, size), *values)
            return
        launch, address = self.launcher
        step = _TASKS_BETWEEN_SIGNALS * count * grain
        for start in range(0, size, step):
            launch(threads.POOL, count, address, start, min(start + step, size), grain, values)

    @cached_property
    def launcher(self) -> tuple[Callable[..., None], int]:
        """`threads.share_out` for this kernel, and the kernel's address."""
        signature = *[types.int64] * 6, types.Tuple(self._compiled.signature.args[2:])
        self._dispatchers.append(dispatcher := _compile(threads.share_out, signature))
        address = self._compiled.library.get_pointer_to_function(self._compiled.fndesc.llvm_func_name)
        return dispatcher.overloads[signature].entry_point, address


class _Places(NamedTuple):
    """Where the arguments of each kind are, among those of given Python types."""

    tensors: list[int]
    arrays: list[int]
    """The tensors too."""
    constants: list[int]
    named_tuples: list[int]

    @classmethod
    def of(cls, kinds: tuple[type, ...]) -> "_Places":
        def find(*wanted: type) -> list[int]:
            return [place for place, kind in enumerate(kinds) if kind is not tuple and issubclass(kind, wanted)]

        return cls(find(torch.Tensor), find(torch.Tensor, np.ndarray), find(Const), find(tuple))


class Kernel:
    """Decorator for a Numba entry point. It takes CPU tensors, arrays, numbers, `Const`s and `None`.

    It also takes named tuples of arrays, numbers and `None`, and plain tuples that keep their length and types.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._codes: dict[tuple[Any, ...], Code] = {}
        self._places: dict[tuple[type, ...], _Places] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Run on the calling thread."""
        code, values = self._bind(arguments)
        return code.run(*values)

    def parallel(self, size: int, grain: int, *arguments: Any) -> None:
        """Run `kernel(start, stop, *arguments)` over `range(size)`, `grain` items at a time, on all threads."""
        if size:
            code, values = self._bind((0, 0, *arguments))
            code.parallel(size, grain, tuple(values[2:]))

    def for_ranges(self, *arguments: Any) -> Code:
        """The machine code that `parallel` would run, for a caller whose arguments keep their types."""
        return self._bind((0, 0, *arguments))[0]

    def _bind(self, arguments: tuple[Any, ...]) -> tuple[Code, list[Any]]:
        """The machine code for these arguments, and the arguments as it takes them."""
        values, kinds = [*arguments], tuple(map(type, arguments))
        places = self._places.get(kinds) or self._places.setdefault(kinds, _Places.of(kinds))
        for place in places.tensors:
            tensor = values[place]
            values[place] = _as_bits(tensor) if tensor.dtype is torch.bfloat16 else tensor.numpy(force=True)
        at = values.__getitem__
        key = [kinds, *map(_array_kind, map(at, places.arrays)), *map(at, places.constants)]
        for place in places.named_tuples:
            for field in values[place]:
                key.append(_array_kind(field) if type(field) is np.ndarray else type(field))
        code = self._codes.get(signature := tuple(key))
        return code or self._codes.setdefault(signature, Code(self._function, tuple(map(_numba_type, values)))), values
