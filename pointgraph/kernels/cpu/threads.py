"""Run Numba kernels on torch's own threads.

A second pool would fight torch's spinning workers for the cores, and Numba's `parallel=True` kills forked processes.
Torch's stable C interface lends its pool, which also makes kernels follow `torch.set_num_threads`.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import torch

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_torch_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_torch_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Worker, ctypes.c_void_p]
_POOL_OWNER = os.getpid()  # A forked child inherits the pool's bookkeeping but not its threads.


def parallel_for(task: Callable[[int, int], object], size: int, grain: int) -> None:
    """Call `task(start, stop)` on consecutive ranges of `grain` items that cover `range(size)`.

    Each thread starts on the share that torch would give it, which is likely still in its cache, and then helps the
    others. The cuts depend on `grain` alone, never on the number of threads.
    """
    starts = range(0, size, grain)
    threads = min(torch.get_num_threads(), len(starts)) if os.getpid() == _POOL_OWNER else 1
    shares = [iter(starts[len(starts) * i // threads : len(starts) * (i + 1) // threads]) for i in range(threads)]
    errors: list[BaseException] = []

    def work(thread: int, *_: object) -> None:
        try:
            for start in chain(*shares[thread:], *shares[:thread]):
                if errors:
                    return
                task(start, min(start + grain, size))
        except BaseException as error:  # Nothing, not even Ctrl-C, can propagate through the C frames above.
            errors.append(error)

    if threads > 1:
        _torch_parallel_for(0, threads, 1, _Worker(work), None)
    work(0)
    if errors:
        raise errors[0]
