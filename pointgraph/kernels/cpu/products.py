"""Matrix products and transposes of small tiles, for use inside kernels."""

import numpy as np
import torch
from numpy import ndarray

from pointgraph.kernels.cpu.runtime.jit import helper, routine
from pointgraph.kernels.cpu.runtime.simd import Lanes, load, store, transpose_square

LANES = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""Eight accumulators of this many floats must fit in the registers."""
_SQUARE = min(LANES, 16)


@routine
def aligned_empty(rows: int, columns: int, dtype: type | np.dtype) -> ndarray:
    """Scratch space that starts on a cache line."""
    block = np.empty(rows * columns + 16, dtype)
    first = -np.int64(block.ctypes.data) % 64 // block.itemsize
    return block[first : first + rows * columns].reshape((rows, columns))


@routine
def transpose(source: ndarray, rows: int, columns: int, out: ndarray) -> None:
    """`out[:columns, :rows] = source[:rows, :columns].T`."""
    whole_rows, whole_columns = rows - rows % _SQUARE, columns - columns % _SQUARE
    for row in range(0, whole_rows, _SQUARE):
        for column in range(0, whole_columns, _SQUARE):
            transpose_square(source, row, column, out, _SQUARE)
    for row in range(0 if whole_columns < columns else whole_rows, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            out[np.uint64(column), np.uint64(row)] = source[np.uint64(row), np.uint64(column)]


@helper
def multiply(
    zeros: Lanes, left: ndarray, rows: int, depth: int, right: ndarray, column: int, out: ndarray, add: bool
) -> None:
    """`out[:rows] (+)= left[:rows, :depth] @ right[:depth]` on one vector's columns.

    `out` needs room for `rows` rounded up to 8: the spare ones repeat the last.
    """
    last = np.uint64(rows - 1)
    for row in range(np.uint64(0), np.uint64(rows), np.uint64(8)):
        r1, r2, r3 = min(row + np.uint64(1), last), min(row + np.uint64(2), last), min(row + np.uint64(3), last)
        r4, r5, r6 = min(row + np.uint64(4), last), min(row + np.uint64(5), last), min(row + np.uint64(6), last)
        r7 = min(row + np.uint64(7), last)
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros
        for step in range(np.uint64(depth)):
            line = load(right, step, column, zeros)
            s0, s1 = s0 + line * left[row, step], s1 + line * left[r1, step]
            s2, s3 = s2 + line * left[r2, step], s3 + line * left[r3, step]
            s4, s5 = s4 + line * left[r4, step], s5 + line * left[r5, step]
            s6, s7 = s6 + line * left[r6, step], s7 + line * left[r7, step]
        _put(out, row, column, s0, s1, add)
        _put(out, row + np.uint64(2), column, s2, s3, add)
        _put(out, row + np.uint64(4), column, s4, s5, add)
        _put(out, row + np.uint64(6), column, s6, s7, add)


@helper
def _put(out: ndarray, row: np.uint64, column: int, first: Lanes, second: Lanes, add: bool) -> None:
    below = row + np.uint64(1)
    store(out, row, column, first + load(out, row, column, first) if add else first)
    store(out, below, column, second + load(out, below, column, second) if add else second)
