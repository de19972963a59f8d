"""Search for the lowest rows within a limit. A leaf of queries walks the tree together, one in each vector lane.

A heap holds the nodes and points that are near one of them, by lowest row. So points leave it in the order of their
rows, and the walk ends once every list is full.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from pointgraph.kernels.cpu.products import aligned_empty
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.cpu.runtime.simd import bits
from pointgraph.kernels.cpu.search.grouped import LANES, box_distances, gather, group_grain, point_distances
from pointgraph.kernels.cpu.search.job import Job
from pointgraph.kernels.cpu.tree import Forest, first_runs, specialised

# An entry has a row in its upper half. The lower has a bit for each lane near that point, or `_FIRST_NODE` plus a node.
_LOWER_HALF, _FIRST_NODE = 2**32 - 1, 2**LANES


@helper
def _push(heap: ndarray, size: int, entry: int) -> int:
    """Returns the new size. The root is at 1."""
    place, one = np.uint64(size + 1), np.uint64(1)
    while place > one and heap[place >> one] > entry:
        heap[place] = heap[place >> one]
        place >>= one
    heap[place] = entry
    return size + 1


@helper
def _pop(heap: ndarray, size: int) -> int:
    """Remove the root, and return the new size."""
    place, one, last = np.uint64(1), np.uint64(1), heap[size]
    while (place << one) < np.uint64(size):
        child = place << one
        child += np.uint64(heap[child + one] < heap[child])
        if last <= heap[child]:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = last
    return size - 1


@Kernel
def _search(start: int, stop: int, job: Job, forest: Forest, asking: Forest, firsts: ndarray, dims: int) -> None:
    _, _, skips_self, limit, _, offsets, table, counts = job
    ptr, roots, rows, axes, boxes, splits = forest
    group, heap = aligned_empty(dims, 2 * LANES, np.float64), np.empty(len(rows) + 2, np.int64)
    spans = np.empty((len(boxes), 2), np.int64)  # The places of each node that is reached.
    own_rows, filled, ends = np.empty(LANES, np.int64), np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    for index in range(start, stop):
        cloud, first, used = gather(asking, firsts, index, group, dims)
        unfilled = 0  # A bit for each lane whose list has room.
        for lane in range(used):
            query_row = asking.rows[first + lane]
            own_rows[lane] = query_row if skips_self else -1
            filled[lane], ends[lane] = offsets[query_row], offsets[query_row + 1]
            unfilled |= (filled[lane] < ends[lane]) << lane
        size = 0
        if ptr[cloud + 1] > ptr[cloud]:
            spans[roots[cloud], 0], spans[roots[cloud], 1] = ptr[cloud], ptr[cloud + 1]
            size = _push(heap, size, _FIRST_NODE + roots[cloud])

        while size and unfilled:
            row, rest = heap[1] >> 32, heap[1] & _LOWER_HALF
            size = _pop(heap, size)
            if rest < _FIRST_NODE:
                near = rest & unfilled
                while near:
                    lane, near = trailing_zeros(near), near & (near - 1)
                    table[np.uint64(filled[lane])] = row
                    filled[lane] += row != own_rows[lane]
                    unfilled ^= (filled[lane] == ends[lane]) << lane
                continue
            node = rest - _FIRST_NODE
            begin, middle, end, right = spans[node, 0], splits[node, 0], spans[node, 1], splits[node, 1]
            if not right:
                for place in range(np.uint64(begin), np.uint64(end)):
                    near = bits(point_distances(axes, place, group, dims) < limit) & unfilled
                    if near:
                        size = _push(heap, size, np.int64(rows[place]) << 32 | near)
                continue
            for child, child_begin, child_end in (node + 1, begin, middle), (right, middle, end):
                if bits(box_distances(boxes, child, group, dims) < limit) & unfilled:
                    spans[child, 0], spans[child, 1] = child_begin, child_end
                    size = _push(heap, size, np.int64(boxes[child, 2 * dims]) << 32 | _FIRST_NODE + child)

        for lane in range(used):
            query_row = asking.rows[first + lane]
            counts[query_row] = filled[lane] - offsets[query_row]


def run(job: Job, forest: Forest, asking: Forest) -> None:
    """Answer every query. `asking` is their own forest. With `skips_self` too, they need not be the points."""
    firsts, dims = first_runs(asking.ptr, LANES), job.points.shape[1]
    groups = int(firsts[-1])
    _search.parallel(groups, group_grain(groups, dims), job, forest, asking, firsts, specialised(dims))
