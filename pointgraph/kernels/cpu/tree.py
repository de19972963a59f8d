"""A balanced k-d tree for each cloud, which neighbour search and farthest-point sampling share.

A node holds a run of places. Its left child is the next node and its right child follows the left one's subtree, so
the shape follows from the sizes alone. Every leaf but a cloud's last is full. Equal coordinates are ordered by row,
which keeps piles of duplicates as cheap as any other points.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.ranking import select
from pointgraph.kernels.cpu.runtime.jit import Const, Kernel, helper
from pointgraph.kernels.operands import Layout

MAX_DEPTH = 64
WIDEST_LOAD = 16
"""A vector of this many places may start at any place."""
_SUBTREE_POINTS = 8192  # Larger nodes split one level at a time, so that all threads get work.
_SAMPLE = 32  # About this many of a node's points choose its axis.


class Forest(NamedTuple):
    ptr: ndarray
    """`(B + 1,)` each cloud's places."""
    roots: ndarray
    """`(B + 1,)` each cloud's first node."""
    rows: ndarray
    """`(N,)` the caller's row at each place."""
    axes: ndarray
    """`(D, N + WIDEST_LOAD)` float64 coordinates at each place."""
    boxes: ndarray
    """`(nodes, 2 D + 1)` lower corner, upper corner and lowest row."""
    splits: ndarray
    """`(nodes, 3)` the place where the right child starts, that child, and the axis. A leaf has zeros."""


def specialised(dims: int) -> int:
    """Unroll the loops over axes for spatial coordinates; features of every width share one kernel."""
    return Const(dims) if dims <= 3 else dims


def rows_of(layout: Layout, count: int) -> ndarray:
    """The row at each of the `count` places of `layout`, in int32."""
    return np.arange(count, dtype=np.int32) if layout.order is None else layout.order.int().numpy(force=True)


def first_runs(ptr: ndarray, size: int) -> ndarray:
    """Cut each cloud into runs of `size` places: `(B + 1,)` the number of its first."""
    firsts = np.zeros_like(ptr)
    np.cumsum((ptr[1:] - ptr[:-1] + size - 1) // size, out=firsts[1:])
    return firsts


@helper
def cloud_of(firsts: ndarray, item: int) -> int:
    """The cloud that owns `item`, given each one's first."""
    cloud, above = 0, len(firsts) - 1
    while above - cloud > 1:
        middle = (cloud + above) // 2
        cloud, above = (middle, above) if firsts[middle] <= item else (cloud, middle)
    return cloud


@helper
def box_distance(boxes: ndarray, node: int, centre: ndarray, dims: int) -> float:
    """The squared distance to a node's box. Even after rounding, none of its points is nearer."""
    distance = 0.0
    for axis in range(dims):
        low, high, x = boxes[node, axis], boxes[node, dims + axis], centre[axis]
        nearest = low if low > x else x
        distance += (x - (high if high < nearest else nearest)) ** 2
    return distance


@helper
def _widest_axis(source: ndarray, rows: ndarray, begin: int, end: int, dims: int) -> int:
    widest, extent, step = 0, -1.0, max((end - begin) // _SAMPLE, 1)
    for axis in range(dims):
        low, high, place = np.inf, -np.inf, begin
        while place < end:
            coordinate = source[np.uint32(rows[np.uint64(place)]), axis]
            low, high = coordinate if coordinate < low else low, coordinate if coordinate > high else high
            place += step
        if high - low > extent:
            widest, extent = axis, high - low
    return widest


@helper
def _fill_leaf(
    source: ndarray, rows: ndarray, begin: int, end: int, axes: ndarray, boxes: ndarray, node: int, dims: int
) -> None:
    places, lowest_row = range(np.uint64(begin), np.uint64(end)), rows[begin]
    for axis in range(dims):
        low, high = np.inf, -np.inf
        for place in places:
            coordinate = axes[axis, place] = source[np.uint32(rows[place]), axis]
            low, high = coordinate if coordinate < low else low, coordinate if coordinate > high else high
        boxes[node, axis], boxes[node, dims + axis] = low, high
    for place in places:
        lowest_row = min(lowest_row, rows[place])
    boxes[node, 2 * dims] = lowest_row


@Kernel
def _grow(
    start: int,
    stop: int,
    tasks: ndarray,
    deferred: ndarray,
    source: ndarray,
    forest: Forest,
    leaf_size: int,
    dims: int,
) -> None:
    """Split each task's node, down to its leaves or to the children that are `deferred`."""
    _, _, rows, axes, boxes, splits = forest
    keys = axes[0]  # Free until a leaf fills its part.
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    for task in range(start, stop):
        stack[0, 0], stack[0, 1], stack[0, 2] = tasks[task, 0], tasks[task, 1], tasks[task, 2]
        depth = 1
        while depth:
            depth -= 1
            node, begin, end = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            if end - begin <= leaf_size:
                _fill_leaf(source, rows, begin, end, axes, boxes, node, dims)
                continue
            axis = _widest_axis(source, rows, begin, end, dims)
            for place in range(np.uint64(begin), np.uint64(end)):
                keys[place] = source[np.uint32(rows[place]), axis]
            left_leaves = (end - begin + leaf_size - 1) // leaf_size // 2
            middle, right = begin + left_leaves * leaf_size, node + 2 * left_leaves
            select(keys, rows, begin, end, middle)
            splits[node, 0], splits[node, 1], splits[node, 2] = middle, right, axis
            pending, top = (deferred, 2 * task) if end - begin > _SUBTREE_POINTS else (stack, depth)
            pending[top, 0], pending[top, 1], pending[top, 2] = right, middle, end
            pending[top + 1, 0], pending[top + 1, 1], pending[top + 1, 2] = node + 1, begin, middle
            if end - begin <= _SUBTREE_POINTS:
                depth += 2


@Kernel
def _join_boxes(boxes: ndarray, splits: ndarray) -> None:
    """Give each node above the leaves the box around its children's."""
    dims = boxes.shape[1] // 2
    for node in range(len(boxes) - 1, -1, -1):
        right = splits[node, 1]
        if right:
            for column in range(2 * dims + 1):
                first, second = boxes[node + 1, column], boxes[right, column]
                boxes[node, column] = max(first, second) if dims <= column < 2 * dims else min(first, second)


def build(points: Tensor, layout: Layout, leaf_size: int) -> Forest:
    """Index float64 `(N, D)` points."""
    source, ptr = points.numpy(force=True), layout.ptr.numpy(force=True)
    (count, dims), roots = source.shape, 2 * first_runs(ptr, leaf_size)
    axes, boxes = np.empty((dims, count + WIDEST_LOAD)), np.empty((roots[-1], 2 * dims + 1))
    axes[:, count:] = 0
    forest = Forest(ptr, roots, rows_of(layout, count), axes, boxes, np.zeros((roots[-1], 3), np.int64))
    tasks = np.stack([roots[:-1], ptr[:-1], ptr[1:]], 1)
    while len(tasks := tasks[tasks[:, 2] > tasks[:, 1]]):
        deferred = np.zeros((2 * len(tasks), 3), np.int64)
        grain = 1 + len(tasks) * _SUBTREE_POINTS // (2 * count)
        _grow.parallel(len(tasks), grain, tasks, deferred, source, forest, leaf_size, specialised(dims))
        tasks = deferred
    _join_boxes(boxes, forest.splits)
    return forest
