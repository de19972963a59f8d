"""Rotary positions in one pass over memory."""

import numpy as np

from pointgraph.kernels.cpu.runtime.jit import DTYPES, Const, Kernel, as_rows
from pointgraph.kernels.cpu.runtime.simd import full, join, load, shuffle_pairs, store, tile
from pointgraph.kernels.operands import Gradients, Results, Rotation

__all__ = ["DTYPES", "allocate", "backward", "forward"]
PLAIN_GRADIENTS = ("table",)
allocate = Rotation.allocate
_ELEMENTS_PER_TASK = 2**18


@Kernel
def _rotate(
    start: int,
    stop: int,
    x: np.ndarray,
    table: np.ndarray,
    out: np.ndarray,
    direction: float,
    size: Const,
    pairs: Const,
) -> None:
    signs = tile(join(full(table, 1, -direction), full(table, 1, direction)), pairs)
    shared = table.shape[1] == size
    for row in range(start, stop):
        for column in range(0, x.shape[1], size):
            head, turn = load(x, row, column, size), load(table, row, 0 if shared else column, size)
            cos, sin = shuffle_pairs(turn, 0, 0), shuffle_pairs(turn, 1, 1)
            store(out, row, column, head * cos + shuffle_pairs(head, 1, 0) * (sin * signs))


def forward(operands: Rotation, results: Results, direction: float = 1.0) -> None:
    count, heads, size = operands.x.shape
    arrays = as_rows(*operands, *results)
    _rotate.parallel(count, 1 + _ELEMENTS_PER_TASK // (heads * size), *arrays, direction, Const(size), Const(size // 2))


def backward(operands: Rotation, results: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    return operands.turn_back(forward, grad_results)
