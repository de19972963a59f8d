"""A balanced k-d tree for each cloud, which neighbour search and farthest-point sampling share.

A node holds a run of places. Its left child is the next node and its right child follows the left one's subtree, so
the shape follows from the sizes alone. Every leaf but a cloud's last is full. Equal coordinates are ordered by row,
which keeps piles of duplicates as cheap as any other points.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.runtime.jit import Const, Kernel, helper
from pointgraph.kernels.operands import Layout

MAX_DEPTH = 64
_SUBTREE_POINTS = 8192  # Larger nodes split one level at a time, so that all threads get work.


class Forest(NamedTuple):
    ptr: ndarray
    """`(B + 1,)` each cloud's places."""
    roots: ndarray
    """`(B + 1,)` each cloud's first node."""
    rows: ndarray
    """`(N,)` the caller's row at each place."""
    points: ndarray
    """`(N, D)` float64 coordinates at each place."""
    boxes: ndarray
    """`(nodes, 2 D + 3)` lower corner, upper corner, lowest row, split axis and split coordinate."""


def specialised(dims: int) -> int:
    """Unroll the loops over axes for spatial coordinates; features of every width share one kernel."""
    return Const(dims) if dims <= 3 else dims


@helper
def children(node: int, begin: int, end: int, leaf_size: int) -> tuple[int, int]:
    """The place where a node's run is cut, and its right child."""
    left_leaves = (end - begin + leaf_size - 1) // leaf_size // 2
    return begin + left_leaves * leaf_size, node + 2 * left_leaves


@helper
def _select(keys: ndarray, rows: ndarray, begin: int, end: int, nth: int) -> None:
    """Put the pairs (key, row) that are smaller than the `nth` before it."""
    state = np.uint64(end - begin)
    while end - begin > 1:
        # The median of three pseudo-random keys: no input order makes this quadratic.
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        span = np.uint64(end - begin)
        a = begin + np.int64(((state >> np.uint64(48)) * span) >> np.uint64(16))
        b = begin + np.int64((((state >> np.uint64(32)) & np.uint64(65535)) * span) >> np.uint64(16))
        c = (begin + end) // 2
        a, b = (a, b) if keys[a] < keys[b] else (b, a)
        chosen = a if keys[c] < keys[a] else (b if keys[c] > keys[b] else c)
        pivot, pivot_row, last = keys[chosen], rows[chosen], end - 1
        keys[chosen], rows[chosen] = keys[last], rows[last]
        cut = np.uint64(begin)
        for i in range(np.uint64(begin), np.uint64(last)):  # Swapping every time beats a mispredicted branch.
            key, row = keys[i], rows[i]
            keys[i], rows[i] = keys[cut], rows[cut]
            keys[cut], rows[cut] = key, row
            cut += np.uint64((key < pivot) | ((key == pivot) & (row < pivot_row)))
        keys[last], rows[last] = keys[cut], rows[cut]
        keys[cut], rows[cut] = pivot, pivot_row
        if np.int64(cut) == nth:
            return
        place = int(np.int64(cut))
        begin, end = (place + 1, end) if place < nth else (begin, place)


@Kernel
def _grow(
    start: int,
    stop: int,
    tasks: ndarray,
    deferred: ndarray,
    source: ndarray,
    rows: ndarray,
    keys: ndarray,
    points: ndarray,
    boxes: ndarray,
    leaf_size: int,
    dims: int,
) -> None:
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    for task in range(start, stop):
        stack[0, 0], stack[0, 1], stack[0, 2] = tasks[task, 0], tasks[task, 1], tasks[task, 2]
        depth = 1
        while depth:
            depth -= 1
            node, begin, end = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            places = range(np.uint64(begin), np.uint64(end))
            widest, extent = 0, -1.0
            for axis in range(dims):
                low, high = np.inf, -np.inf
                for place in places:
                    coordinate = source[np.uint32(rows[place]), axis]
                    low, high = coordinate if coordinate < low else low, coordinate if coordinate > high else high
                boxes[node, axis], boxes[node, dims + axis] = low, high
                if high - low > extent:
                    widest, extent = axis, high - low
            lowest_row = rows[begin]
            for place in places:
                lowest_row = min(lowest_row, rows[place])
            boxes[node, 2 * dims] = lowest_row
            if end - begin <= leaf_size:
                for place in places:
                    for axis in range(dims):
                        points[place, axis] = source[np.uint32(rows[place]), axis]
                continue
            for place in places:
                keys[place] = source[np.uint32(rows[place]), widest]
            middle, right = children(node, begin, end, leaf_size)
            _select(keys, rows, begin, end, middle)
            boxes[node, 2 * dims + 1], boxes[node, 2 * dims + 2] = widest, keys[middle]
            pending, top = (deferred, 2 * task) if end - begin > _SUBTREE_POINTS else (stack, depth)
            pending[top, 0], pending[top, 1], pending[top, 2] = right, middle, end
            pending[top + 1, 0], pending[top + 1, 1], pending[top + 1, 2] = node + 1, begin, middle
            if end - begin <= _SUBTREE_POINTS:
                depth += 2


def build(points: Tensor, layout: Layout, leaf_size: int) -> Forest:
    """Index float64 `(N, D)` points."""
    source, ptr = points.numpy(force=True), layout.ptr.numpy(force=True)
    count, dims = source.shape
    roots = np.zeros_like(ptr)
    np.cumsum((ptr[1:] - ptr[:-1] + leaf_size - 1) // leaf_size * 2, out=roots[1:])
    rows = np.arange(count, dtype=np.int32) if layout.order is None else layout.order.int().numpy(force=True)
    forest = Forest(ptr, roots, rows, np.empty_like(source), np.empty((roots[-1], 2 * dims + 3)))
    keys = np.empty(count)
    tasks = np.stack([roots[:-1], ptr[:-1], ptr[1:]], 1)
    while len(tasks := tasks[tasks[:, 2] > tasks[:, 1]]):
        deferred = np.zeros((2 * len(tasks), 3), np.int64)
        _grow.parallel(
            len(tasks),
            1 + len(tasks) * _SUBTREE_POINTS // (2 * count),
            tasks,
            deferred,
            source,
            rows,
            keys,
            forest.points,
            forest.boxes,
            Const(leaf_size),
            specialised(dims),
        )
        tasks = deferred
    return forest
