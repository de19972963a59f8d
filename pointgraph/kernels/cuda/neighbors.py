"""Exact nearest-neighbour search, with one query in each lane of a warp.

Points arrive sorted along a curve. Runs of 32 make a leaf and runs of 32 leaves a branch, each with its bounding box.
A lane keeps its sorted list in registers, and candidates are broadcast one at a time, so an insertion needs no shuffle.
To find the boxes worth opening the lanes change roles: each tests one box against the box of all 32 queries.
Candidates are ranked by (squared float64 distance, row), as on the CPU. Longer lists take further passes.
"""

# Triton unrolls loops that grow tuples, and allows no annotation for them.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.tiles import INFINITY, find_tile, first_tile, own_rows
from pointgraph.kernels.operands import Layout, Search

NEEDS_CURVE_ORDER = True
MAX_NEIGHBORS = 256
RANKS_IN_A_PASS = 32
_BOX_AXES = 3  # Those that the curve runs through. A distance along them is a bound on the whole.
RUN = tl.constexpr(32)
SHUT = tl.constexpr(2**30)


class _Leaves(NamedTuple):
    ptr: Tensor
    """Each cloud's places."""
    points: Tensor
    """`(L, D, 32)`. A cloud's last leaf is filled up with infinity, and with row -1."""
    rows: Tensor
    boxes: Tensor
    """`(L, 2 A + 2)`: the lower corner, the lowest row, the upper corner and the number of points."""


class _Shape(NamedTuple):
    dims: int
    axes: int
    ranks: int
    points_ask: bool
    is_first_pass: bool


@triton.jit(do_not_specialize=["clouds"])
def _make_leaves(pos, order, clouds, leaves, DIMS: tl.constexpr, AXES: tl.constexpr):
    leaf, lane = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    _, first, end = find_tile(leaves.ptr, clouds, leaf, RUN)
    real, box = first + lane < end, leaves.boxes + leaf * (2 * AXES + 2)
    row = tl.load(order + first + lane, real, -1)
    for axis in range(DIMS):
        coordinate = tl.load(pos + row * DIMS + axis, real, INFINITY)
        tl.store(leaves.points + (leaf * DIMS + axis) * RUN + lane, coordinate)
        if axis < AXES:
            tl.store(box + axis, tl.min(coordinate))
            tl.store(box + AXES + 1 + axis, tl.max(tl.where(real, coordinate, -INFINITY)))
    tl.store(leaves.rows + leaf * RUN + lane, row.to(tl.int32))
    tl.store(box + AXES, tl.min(tl.where(real, row, 2**31 - 1)).to(tl.float64))
    tl.store(box + 2 * AXES + 1, tl.sum(real.to(tl.float64)))


@triton.jit(do_not_specialize=["count"])
def _make_branches(leaf_boxes, count, boxes, AXES: tl.constexpr):
    branch = tl.program_id(0).to(tl.int64)
    members = leaf_boxes + tl.minimum(branch * RUN + tl.arange(0, RUN), count - 1) * (2 * AXES + 2)
    for column in tl.static_range(2 * AXES + 1):
        values = tl.load(members + column)
        tl.store(boxes + branch * (2 * AXES + 2) + column, tl.min(values) if column <= AXES else tl.max(values))


@triton.jit
def _precedes(distance, row, other_distance, other_row):
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _gap(low, high, boxes, index):
    """The squared distance between a box, or a point given twice, and the stored box `index`."""
    total, box = tl.zeros([RUN], tl.float64), boxes + index * (2 * len(low) + 2)
    for axis in tl.static_range(len(low)):
        gap = tl.maximum(tl.load(box + axis) - high[axis], low[axis] - tl.load(box + len(low) + 1 + axis))
        gap = tl.maximum(gap, 0.0)
        total += gap * gap
    return total


@triton.jit
def _could_gain(query, boxes, index, distances, rows):
    lowest_row = tl.load(boxes + index * (2 * len(query) + 2) + len(query)).to(tl.int32)
    return _any(_precedes(_gap(query, query, boxes, index), lowest_row, distances[len(rows) - 1], rows[len(rows) - 1]))


@triton.jit
def _near_boxes(boxes, index, valid, low, high, reach):
    """For each of 32 boxes, its lane, prefixed by its distance from the queries' box; `SHUT` if it is out of reach."""
    gap = _gap(low, high, boxes, tl.where(valid, index, 0))
    rank = ((gap.to(tl.float32).to(tl.int32, bitcast=True) >> 7) + 1) << 5 | tl.arange(0, RUN)
    return tl.where(valid & (gap <= reach), rank, SHUT)


@triton.jit
def _open_leaf(leaves, leaf, asking, floor, distances, rows, S: tl.constexpr):
    query, all_axes, own_row = asking
    done, count = 0, tl.load(leaves.boxes + leaf * (2 * S.axes + 2) + 2 * S.axes + 1).to(tl.int32)
    while done < count:
        point, distance = leaves.points + leaf * (S.dims * RUN) + done, tl.zeros([RUN], tl.float64)
        for axis in tl.static_range(len(query)):
            gap = query[axis] - tl.load(point + axis * RUN)
            distance += gap * gap
        if S.dims > S.axes:
            for axis in tl.range(S.axes, S.dims, loop_unroll_factor=4):
                gap = tl.load(all_axes + axis * RUN) - tl.load(point + axis * RUN)
                distance += gap * gap
        row = tl.load(leaves.rows + leaf * RUN + done) + tl.zeros([RUN], tl.int32)
        if S.points_ask:
            distance = tl.where(row == own_row, INFINITY, distance)
        if not S.is_first_pass:
            distance = tl.where(_precedes(floor[0], floor[1], distance, row), distance, INFINITY)
        if _any(_precedes(distance, row, distances[len(rows) - 1], rows[len(rows) - 1])):
            new_distances, new_rows = (), ()
            for rank in tl.static_range(len(rows)):
                swap = _precedes(distance, row, distances[rank], rows[rank])
                new_distances += (tl.where(swap, distance, distances[rank]),)
                new_rows += (tl.where(swap, row, rows[rank]),)
                distance, row = tl.where(swap, distances[rank], distance), tl.where(swap, rows[rank], row)
            distances, rows = new_distances, new_rows
        done += 1
    return distances, rows


@triton.jit
def _nearest_branch(branches, first, last, low, high):
    choice, least = first, tl.full([], SHUT, tl.int32)
    while first < last:
        index = first + tl.arange(0, RUN)
        nearest = tl.min(_near_boxes(branches, index, index < last, low, high, INFINITY))
        choice, least = tl.where(nearest < least, first + nearest % RUN, choice), tl.minimum(least, nearest)
        first += RUN
    return choice


@triton.jit(do_not_specialize=["clouds", "wanted", "loop"])
def _search(leaves, branches, queries, clouds, limit: tl.float64, wanted, loop, table, counts, floors, S: tl.constexpr):
    """Fill `(M, ranks)` `table`, and add to `counts`. `floors` holds each query's last distance and row so far."""
    own, lane = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    cloud, start, end = find_tile(queries.ptr, clouds, own, RUN)
    if start < end:
        all_axes, own_row = queries.points + own * (S.dims * RUN) + lane, tl.load(queries.rows + own * RUN + lane)
        real, query, low, high, distances, rows = own_row >= 0, (), (), (), (), ()
        for axis in tl.static_range(tl.constexpr(S.axes)):
            box = queries.boxes + own * (2 * S.axes + 2) + axis
            query += (tl.load(all_axes + axis * RUN),)
            low += (tl.load(box),)
            high += (tl.load(box + S.axes + 1),)
        slot, is_open, floor = own_row.to(tl.int64), real, (query[0], own_row)
        if not S.is_first_pass:
            floor = tl.load(floors + 2 * slot, real, 0), tl.load(floors + 2 * slot + 1, real, -1).to(tl.int32)
            is_open = floor[1] >= 0
        for _ in tl.static_range(tl.constexpr(S.ranks)):  # Nothing displaces -1.
            distances += (tl.where(is_open, tl.full([RUN], limit, tl.float64), -1),)
            rows += (tl.full([RUN], -1, tl.int32),)

        first_leaf = first_tile(leaves.ptr, cloud, RUN)
        last_leaf = first_leaf + tl.cdiv(tl.load(leaves.ptr + cloud + 1) - tl.load(leaves.ptr + cloud), RUN)
        first, last = first_leaf // RUN, tl.cdiv(last_leaf, RUN)
        seed = own // RUN if S.points_ask else _nearest_branch(branches, first, last, low, high)
        scanned = first - RUN  # A first round opens only the seed: starting near rules out most of the rest.
        while scanned < last:
            base = tl.where(scanned < first, seed, scanned)
            valid = (base + lane < last) & ((base + lane == seed) == (scanned < first))
            waiting = _near_boxes(branches, base + lane, valid, low, high, tl.max(distances[len(rows) - 1]))
            nearest = tl.min(waiting)
            while nearest < SHUT:
                if _could_gain(query, branches, base + nearest % RUN, distances, rows):
                    members = (base + nearest % RUN) * RUN
                    is_ours = (members + lane >= first_leaf) & (members + lane < last_leaf)
                    unopened = _near_boxes(
                        leaves.boxes, members + lane, is_ours, low, high, tl.max(distances[len(rows) - 1])
                    )
                    if S.points_ask:
                        unopened = tl.where(members + lane == own, lane, unopened)
                    chosen = tl.min(unopened)
                    while chosen < SHUT:
                        if _could_gain(query, leaves.boxes, members + chosen % RUN, distances, rows):
                            distances, rows = _open_leaf(
                                leaves, members + chosen % RUN, (query, all_axes, own_row), floor, distances, rows, S
                            )
                        unopened = tl.where(unopened == chosen, SHUT, unopened)
                        chosen = tl.min(unopened)
                waiting = tl.where(waiting == nearest, SHUT, waiting)
                nearest = tl.min(waiting)
            scanned += RUN

        count = tl.zeros([RUN], tl.int64) + loop if S.is_first_pass else tl.load(counts + slot, real, 0)
        for rank in tl.static_range(len(rows)):
            found = tl.where(rank < wanted, rows[rank], -1)
            tl.store(table + slot * S.ranks + rank, found, real)
            count += (found >= 0).to(tl.int64)
        tl.store(counts + slot, count, real)
        if floors is not None:
            tl.store(floors + 2 * slot, distances[len(rows) - 1], real)
            tl.store(floors + 2 * slot + 1, rows[len(rows) - 1].to(tl.float64), real)


@triton.jit(do_not_specialize=["count", "done", "loop"])
def _write_edges(table, counts, ends, count, done, loop, sides, RANKS: tl.constexpr, ROWS: tl.constexpr):
    """One pass's `table`. Its first column is each query's neighbour number `done`."""
    queries, neighbors = sides
    row, rank = own_rows(ROWS), tl.arange(0, RUN)[None, :]
    real = row < count
    first = tl.load(ends + row, real, 0) - tl.load(counts + row, real, 0)
    found = tl.load(table + row * RANKS + rank, real & (rank < RANKS), -1)
    tl.store(queries + first + loop + done + rank, row, found >= 0)
    tl.store(neighbors + first + loop + done + rank, found.to(tl.int64), found >= 0)
    tl.store(queries + first, row, real & (loop > done))
    tl.store(neighbors + first, row, real & (loop > done))


def _leaves(pos: Tensor, layout: Layout, axes: int) -> _Leaves:
    clouds, dims = layout.ptr.shape[0] - 1, pos.shape[1]
    count = pos.shape[0] // RUN.value + clouds
    rows = pos.new_empty(count, RUN.value, dtype=torch.int32)
    leaves = _Leaves(layout.ptr, pos.new_empty(count, dims, RUN.value), rows, pos.new_empty(count, 2 * axes + 2))
    launch.launch(_make_leaves, count, pos, pos, layout.order, clouds, leaves, dims, axes, num_warps=1)
    return leaves


def search(request: Search) -> Tensor | None:
    """The edges, or `None` if a query has more than `MAX_NEIGHBORS`. Any coordinates are safe until the one wait."""
    points, queries, loop = request.points, request.queries, int(request.loop)
    axes, clouds = min(points.shape[1], _BOX_AXES), request.layout.ptr.shape[0] - 1
    leaves = _leaves(points, request.layout, axes)
    asking = leaves if queries is None else _leaves(queries, request.query_layout, axes)
    branches = points.new_empty(triton.cdiv(len(leaves.rows), RUN.value), 2 * axes + 2)
    launch.launch(_make_branches, len(branches), points, leaves.boxes, len(leaves.rows), branches, axes, num_warps=1)

    count, wanted, tables = len(points if queries is None else queries), min(request.cap, len(points)) - loop, []
    counts, floors = leaves.ptr.new_empty(count), points.new_empty(count, 2) if wanted > RANKS_IN_A_PASS else None
    for done in range(0, max(wanted, 1), RANKS_IN_A_PASS):
        # A radius often leaves every list short, and a long pass costs more than a wait.
        is_worth_asking = done >= 2 * RANKS_IN_A_PASS and (request.limit < float("inf") or wanted > MAX_NEIGHBORS)
        if is_worth_asking and request.read(counts.max()) < loop + done:
            break
        if done >= MAX_NEIGHBORS:
            return None
        ranks = min(max(triton.cdiv(wanted - done, 8), 1) * 8, RANKS_IN_A_PASS)
        tables.append(table := leaves.rows.new_empty(count, ranks))
        registers = launch.register_limit(points.shape[1] > axes or done > 0)
        shape = _Shape(points.shape[1], axes, ranks, queries is None, done == 0)
        arguments = leaves, branches, asking, clouds, request.limit, wanted - done, loop, table, counts, floors, shape
        launch.launch(
            _search, len(asking.rows), points, *arguments, num_warps=1, maxnreg=registers, enable_fp_fusion=False
        )

    ends = counts.cumsum(0)
    edges = request.new_edges(request.read(ends[-1]))
    sides = edges[request.query_side], edges[1 - request.query_side]
    for index, table in enumerate(tables if edges.shape[1] else []):
        given = table, counts, ends, count, index * RANKS_IN_A_PASS, loop, sides, table.shape[1], 32
        launch.launch(_write_edges, triton.cdiv(count, 32), points, *given)
    return edges
