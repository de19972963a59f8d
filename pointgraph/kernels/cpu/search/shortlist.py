"""Search in many dimensions, where a tree prunes nothing: float32 products estimate every distance.

With each cloud centred and scaled, `|q|² + |p|² - 2 q·p` is within `c (|q|² + |p|²)` of the exact squared distance `d`,
where `c = t / (1 - t)` and `t = (D + 12) / 2²⁴`. That allows D roundings for the product, summed in any order, 4 for
the coordinates, 1 for `|p|²`, 2 for adding it and 2 for a threshold. As `|p|² <= 2 |q|² + 2 d`, the error is at most
`_slack` of either the estimate or `d`. Only points that this cannot rule out are kept, and only those that it cannot
order get exact distances. A query that needs those for much of its cloud stays open. Small whole numbers, such as
one-hot features, tie that often, but their estimates are exact already.

The products are this library's own, so no setting of torch lowers their precision.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from pointgraph.kernels.cpu.products import LANES, aligned_empty, multiply, transpose
from pointgraph.kernels.cpu.ranking import select, sort
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper, routine
from pointgraph.kernels.cpu.runtime.simd import bits, full, load, store, where
from pointgraph.kernels.cpu.runtime.threads import available
from pointgraph.kernels.cpu.search.job import OPEN, Job
from pointgraph.kernels.cpu.tree import MAX_DEPTH, cloud_of, first_runs
from pointgraph.kernels.memory import empty

MAX_DIMS = 2**16
"""Up to here `c` is small, and no estimate overflows."""
_QUERIES_AT_ONCE, _COLUMNS = 48, 1024  # The scores of these queries for this many points stay in one core's cache.
_PANELS_AT_ONCE = _COLUMNS // LANES
_SPARE = 64  # Exact distances thin out a list that is this much longer than twice what its query wants.
_MOST_EXACT_SHARE = 0.06  # Of a cloud. Past it, `exhaustive` gets exact distances faster.
_LARGEST_WHOLE_NORM = 2**22  # Squared. Up to here, float32 holds every partial sum of a score of whole numbers.
_FARTHEST_QUERY = 1e30  # Squared, in its cloud's frame. Farther ones could overflow float32, and stay open.
_COORDINATES_PER_TASK, _PRODUCTS_PER_TASK = 2**16, 2**23


class Packed(NamedTuple):
    """Each cloud in a frame of its own, where coordinates are small, in panels of `LANES` points."""

    ptr: ndarray
    rows: ndarray
    places: ndarray
    """`(N,)` the place of each row, or -1 if it was left out."""
    first_panels: ndarray
    centres: ndarray
    """`(B, D)` each frame's origin."""
    extents: ndarray
    """`(B,)` each frame's unit of length."""
    are_whole: ndarray
    """`(B,)` whether a cloud is of small whole numbers, which its frame then keeps whole."""
    panels: ndarray
    """`(P, D, LANES)` float32 coordinates."""
    norms: ndarray
    """`(P, LANES)` their squared lengths, and infinity past a cloud's end."""


@helper
def _is_whole(source: ndarray, row: int) -> bool:
    axis = 0
    while axis < source.shape[1] and source[row, axis] == np.floor(source[row, axis]):
        axis += 1
    return axis == source.shape[1]


@Kernel
def _find_frames(start: int, stop: int, points: ndarray, packed: Packed) -> None:
    ptr, rows, _, _, centres, extents, are_whole, _, _ = packed
    dims = np.uint64(points.shape[1])
    total, spread = np.empty(dims), np.empty(dims)
    for cloud in range(start, stop):
        if ptr[cloud] == ptr[cloud + 1]:
            continue
        total[:], spread[:], anchor = 0, 0, np.uint32(rows[ptr[cloud]])
        is_whole = True
        for place in range(ptr[cloud], ptr[cloud + 1]):
            row = np.uint32(rows[place])
            is_whole = is_whole and _is_whole(points, row)
            for axis in range(dims):
                offset = points[row, axis] - points[anchor, axis]
                total[axis] += offset
                spread[axis] = abs(offset) if abs(offset) > spread[axis] else spread[axis]
        extents[cloud] = 1e-150  # Its square must not underflow.
        for axis in range(dims):
            centres[cloud, axis] = points[anchor, axis] + total[axis] / (ptr[cloud + 1] - ptr[cloud])
            extents[cloud] = max(extents[cloud], spread[axis])
        if is_whole and dims * (2 * extents[cloud]) ** 2 <= _LARGEST_WHOLE_NORM:
            are_whole[cloud], extents[cloud] = True, 1
            for axis in range(dims):
                centres[cloud, axis] = np.rint(centres[cloud, axis])


@routine
def _move_to_frame(
    source: ndarray, row: int, centres: ndarray, cloud: int, scale: float, out: ndarray, at: int
) -> None:
    for axis in range(np.uint64(source.shape[1])):
        out[np.uint64(at), axis] = (source[np.uint64(row), axis] - centres[np.uint64(cloud), axis]) * scale


@helper
def _squared_length(rows: ndarray, row: int) -> float:
    even = odd = 0.0
    for axis in range(np.uint64(1), np.uint64(rows.shape[1]), np.uint64(2)):
        even += np.float64(rows[np.uint64(row), axis - np.uint64(1)]) ** 2
        odd += np.float64(rows[np.uint64(row), axis]) ** 2
    return even + odd + rows.shape[1] % 2 * np.float64(rows[row, -1]) ** 2


@Kernel
def _pack(start: int, stop: int, points: ndarray, packed: Packed) -> None:
    ptr, rows, _, first_panels, centres, extents, _, panels, norms = packed
    dims = points.shape[1]
    moved, sums = aligned_empty(LANES, dims, np.float32), np.empty(LANES)
    for panel in range(start, stop):
        cloud = cloud_of(first_panels, panel)
        first = ptr[cloud] + (panel - first_panels[cloud]) * LANES
        used = min(LANES, ptr[cloud + 1] - first)
        for lane in range(LANES):
            _move_to_frame(points, rows[first + min(lane, used - 1)], centres, cloud, 1 / extents[cloud], moved, lane)
        transpose(moved, LANES, dims, panels[panel])
        sums[:] = 0
        for axis in range(np.uint64(dims)):
            for lane in range(LANES):
                sums[lane] += np.float64(panels[np.uint64(panel), axis, lane]) ** 2
        for lane in range(LANES):
            norms[panel, lane] = sums[lane] if lane < used else np.inf


class _Scale(NamedTuple):
    """How one query's scores, which are `|p|² - 2 q·p` in its cloud's frame, stand for distances."""

    norm: float
    unit: float
    least_slack: float
    growth: float
    is_exact: bool


@helper
def _scale(norm: float, extent: float, dims: int, is_exact: bool) -> _Scale:
    rounding, unit = (dims + 12) * 2.0**-24, extent**2
    share = rounding / (1 - 3 * rounding)  # c / (1 - 2 c)
    underflow = dims * (1e-20 * unit + 1e-300)  # In float32, and in the exact distance.
    return _Scale(norm, unit, 3 * share * norm * unit + underflow, 2 * share, is_exact)


@helper
def _slack(scale: _Scale, distance: float) -> float:
    return scale.least_slack + scale.growth * max(distance, 0.0)


@helper
def _ceiling(scale: _Scale, distance: float) -> float:
    """Above the estimate of any point within this exact distance, and above the distance of any with this estimate."""
    return distance + _slack(scale, distance)


@helper
def _estimate(scale: _Scale, score: float) -> float:
    return (score + scale.norm) * scale.unit


@routine
def _high_score(scores: ndarray, query: int, panels: int, wanted: int, keys: ndarray, rows: ndarray) -> float:
    """One that `wanted` of a query's scores do not pass, and not many more: from the minima of interleaved sets."""
    sets = (2 * wanted + LANES - 1) // LANES
    if sets > panels:
        return np.inf
    for first in range(sets):
        least = load(scores, query, first * LANES, LANES)
        for panel in range(first + sets, panels, sets):
            score = load(scores, query, panel * LANES, LANES)
            least = where(score < least, score, least)
        store(scores, query, _COLUMNS, least)
        for lane in range(LANES):
            place = np.uint64(first * LANES + lane)
            keys[place], rows[place] = scores[np.uint64(query), _COLUMNS + lane], place
    select(keys, rows, 0, sets * LANES, wanted - 1)
    return keys[wanted - 1]


@helper
def _collect(
    scale: _Scale, scores: ndarray, query: int, panels: int, bound: float, keys: ndarray, columns: ndarray, first: int
) -> int:
    """Note a query's estimates below `bound`, and their columns, from place `first` on. Returns how many."""
    threshold, place = np.float32(bound / scale.unit - scale.norm), np.uint64(first)
    for start in range(0, panels * LANES, LANES):
        near = bits(load(scores, query, start, LANES) < threshold)
        while near:
            column = np.uint64(start + trailing_zeros(near))
            keys[place], columns[place] = _estimate(scale, scores[np.uint64(query), column]), column
            near, place = near & (near - 1), place + np.uint64(1)
    return int(np.int64(place)) - first


@routine
def _trim(scale: _Scale, keys: ndarray, rows: ndarray, count: int, wanted: int) -> tuple[int, float]:
    """Drop the estimates that cannot be among the `wanted` nearest. Returns how many are left, and their bound."""
    select(keys, rows, 0, count, wanted - 1)
    bound, kept = _ceiling(scale, _ceiling(scale, keys[wanted - 1])), wanted
    for place in range(wanted, count):
        keys[kept], rows[kept] = keys[place], rows[place]
        kept += keys[place] <= bound
    return kept, bound


@routine
def _make_exact(job: Job, query_row: int, keys: ndarray, rows: ndarray, begin: int, end: int) -> None:
    """Replace estimates by `squared_distance`. Each sum waits for its last term, so four run side by side."""
    points, query = job.points, job.queries[query_row]
    for first in range(begin, end, 4):
        second, third, fourth = min(first + 1, end - 1), min(first + 2, end - 1), min(first + 3, end - 1)
        a, b, c, d = np.uint32(rows[first]), np.uint32(rows[second]), np.uint32(rows[third]), np.uint32(rows[fourth])
        to_a = to_b = to_c = to_d = 0.0
        for axis in range(np.uint64(len(query))):
            to_a += (query[axis] - points[a, axis]) ** 2
            to_b += (query[axis] - points[b, axis]) ** 2
            to_c += (query[axis] - points[c, axis]) ** 2
            to_d += (query[axis] - points[d, axis]) ** 2
        keys[first], keys[second], keys[third], keys[fourth] = to_a, to_b, to_c, to_d


@routine
def _break_ties(
    job: Job, query_row: int, scale: _Scale, keys: ndarray, rows: ndarray, count: int, wanted: int
) -> float:
    """Move the nearest `wanted` to the front. Returns a bound on the estimate of any later row that beats them."""
    if not scale.is_exact:
        _make_exact(job, query_row, keys, rows, 0, count)
    select(keys, rows, 0, count, wanted - 1)
    return keys[wanted - 1] if scale.is_exact else _ceiling(scale, keys[wanted - 1])


@routine
def _put_in_order(
    job: Job, query_row: int, scale: _Scale, keys: ndarray, rows: ndarray, count: int, wanted: int, stack: ndarray
) -> int:
    """Sort the nearest `wanted` as exact distances would. Returns how many of them are within the limit."""
    sort(keys, rows, count, stack)
    first = 0
    while first < min(count, wanted) and not scale.is_exact:
        end = first + 1
        while end < count and keys[end] - _slack(scale, keys[end]) <= _ceiling(scale, keys[end - 1]):
            end += 1
        if end - first > 1 or _ceiling(scale, keys[first]) >= job.limit:
            _make_exact(job, query_row, keys, rows, first, end)
            sort(keys[first:], rows[first:], end - first, stack)
        first = end
    count = min(count, wanted)
    while count and keys[count - 1] >= job.limit:
        count -= 1
    return count


@Kernel
def _search(
    start: int,
    stop: int,
    job: Job,
    packed: Packed,
    query_ptr: ndarray,
    query_rows: ndarray,
    first_blocks: ndarray,
    block_size: int,
) -> None:
    _, queries, skips_self, limit, cap, offsets, table, counts = job
    ptr, rows, places, first_panels, centres, extents, are_whole, panels, norms = packed
    dims, counting = queries.shape[1], len(offsets) == 0
    moved = aligned_empty(block_size, dims, np.float32)
    scores = aligned_empty(block_size, _COLUMNS + LANES, np.float32)  # The last columns are scratch space.
    lengths, bounds = np.empty(block_size), np.empty(block_size)
    wants, held = np.empty(block_size, np.int64), np.empty(block_size, np.int64)
    are_exact, exact_left = np.empty(block_size, np.bool_), np.empty(block_size)
    stack, zeros = np.empty((MAX_DEPTH, 2), np.int64), full(scores, LANES, 0)
    keys, found = np.empty((block_size, 0)), np.empty((block_size, 0), np.int32)

    for block in range(start, stop):
        cloud = cloud_of(first_blocks, block)
        first_query = query_ptr[cloud] + (block - first_blocks[cloud]) * block_size
        used, extent, room = min(block_size, query_ptr[cloud + 1] - first_query), extents[cloud], 0
        for query in range(used):
            query_row = query_rows[first_query + query]
            _move_to_frame(queries, query_row, centres, cloud, -2 / extent, moved, query)
            lengths[query] = _squared_length(moved, query) / 4
            wants[query] = cap if counting else offsets[query_row + 1] - offsets[query_row]
            held[query] = 0 if lengths[query] < _FARTHEST_QUERY else OPEN
            is_small = are_whole[cloud] and lengths[query] <= _LARGEST_WHOLE_NORM
            are_exact[query] = is_small and _is_whole(queries, query_row)
            exact_left[query] = _MOST_EXACT_SHARE * (ptr[cloud + 1] - ptr[cloud]) + 4 * _SPARE
            bounds[query] = _ceiling(_scale(lengths[query], extent, dims, are_exact[query]), limit)
            room = max(room, _COLUMNS + (0 if counting else 2 * wants[query] + _SPARE))
        if keys.shape[1] < room:
            keys, found = np.empty((block_size, room)), np.empty((block_size, room), np.int32)

        for first_panel in range(first_panels[cloud], first_panels[cloud + 1], _PANELS_AT_ONCE):
            if held[:used].max() == OPEN:
                break
            span = min(_PANELS_AT_ONCE, first_panels[cloud + 1] - first_panel)
            for panel in range(span):
                for query in range(used):
                    store(scores, query, panel * LANES, load(norms, first_panel + panel, 0, LANES))
                multiply(zeros, moved, used, dims, panels[first_panel + panel], 0, scores[:, panel * LANES :], True)
            first_place = ptr[cloud] + (first_panel - first_panels[cloud]) * LANES
            for query in range(used):
                count, wanted, bound = held[query], wants[query], bounds[query]
                if count == OPEN or not wanted:
                    continue
                scale, query_row = (
                    _scale(lengths[query], extent, dims, are_exact[query]),
                    query_rows[first_query + query],
                )
                own_keys, own_rows = keys[query], found[query]
                own = places[query_row] - first_place if skips_self else -1
                if 0 <= own < span * LANES:
                    scores[query, own] = np.inf
                if not count and not counting:
                    high = _estimate(scale, _high_score(scores, query, span, wanted, own_keys, own_rows))
                    bound = min(bound, _ceiling(scale, _ceiling(scale, high)))
                found_now = _collect(scale, scores, query, span, bound, own_keys, own_rows, 0 if counting else count)
                for slot in range(count, count if counting else count + found_now):
                    own_rows[slot] = rows[first_place + own_rows[slot]]
                count += found_now
                if not counting and count > 2 * wanted:
                    count, bound = _trim(scale, own_keys, own_rows, count, wanted)
                if not counting and count > 2 * wanted + _SPARE:
                    exact_left[query] -= 0 if scale.is_exact else count
                    if exact_left[query] >= 0:
                        bound = _break_ties(job, query_row, scale, own_keys, own_rows, count, wanted)
                    count = wanted if exact_left[query] >= 0 else OPEN
                held[query], bounds[query] = count, min(bound, bounds[query])

        for query in range(used):
            query_row, count = query_rows[first_query + query], held[query]
            if count > 0 and not counting:
                scale = _scale(lengths[query], extent, dims, are_exact[query])
                count = _put_in_order(job, query_row, scale, keys[query], found[query], count, wants[query], stack)
                for rank in range(count):
                    table[offsets[query_row] + rank] = found[query, rank]
            counts[query_row] = count


def pack(points: ndarray, ptr: ndarray, rows: ndarray) -> Packed:
    """Prepare float64 `(N, D)` points, whose clouds are `ptr` and `rows`."""
    (count, dims), clouds, first_panels = points.shape, len(ptr) - 1, first_runs(ptr, LANES)
    panels = empty((first_panels[-1], dims, LANES), torch.from_numpy(points), torch.float32).numpy()
    norms = np.empty((len(panels), LANES), np.float32)
    places = np.full(count, -1, np.int32)
    places[rows] = np.arange(len(rows), dtype=np.int32)
    frames = np.zeros((clouds, dims)), np.ones(clouds), np.zeros(clouds, np.bool_)
    packed = Packed(ptr, rows, places, first_panels, *frames, panels, norms)
    _find_frames.parallel(clouds, 1 + clouds * _COORDINATES_PER_TASK // (count * dims), points, packed)
    _pack.parallel(len(panels), 1 + _COORDINATES_PER_TASK // (LANES * dims), points, packed)
    return packed


def run(job: Job, packed: Packed, query_ptr: ndarray, query_rows: ndarray) -> None:
    """Answer the queries that suit this method."""
    block_size = min(_QUERIES_AT_ONCE, -(-len(query_rows) // available()))
    first_blocks = first_runs(query_ptr, block_size)
    products_per_block = block_size * job.points.size // (len(query_ptr) - 1)
    grain = 1 + _PRODUCTS_PER_TASK // (products_per_block + _PRODUCTS_PER_TASK // 16)  # Sorting costs too.
    _search.parallel(int(first_blocks[-1]), grain, job, packed, query_ptr, query_rows, first_blocks, block_size)
