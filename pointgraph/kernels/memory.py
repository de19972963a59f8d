"""Tensors for kernels to fill and to read."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_THRESHOLD = 2**22
_HUGE_PAGE = 2**21


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on the device of `like`.

    Large ones on the CPU come from NumPy, which asks the system for huge pages: faulting in ordinary pages can take
    longer than the kernel that fills them.
    """
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize if type(like) is Tensor and like.is_cpu else 0
    if size < _HUGE_PAGE_THRESHOLD:
        return like.new_empty(*shape, dtype=dtype)
    block = np.empty(size + _HUGE_PAGE, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    storage = torch.from_numpy(block[start : start + size]).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage).resize_(shape)


def in_memory(tensor: Tensor) -> Tensor:
    """`tensor`, with its values at its address. Autograd's zeros have none; a negated view has their opposites."""
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor


def all_in_memory(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`in_memory` of each, with no call for one that is so already."""
    results = [*tensors]
    for place, tensor in enumerate(tensors):
        if tensor is not None and (tensor._is_zerotensor() or tensor.is_neg()):
            results[place] = in_memory(tensor)
    return results


def unexpanded(tensor: Tensor) -> Tensor:
    """A view of `tensor` in which each axis that only repeats its values has size 1."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def empty_side_by_side(*likes: Tensor) -> Sequence[Tensor]:
    """A tensor like each of `likes`. Those of one shape are columns of one matrix, which `joined` gives back whole."""
    first = likes[0]
    if all(like.shape == first.shape for like in likes):
        return first.new_empty(first.shape[0], len(likes), *first.shape[1:]).unbind(1)
    return [like.new_empty(like.shape) for like in likes]


def joined(pieces: Sequence[Tensor]) -> Tensor | None:
    """The matrix whose columns `pieces` are, if they lie in memory that way."""
    first, (rows, width) = pieces[0], pieces[0].shape
    if len(pieces) == 1:
        return first
    strides, storage = (len(pieces) * width, 1), first.untyped_storage().data_ptr()
    for index, piece in enumerate(pieces):
        is_next = piece.storage_offset() == first.storage_offset() + index * width
        if not is_next or piece.stride() != strides or piece.untyped_storage().data_ptr() != storage:
            return None
    return first.as_strided((rows, strides[0]), strides)
