"""Output buffers that are cheap to touch."""

import math

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_THRESHOLD = 2**22
_HUGE_PAGE = 2**21
_CPU = torch.device("cpu")


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor.

    Large ones come from NumPy, which asks the system for huge pages: faulting in ordinary pages can take longer than
    the kernel that fills them.
    """
    num_bytes = math.prod(shape) * dtype.itemsize
    if num_bytes < _HUGE_PAGE_THRESHOLD:
        return torch.empty(*shape, dtype=dtype, device=_CPU)
    block = np.empty(num_bytes + _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    storage = torch.from_numpy(block[start : start + num_bytes]).untyped_storage()
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage).resize_(shape)
