"""Search for one query at a time, which answers any query in n log n.

It walks the tree with a leaf's points in the vector lanes. Those below a bound go in a buffer of twice the wanted size,
unsorted; each time that fills, a selection halves it and lowers the bound.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from pointgraph.kernels.cpu.ranking import precedes, select, sort
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.cpu.runtime.simd import bits, load, squared, store
from pointgraph.kernels.cpu.runtime.threads import count_tasks
from pointgraph.kernels.cpu.search.job import Job, squared_distance
from pointgraph.kernels.cpu.tree import MAX_DEPTH, WIDEST_LOAD, Forest, box_distance, cloud_of, specialised

_LANES = WIDEST_LOAD
_LEAST_TASK, _USUAL_TASK = 2**14, 2**19  # In coordinates read.


@helper
def _reach(last_distance: float, step: float) -> float:
    """Past all the neighbours of a query, given the farthest of another's and the `step` between them, all squared."""
    return (math.sqrt(last_distance) + math.sqrt(step)) ** 2 * (1 + 1e-6) + 1e-280  # Room for rounding and underflow.


@Kernel
def _search(
    start: int,
    stop: int,
    job: Job,
    forest: Forest,
    query_ptr: ndarray,
    query_rows: ndarray,
    places: ndarray,
    visited: ndarray,
    dims: int,
) -> None:
    _, queries, skips_self, limit, cap, offsets, table, counts = job
    ptr, roots, rows, axes, boxes, splits = forest
    counting, room = len(offsets) == 0, 0
    for index in range(start, start if counting else stop):
        room = max(room, offsets[query_rows[places[index]] + 1] - offsets[query_rows[places[index]]])
    distances, found = np.empty(2 * room + 2 * _LANES), np.empty(2 * room + 2 * _LANES, np.int32)
    stack, gaps = np.empty((MAX_DEPTH, 3), np.int64), np.empty(MAX_DEPTH)
    centre, lanes = np.empty(dims), np.empty((1, _LANES))
    last_cloud, last_row, last_count, last_distance = -1, 0, 0, 0.0

    for index in range(start, stop):
        cloud, query_row = cloud_of(query_ptr, places[index]), query_rows[places[index]]
        wanted = cap if counting else offsets[query_row + 1] - offsets[query_row]
        for axis in range(dims):
            centre[axis] = queries[query_row, axis]
        own_row, bound, bound_row = query_row if skips_self else -1, limit, -1
        if cloud == last_cloud and wanted <= last_count:
            bound = min(bound, _reach(last_distance, squared_distance(queries, last_row, queries, query_row, dims)))

        stack[0, 0], stack[0, 1], stack[0, 2], gaps[0] = roots[cloud], ptr[cloud], ptr[cloud + 1], 0
        depth, count, full_at, seen = int(wanted > 0 and ptr[cloud + 1] > ptr[cloud]), 0, wanted, 0
        while depth and not (counting and count >= cap):
            depth -= 1
            top = np.uint64(depth)
            node, begin, end = np.uint64(stack[top, 0]), stack[top, 1], stack[top, 2]
            if not precedes(gaps[top], boxes[node, 2 * dims], bound, bound_row):
                continue
            middle, left, right = splits[node, 0], node + np.uint64(1), np.uint64(splits[node, 1])
            if right:
                left_gap, right_gap = box_distance(boxes, left, centre, dims), box_distance(boxes, right, centre, dims)
                left_first = np.uint64(precedes(left_gap, boxes[left, 2 * dims], right_gap, boxes[right, 2 * dims]))
                slot = top + left_first
                stack[slot, 0], stack[slot, 1], stack[slot, 2], gaps[slot] = left, begin, middle, left_gap
                slot = top + np.uint64(1) - left_first
                stack[slot, 0], stack[slot, 1], stack[slot, 2], gaps[slot] = right, middle, end, right_gap
                depth += 2
                continue
            seen += end - begin
            for first in range(begin, end, _LANES):
                distance = squared(load(axes, 0, first, _LANES) - centre[0])
                for axis in range(1, dims):
                    distance += squared(load(axes, axis, first, _LANES) - centre[axis])
                near = ~bits(distance > bound) & ((1 << min(end - first, _LANES)) - 1)
                store(lanes, 0, 0, distance)
                while near:
                    lane, slot = np.uint64(trailing_zeros(near)), np.uint64(0 if counting else count)
                    near &= near - 1
                    distances[slot], found[slot] = lanes[0, lane], rows[np.uint64(first) + lane]
                    count += precedes(distances[slot], found[slot], bound, bound_row) & (found[slot] != own_row)
                if count >= full_at and not counting:
                    select(distances, found, 0, count, wanted - 1)
                    count, full_at, bound, bound_row = wanted, 2 * wanted, distances[wanted - 1], found[wanted - 1]

        if count and not counting:
            if count > wanted:
                select(distances, found, 0, count, wanted - 1)
                count = wanted
            sort(distances, found, count, stack)
            offset = np.uint64(offsets[query_row])
            for rank in range(np.uint64(count)):
                table[offset + rank] = found[rank]
            last_cloud, last_row, last_count, last_distance = cloud, query_row, count, distances[count - 1]
        counts[query_row], visited[index] = count, seen


def run(job: Job, forest: Forest, leaf_size: int, query_ptr: ndarray, query_rows: ndarray, places: ndarray) -> ndarray:
    """Answer the queries at `places` of `query_rows`. Returns how many points each was compared with."""
    visited, dims = np.empty(len(places), np.int64), job.points.shape[1]
    per_query = (8 * (len(job.table) // len(job.queries) + 16) + leaf_size) * dims
    grain = -(-len(places) // count_tasks(len(places) * per_query, _LEAST_TASK, _USUAL_TASK))
    _search.parallel(len(places), grain, job, forest, query_ptr, query_rows, places, visited, specialised(dims))
    return visited
