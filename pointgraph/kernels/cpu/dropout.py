"""Dropout on a matrix, from a random seed for each row and each column.

A cell's fate follows from its two seeds, so attention's backward can work it out again, and a whole mask costs far less
than drawing each cell from torch's serial generator.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.cpu.runtime.simd import full, load, store, uniform
from pointgraph.kernels.memory import empty

_LANES = 16
_CELLS_PER_TASK = 2**16


@Kernel
def _fill(start: int, stop: int, row_seeds: Any, column_seeds: Any, p: float, keep: Any) -> None:
    draws = np.empty((1, column_seeds.shape[1]), np.float32)
    for row in range(start, stop):
        matrix = row // row_seeds.shape[1]
        seed = row_seeds[matrix, row - matrix * row_seeds.shape[1]]
        for column in range(0, draws.shape[1], _LANES):
            store(draws, 0, column, uniform(load(column_seeds, matrix, column, _LANES), seed, full(draws, 1, 0)))
        for column in range(np.uint64(keep.shape[1])):
            keep[row, column] = draws[0, column] >= np.float32(p)


def seeds(*shape: int) -> Tensor:
    """Fresh seeds, from torch's generator."""
    return empty(shape, torch.int32).random_()


def survivors(row_seeds: Tensor, column_seeds: Tensor, p: float) -> Tensor:
    """Which cells of `(..., T, S)` matrices are kept, given `(..., T)` and `(..., S)` seeds."""
    keep = empty((*row_seeds.shape, columns := column_seeds.shape[-1]), torch.bool)
    if keep.numel():
        padded = torch.nn.functional.pad(column_seeds.reshape(-1, columns), (0, -columns % _LANES)).contiguous()
        rows = row_seeds.reshape(len(padded), -1)
        _fill.parallel(rows.numel(), _CELLS_PER_TASK // columns + 1, rows, padded, float(p), keep.view(-1, columns))
    return keep
