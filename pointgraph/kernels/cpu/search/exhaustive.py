"""Exact distances to every point of a cloud, for the queries whose ties `shortlist` cannot afford to break.

A query sits in each vector lane. Points come in the order of their rows, so one that only ties is never wanted.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from pointgraph.kernels.cpu.products import aligned_empty
from pointgraph.kernels.cpu.ranking import select, sort
from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.cpu.runtime.simd import bits, load, store
from pointgraph.kernels.cpu.search.grouped import LANES, point_distances
from pointgraph.kernels.cpu.search.job import OPEN, Job
from pointgraph.kernels.cpu.tree import MAX_DEPTH, cloud_of, first_runs


@Kernel
def _search(
    start: int,
    stop: int,
    job: Job,
    ptr: ndarray,
    rows: ndarray,
    query_ptr: ndarray,
    query_rows: ndarray,
    firsts: ndarray,
) -> None:
    points, queries, skips_self, limit, _, offsets, table, counts = job
    axes, dims, stack = points.T, points.shape[1], np.empty((MAX_DEPTH, 2), np.int64)
    group, bounds, lanes = aligned_empty(dims, LANES, np.float64), np.empty((1, LANES)), np.empty((1, LANES))
    wants, held = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    for index in range(start, stop):
        cloud = cloud_of(firsts, index)
        first = query_ptr[cloud] + (index - firsts[cloud]) * LANES
        used, room = min(LANES, query_ptr[cloud + 1] - first), 0
        for lane in range(LANES):
            query_row = query_rows[first + min(lane, used - 1)]
            for axis in range(dims):
                group[axis, lane] = queries[query_row, axis]
            wants[lane], held[lane] = offsets[query_row + 1] - offsets[query_row] if lane < used else 0, 0
            bounds[0, lane], room = limit if wants[lane] else 0, max(room, 2 * wants[lane])
        keys, found = np.empty((LANES, room)), np.empty((LANES, room), np.int32)

        for row in rows[ptr[cloud] : ptr[cloud + 1]]:
            distances = point_distances(axes, np.uint64(row), group, dims)
            near = bits(distances < load(bounds, 0, 0, LANES))
            store(lanes, 0, 0, distances)
            while near:
                lane, near = trailing_zeros(near), near & (near - 1)
                keys[lane, held[lane]], found[lane, held[lane]] = lanes[0, lane], row
                held[lane] += not (skips_self and row == query_rows[first + lane])
                if held[lane] == 2 * wants[lane]:
                    select(keys[lane], found[lane], 0, held[lane], wants[lane] - 1)
                    held[lane], bounds[0, lane] = wants[lane], keys[lane, wants[lane] - 1]

        for lane in range(used):
            query_row = query_rows[first + lane]
            sort(keys[lane], found[lane], held[lane], stack)
            counts[query_row] = min(held[lane], wants[lane])
            for rank in range(counts[query_row]):
                table[offsets[query_row] + rank] = found[lane, rank]


def run(job: Job, ptr: ndarray, rows: ndarray, query_ptr: ndarray, query_rows: ndarray) -> None:
    """Answer the open queries, among the points whose clouds are `ptr` and `rows`. The job must not be to count."""
    places = np.flatnonzero(job.counts[query_rows] == OPEN)
    open_ptr = np.searchsorted(places, query_ptr)
    firsts = first_runs(open_ptr, LANES)
    _search.parallel(int(firsts[-1]), 1, job, ptr, rows, open_ptr, query_rows[places], firsts)
