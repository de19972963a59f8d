"""Search for many queries with short lists: a leaf of them walks the tree together, one in each vector lane.

A list holds int32 keys: the upper bits of a distance, which are its *class*, over the *slot* where the candidate's row
is noted. So an insertion is only a minimum and a maximum for each rank. A lower class is always nearer. Where two keys
share one, exact distances decide; where the last class wanted may go on past the list, the query stays open.
"""

import numpy as np
from numpy import ndarray

from pointgraph.kernels.cpu.products import aligned_empty
from pointgraph.kernels.cpu.ranking import sort_by_insertion
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.cpu.runtime.simd import Lanes, bits, full, load, squared, store, where
from pointgraph.kernels.cpu.runtime.threads import count_tasks
from pointgraph.kernels.cpu.search.job import Job, squared_distance
from pointgraph.kernels.cpu.search.keys import below, float_bits, plus
from pointgraph.kernels.cpu.tree import MAX_DEPTH, Forest, cloud_of, first_runs, specialised

LANES = 16
"""Also the size of a leaf. An insertion holds five vectors of keys: 10 of AVX2's 16 registers, or 20 of NEON's 32."""
LONGEST_LIST = 256
"""Insertion costs the square of a list's length, so queries that want more stay open."""
_FEW_SPARE_RANKS, _MANY_SPARE_RANKS = 2, 24  # For the rest of the last class.
_FEWEST_SLOTS, _SLOTS_PER_RANK = 1024, 16
_EMPTY = 2**31 - 1
_LEAST_TASK, _USUAL_TASK = 2**9, 2**11  # In coordinates of queries.


@helper
def _least(first: Lanes, second: Lanes) -> Lanes:
    return where(below(first, second), first, second)


@helper
def _exchange(held: Lanes, key: Lanes) -> tuple[Lanes, Lanes]:
    return _least(held, key), where(below(held, key), key, held)


@helper
def _insert(lists: ndarray, length: int, waiting: ndarray, first: int) -> None:
    """Merge four `waiting` keys into each lane's list."""
    a, b = load(waiting, first, 0, LANES), load(waiting, first + 1, 0, LANES)
    c, d = load(waiting, first + 2, 0, LANES), load(waiting, first + 3, 0, LANES)
    for rank in range(length):
        held, a = _exchange(load(lists, rank, 0, LANES), a)
        held, b = _exchange(held, b)
        held, c = _exchange(held, c)
        held, d = _exchange(held, d)
        store(lists, rank, 0, held)


@helper
def box_distances(boxes: ndarray, node: int, group: ndarray, dims: int) -> Lanes:
    """Squared, from each query of `group` to a node's box."""
    distance = full(group, LANES, 0)
    for axis in range(dims):
        query, low, high = load(group, axis, 0, LANES), boxes[node, axis], boxes[node, dims + axis]
        nearest = where(query > low, query, low)
        gap = squared(query - where(nearest < high, nearest, high))
        distance = distance + gap if axis else gap
    return distance


@helper
def point_distances(axes: ndarray, place: int, group: ndarray, dims: int) -> Lanes:
    """Squared, from each query of `group` to the point at `place`."""
    distance = squared(load(group, 0, 0, LANES) - axes[0, place])
    for axis in range(1, dims):
        distance += squared(load(group, axis, 0, LANES) - axes[axis, place])
    return distance


@helper
def _next_leaf(
    stack: ndarray, depth: int, boxes: ndarray, splits: ndarray, group: ndarray, bound: Lanes, dims: int
) -> tuple[int, int, int]:
    """Walk on to a leaf that may hold a key below `bound`: the new depth, and its places, or none at the end."""
    while depth:
        depth -= 1
        top = np.uint64(depth)
        node, begin, end = np.uint64(stack[top, 0]), stack[top, 1], stack[top, 2]
        if not bits(below(float_bits(box_distances(boxes, node, group, dims)), bound)):
            continue
        middle, right, axis = splits[node, 0], splits[node, 1], np.uint64(splits[node, 2])
        if not right:
            return depth, begin, end
        left_first = np.uint64(group[axis, LANES] <= boxes[np.uint64(right), axis])
        slot = top + left_first
        stack[slot, 0], stack[slot, 1], stack[slot, 2] = np.int64(node) + 1, begin, middle
        slot = top + np.uint64(1) - left_first
        stack[slot, 0], stack[slot, 1], stack[slot, 2] = right, middle, end
        depth += 2
    return 0, 0, 0


@helper
def gather(asking: Forest, firsts: ndarray, index: int, group: ndarray, dims: int) -> tuple[int, int, int]:
    """Put a group's coordinates in `group`, each axis followed by its mean. Returns its cloud, start and size."""
    cloud = cloud_of(firsts, index)
    first = asking.ptr[cloud] + (index - firsts[cloud]) * LANES
    used = min(LANES, asking.ptr[cloud + 1] - first)
    for axis in range(dims):
        total = 0.0
        for lane in range(LANES):
            group[axis, lane] = coordinate = asking.axes[axis, np.uint64(first + min(lane, used - 1))]
            total += coordinate
        group[axis, LANES] = total / LANES
    return cloud, first, used


@helper
def _settle(lists: ndarray, ranks: int, length: int, limit_key: Lanes, last_slot: int) -> tuple[int, int]:
    """Empty the keys past the limit and the last class wanted.

    Returns a bit for each lane whose list may lack a key, and one for each that needs exact distances.
    """
    bound = _least(limit_key, load(lists, ranks - 1, 0, LANES)) | last_slot
    empty, previous, unsure = full(lists, LANES, _EMPTY), full(lists, LANES, -1), 0
    for rank in range(length):
        key = load(lists, rank, 0, LANES)
        is_kept, is_tied, is_at_limit = below(key, bound), below(key, previous), below(limit_key, key | last_slot)
        store(lists, rank, 0, where(is_kept, key, empty))
        unsure |= bits(is_kept & (is_tied | is_at_limit))
        previous = key | last_slot
    return bits(below(load(lists, length - 1, 0, LANES), empty)), unsure


@Kernel
def _count(start: int, stop: int, job: Job, forest: Forest, asking: Forest, firsts: ndarray, dims: int) -> None:
    ptr, roots, _, axes, boxes, splits = forest
    stack, group = np.empty((MAX_DEPTH, 3), np.int64), aligned_empty(dims, 2 * LANES, np.float64)
    totals = np.empty((1, LANES), np.int32)
    zeros, ones = full(totals, LANES, 0), full(totals, LANES, 1)
    cap = full(totals, LANES, job.cap + job.skips_self)
    for index in range(start, stop):
        cloud, first, used = gather(asking, firsts, index, group, dims)
        stack[0, 0], stack[0, 1], stack[0, 2] = roots[cloud], ptr[cloud], ptr[cloud + 1]
        depth, within = int(ptr[cloud + 1] > ptr[cloud]), zeros
        bound = plus(float_bits(full(group, LANES, job.limit)), ones)
        while depth:
            depth, begin, end = _next_leaf(stack, depth, boxes, splits, group, bound, dims)
            for place in range(np.uint64(begin), np.uint64(end)):
                key = float_bits(point_distances(axes, place, group, dims))
                within = plus(within, where(below(key, bound), ones, zeros))
            bound = where(below(within, cap), bound, zeros)
        store(totals, 0, 0, within)
        for lane in range(used):
            job.counts[asking.rows[first + lane]] = totals[0, lane] - job.skips_self


@Kernel
def _search(start: int, stop: int, job: Job, forest: Forest, asking: Forest, firsts: ndarray, dims: int) -> None:
    points, queries, skips_self, limit, cap, offsets, table, counts = job
    ptr, roots, rows, axes, boxes, splits = forest
    stack, group = np.empty((MAX_DEPTH, 3), np.int64), aligned_empty(dims, 2 * LANES, np.float64)
    longest, slots = min(max(cap, 1), LONGEST_LIST) + skips_self + _MANY_SPARE_RANKS, _FEWEST_SLOTS
    while slots < longest * _SLOTS_PER_RANK:
        slots *= 2
    lists, waiting = aligned_empty(longest, LANES, np.int32), aligned_empty(LANES + 4, LANES, np.int32)
    slot_rows, distances, found = np.empty(slots, np.int32), np.empty(longest), np.empty(longest, np.int32)
    # The last slot is never used, so `key | last_slot` is above the whole class of `key`.
    last_slot, class_bits, empty = slots - 1, -slots, full(lists, LANES, _EMPTY)
    limit_key = float_bits(full(group, LANES, limit)) & class_bits

    index, spare_ranks = start, _FEW_SPARE_RANKS
    while index < stop:
        cloud, first, used = gather(asking, firsts, index, group, dims)
        index, ranks = index + 1, 1
        for place in range(first, first + used):
            ranks = max(ranks, offsets[asking.rows[place] + 1] - offsets[asking.rows[place]])
        if ranks > LONGEST_LIST:
            continue
        ranks += skips_self  # A query's own row is found like any other, and dropped at the end.
        length = ranks + spare_ranks
        for rank in range(length):
            store(lists, rank, 0, empty)

        stack[0, 0], stack[0, 1], stack[0, 2] = roots[cloud], ptr[cloud], ptr[cloud + 1]
        depth, taken, bound = int(ptr[cloud + 1] > ptr[cloud]), 0, limit_key | last_slot
        while depth and taken + LANES < slots:
            depth, begin, end = _next_leaf(stack, depth, boxes, splits, group, bound, dims)
            count = 0
            for place in range(np.uint64(begin), np.uint64(end)):  # Storing every time beats a mispredicted branch.
                key = float_bits(point_distances(axes, place, group, dims)) & class_bits
                store(waiting, count, 0, key | (taken + count))
                slot_rows[np.uint64(taken + count)] = rows[place]
                count += bits(below(key, bound)) != 0
            for padding in range(count, count + 3):
                store(waiting, padding, 0, empty)
            for head in range(0, count, 4):
                _insert(lists, length, waiting, head)
            taken += count
            last_wanted, last = load(lists, ranks - 1, 0, LANES), load(lists, length - 1, 0, LANES)
            bound = _least(_least(limit_key, last_wanted) | last_slot, last & class_bits)
        if depth:  # The slots ran out.
            continue

        unfinished, unsure = _settle(lists, ranks, length, limit_key, last_slot)
        if unfinished & (unfinished - 1) and spare_ranks == _FEW_SPARE_RANKS:  # Ties are common here, as on a grid.
            index, spare_ranks = index - 1, _MANY_SPARE_RANKS
            continue
        for lane in range(used):
            if unfinished >> lane & 1:
                continue
            query_row, count = asking.rows[first + lane], 0
            own_row = query_row if skips_self else -1
            for rank in range(length):
                entry = lists[np.uint64(rank), np.uint64(lane)]
                if entry == _EMPTY:
                    break
                found[np.uint64(count)] = row = slot_rows[np.uint64(entry & last_slot)]
                count += row != own_row
            if unsure >> lane & 1:
                for rank in range(count):
                    distances[rank] = squared_distance(points, found[rank], queries, query_row, dims)
                sort_by_insertion(distances, found, count)
                while count and distances[count - 1] >= limit:
                    count -= 1
            offset = offsets[query_row]
            counts[query_row] = count = min(count, offsets[query_row + 1] - offset)
            for rank in range(np.uint64(count)):
                table[np.uint64(offset) + rank] = found[rank]


def group_grain(groups: int, dims: int) -> int:
    """How many of the `groups` of queries make one task."""
    return -(-groups // count_tasks(groups * LANES * max(dims, 3), _LEAST_TASK, _USUAL_TASK))


def run(job: Job, forest: Forest, asking: Forest) -> None:
    """Answer the queries that suit this method. `asking` is their own forest."""
    firsts, dims = first_runs(asking.ptr, LANES), job.points.shape[1]
    kernel = _search if len(job.offsets) else _count
    groups = int(firsts[-1])
    kernel.parallel(groups, group_grain(groups, dims), job, forest, asking, firsts, specialised(dims))
