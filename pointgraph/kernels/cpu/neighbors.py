"""Exact nearest-neighbour search.

A leaf's worth of nearby queries walks the tree together, one query in each vector lane. Candidates are ranked by
(squared float64 distance, row), so the answer does not depend on the tree.
"""

import numpy as np
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu import tree
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.cpu.runtime.simd import Lanes, bits, full, load, squared, store, where
from pointgraph.kernels.cpu.tree import MAX_DEPTH, children
from pointgraph.kernels.operands import Search

NEEDS_CURVE_ORDER = False
_COUNT_FIRST_ABOVE = 64  # Past this cap, counting a radius's points costs less than reserving room for the cap.
_LANES = 16
_LEAVES_PER_TASK = 64


@helper
def _precedes(distance: Lanes, row: Lanes, other_distance: Lanes, other_row: Lanes) -> Lanes:
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@helper
def _insert(distances: ndarray, found: ndarray, last: int, distance: Lanes, row: Lanes, fits: Lanes) -> None:
    """Insertion sort in every lane at once, from rank `last` down. Rank 0 is a sentinel."""
    here_distance, here_row = load(distances, last, 0, _LANES), load(found, last, 0, _LANES)
    while bits(fits):
        next_distance, next_row = load(distances, last - 1, 0, _LANES), load(found, last - 1, 0, _LANES)
        further = _precedes(distance, row, next_distance, next_row)
        store(distances, last, 0, where(further, next_distance, where(fits, distance, here_distance)))
        store(found, last, 0, where(further, next_row, where(fits, row, here_row)))
        here_distance, here_row, fits, last = next_distance, next_row, further, last - 1


@Kernel
def _search(
    start: int,
    stop: int,
    ptr: ndarray,
    roots: ndarray,
    rows: ndarray,
    points: ndarray,
    boxes: ndarray,
    query_ptr: ndarray,
    first_leaf: ndarray,
    query_rows: ndarray,
    query_points: ndarray,
    limit: float,
    skip_self: bool,
    offsets: ndarray,
    table: ndarray,
    counts: ndarray,
    dims: int,
) -> None:
    """Write each query's neighbours at its `offsets` in `table`; with no offsets, only count those within `limit`."""
    counting = len(offsets) == 0
    stack = np.empty((MAX_DEPTH, 3), np.int64)
    queries = np.empty((dims + 1, _LANES))
    distances = found = np.empty((0, _LANES))
    cloud, above = 0, len(first_leaf) - 1
    while above - cloud > 1:
        middle = (cloud + above) // 2
        cloud, above = (middle, above) if first_leaf[middle] <= start else (cloud, middle)
    for leaf in range(start, stop):
        while first_leaf[cloud + 1] <= leaf:
            cloud += 1
        first = query_ptr[cloud] + (leaf - first_leaf[cloud]) * _LANES
        used = min(_LANES, query_ptr[cloud + 1] - first)
        ranks = 0
        for lane in range(_LANES):
            place = first + min(lane, used - 1)
            for axis in range(dims):
                queries[axis, lane] = query_points[place, axis]
            queries[dims, lane] = query_rows[place] if skip_self else -1
            if not counting:
                ranks = max(ranks, offsets[query_rows[place] + 1] - offsets[query_rows[place]])
        if len(distances) <= ranks:
            distances, found = np.empty((ranks + 1, _LANES)), np.empty((ranks + 1, _LANES))
        own_row = load(queries, dims, 0, _LANES)
        worst_distance, worst_row = full(queries, _LANES, limit), full(queries, _LANES, -1)
        for rank in range(ranks + 1):
            store(distances, rank, 0, worst_distance if rank else worst_row)
            store(found, rank, 0, worst_row)
        within = zeros = full(queries, _LANES, 0)
        filled = 0

        stack[0, 0], stack[0, 1], stack[0, 2] = roots[cloud], ptr[cloud], ptr[cloud + 1]
        depth = 1 if ptr[cloud + 1] > ptr[cloud] and (counting or ranks > 0) else 0
        while depth:
            depth -= 1
            node, begin, end = np.uint64(stack[depth, 0]), stack[depth, 1], stack[depth, 2]
            distance = zeros
            for axis in range(dims):
                query = load(queries, axis, 0, _LANES)
                low, high = boxes[node, axis], boxes[node, dims + axis]
                gap = query - where(query < low, low, where(query > high, high, query))
                distance += squared(gap)
            if not bits(_precedes(distance, boxes[node, 2 * dims], worst_distance, worst_row)):
                continue
            if end - begin > _LANES:
                middle, right = children(np.int64(node), begin, end, _LANES)
                left_first = int(queries[int(boxes[node, 2 * dims + 1]), _LANES // 2] <= boxes[node, 2 * dims + 2])
                slot = depth + left_first
                stack[slot, 0], stack[slot, 1], stack[slot, 2] = np.int64(node) + 1, begin, middle
                slot = depth + 1 - left_first
                stack[slot, 0], stack[slot, 1], stack[slot, 2] = right, middle, end
                depth += 2
                continue
            for candidate in range(np.uint64(begin), np.uint64(end)):
                row = float(rows[candidate])
                distance = zeros
                for axis in range(dims):
                    gap = load(queries, axis, 0, _LANES) - points[candidate, axis]
                    distance += squared(gap)
                distance = where(own_row == row, np.inf, distance)
                fits = _precedes(distance, row, worst_distance, worst_row)
                if counting:
                    within = where(fits, within + 1, within)
                elif bits(fits):
                    filled = min(filled + 1, ranks)
                    _insert(distances, found, filled, distance, row, fits)
                    worst_distance, worst_row = load(distances, ranks, 0, _LANES), load(found, ranks, 0, _LANES)

        store(queries, dims, 0, within)
        for lane in range(used):
            query_row = query_rows[first + lane]
            count = int(queries[dims, lane])
            if not counting:
                offset = offsets[query_row]
                for rank in range(offsets[query_row + 1] - offset):
                    table[np.uint64(offset + rank)] = found[np.uint64(rank + 1), lane]
                    count += found[np.uint64(rank + 1), lane] >= 0
            counts[query_row] = count


@Kernel
def _write_edges(
    start: int,
    stop: int,
    offsets: ndarray,
    table: ndarray,
    counts: ndarray,
    ends: ndarray,
    loop: bool,
    queries: ndarray,
    neighbors: ndarray,
) -> None:
    for row in range(start, stop):
        first = ends[row] - counts[row]
        if loop:
            queries[first - 1] = neighbors[first - 1] = row
        for rank in range(counts[row]):
            queries[np.uint64(first + rank)] = row
            neighbors[np.uint64(first + rank)] = table[np.uint64(offsets[row] + rank)]


def search(request: Search) -> Tensor | None:
    """The edges. Only another device's kernel ever declines."""
    points, queries, loop, dims = (
        request.points,
        request.queries,
        request.loop,
        tree.specialised(request.points.shape[1]),
    )
    cap = min(request.cap, request.read(request.layout.ptr.diff().max()))
    forest = tree.build(points, request.layout, _LANES)
    asking = forest if queries is None else tree.build(queries, request.query_layout, _LANES)
    first_leaf, count = asking.roots // 2, len(asking.rows)

    def run(offsets: ndarray, table: ndarray) -> ndarray:
        counts, grain = np.empty(count, np.int64), max(_LEAVES_PER_TASK * 3 // max(dims, 3), 1)
        arguments = *forest, asking.ptr, first_leaf, asking.rows, asking.points, request.limit, queries is None
        _search.parallel(int(first_leaf[-1]), grain, *arguments, offsets, table, counts, dims)
        return counts

    if request.limit < np.inf and cap > _COUNT_FIRST_ABOVE:
        capacity = run(np.empty(0, np.int64), np.empty(0, np.int32))
    else:
        capacity = np.repeat(np.diff(forest.ptr) - (queries is None), np.diff(asking.ptr))
        if request.query_layout.order is not None:
            capacity[request.query_layout.order.numpy()] = capacity.copy()
    offsets = np.zeros(count + 1, np.int64)
    np.cumsum(np.minimum(capacity, cap - loop), out=offsets[1:])
    request.check_size(int(offsets[-1]) + loop * count)
    counts = run(offsets, table := np.empty(offsets[-1], np.int32))
    ends = np.cumsum(counts + loop)
    edges = request.new_edges(int(ends[-1]))
    _write_edges.parallel(
        count, 8192, offsets, table, counts, ends, loop, edges[request.query_side], edges[1 - request.query_side]
    )
    return edges
