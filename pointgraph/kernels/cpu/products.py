"""Matrix products and transposes of small tiles, for use inside kernels."""

import numpy as np
from numpy import ndarray

from pointgraph.kernels.cpu.runtime.jit import helper, routine
from pointgraph.kernels.cpu.runtime.simd import Lanes, maximum, multiply_rows, rows_in_registers, transpose_square
from pointgraph.kernels.cpu.runtime.target import REGISTERS

LANES = REGISTERS.lanes
"""The floats across a tile that `multiply` keeps in registers."""
_SQUARE = REGISTERS.floats
_TALL, _SHORT = 8, 4  # The most rows in a block of a product. Each row also takes an address register.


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
) -> Lanes:
    """`out[:rows] (+)= left[:rows, :depth] @ right[:depth]` on one vector's columns, at best `LANES` of them.

    It returns the largest value of each column, which costs nothing if it goes unread.
    """
    tall, short = rows_in_registers(zeros, _TALL), rows_in_registers(zeros, _SHORT)
    row, stop, top = 0, np.int64(rows), zeros - np.inf
    while stop - row > max(tall, 2 * short) or short < stop - row <= tall:
        top = maximum(multiply_rows(zeros, left, row, stop, depth, right, column, out, add, tall), top)
        row += tall
    while row < stop:  # Short blocks waste less on the last rows.
        top = maximum(multiply_rows(zeros, left, row, stop, depth, right, column, out, add, short), top)
        row += short
    return top
