"""Position encodings in one pass over memory."""

from typing import Any

import torch
from torch import Tensor

from pointgraph.kernels.cpu.runtime.jit import Const, Kernel, as_rows
from pointgraph.kernels.cpu.runtime.simd import (
    full,
    join,
    load,
    narrow,
    repeat,
    shuffle_pairs,
    sqrt,
    store,
    sum_runs,
    tile,
)
from pointgraph.kernels.memory import empty

_ELEMENTS_PER_TASK = 2**18


@Kernel
def _rotate(start: int, stop: int, x: Any, table: Any, out: Any, direction: float, size: Any, pairs: Any) -> None:
    signs = tile(join(full(table, 1, -direction), full(table, 1, direction)), pairs)
    shared = table.shape[1] == size
    for row in range(start, stop):
        for column in range(0, x.shape[1], size):
            head, turn = load(x, row, column, size), load(table, row, 0 if shared else column, size)
            cos, sin = shuffle_pairs(turn, 0, 0), shuffle_pairs(turn, 1, 1)
            store(out, row, column, head * cos + shuffle_pairs(head, 1, 0) * (sin * signs))


@Kernel
def _offset_features(
    start: int, stop: int, pos: Any, edges: Any, out: Any, rate: float, dims: Any, lifted: Any
) -> None:
    one = full(out, 1, 1)
    for edge in range(start, stop):
        offset = load(pos, edges[0, edge], 0, dims) - load(pos, edges[1, edge], 0, dims)
        unit = join(narrow(offset, one) * rate, one)
        unit *= repeat(1 / sqrt(sum_runs(unit * unit, 1)), lifted)
        store(out, edge, 0, join(unit, unit * unit))


def rotate(x: Tensor, table: Tensor, direction: float) -> Tensor:
    """Turn each pair of channels by its angle in `table`, or back if `direction` is -1."""
    count, heads, size = x.shape
    out = empty(x.shape, x.dtype)
    grain = 1 + _ELEMENTS_PER_TASK // (heads * size)
    _rotate.parallel(count, grain, *map(as_rows, (x, table, out)), direction, Const(size), Const(size // 2))
    return out


def offset_features(pos: Tensor, edges: Tensor, length_scale: float, dtype: torch.dtype) -> Tensor:
    """See `functional.positions.offset_features`. `edges` must have been checked against `pos`."""
    dims = pos.shape[1]
    out = empty((edges.shape[1], 2 * dims + 2), dtype)
    _offset_features.parallel(
        len(out), _ELEMENTS_PER_TASK // 8, as_rows(pos), edges, out, 1 / length_scale, Const(dims), Const(dims + 1)
    )
    return out
