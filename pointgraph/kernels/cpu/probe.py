"""A tiny kernel that shows whether Numba, and the internals of it that we use, work here."""

from functools import cache

import numba
import numpy as np

from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.cpu.runtime.simd import full, store


@Kernel
def _fill(start: int, stop: int, out: np.ndarray) -> None:
    store(out, start, 0, full(out, 4, stop))


@cache
def run(device: str) -> None:
    """Raise unless kernels compile and run."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    _fill.parallel(2, 1, out := np.zeros((2, 4), np.float32))
    if out.sum(1).tolist() != [4, 8]:
        raise RuntimeError(f"Numba {numba.__version__} calls kernels in a way that pointgraph does not know")
