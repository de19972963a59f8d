"""Exact nearest-neighbour search on the device.

Points arrive sorted along a curve. Runs of 32 make a leaf and runs of 32 leaves a branch, each with its bounding box. A
program takes one leaf of queries and opens only the boxes that could still improve one of them. Candidates are ranked
by (squared float64 distance, row), as on the CPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.operands import Layout

NEEDS_CURVE_ORDER = True
MAX_NEIGHBORS = 256  # A program keeps its queries' neighbours in registers.
_RUN = 32
RUN = tl.constexpr(_RUN)
NO_ROW = tl.constexpr(2**31 - 1)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _precedes(distance, row, other_distance, other_row):
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@triton.jit
def _best(distances, rows):
    """Each query's first (distance, row)."""
    distance = tl.min(distances, 1)
    return distance, tl.min(tl.where(distances == distance[:, None], rows, NO_ROW), 1)


@triton.jit
def _worst(distances, rows):
    """Each query's last (distance, row), as columns."""
    distance = tl.max(distances, 1)[:, None]
    return distance, tl.max(tl.where(distances == distance, rows, -NO_ROW), 1)[:, None]


@triton.jit
def _box_distances(queries, boxes, index, valid, DIMS: tl.constexpr):
    """`[queries, boxes]` squared distances, and each box's lowest row."""
    corners = boxes + index.to(tl.int64) * (2 * DIMS + 1)
    distances = tl.zeros([RUN, RUN], tl.float64)
    for axis in range(DIMS):
        query = tl.load(queries + axis)[:, None]
        low, high = tl.load(corners + axis, valid, 0)[None, :], tl.load(corners + DIMS + axis, valid, 0)[None, :]
        gap = query - tl.minimum(tl.maximum(query, low), high)
        distances += gap * gap
    return tl.where(valid[None, :], distances, INFINITY), tl.load(corners + 2 * DIMS, valid, 0).to(tl.int32)[None, :]


@triton.jit
def _next_box(distances, lowest_rows, unopened, kept, kept_rows):
    """The nearest unopened box that some query could gain from, or `RUN`."""
    worst, worst_row = _worst(kept, kept_rows)
    useful = _precedes(distances, lowest_rows, worst, worst_row) & unopened[None, :]
    nearness = tl.min(tl.where(useful, distances, INFINITY), 0)
    nearest = tl.min(nearness, 0)
    return tl.min(tl.where((nearness == nearest) & (nearness < INFINITY), tl.arange(0, RUN), RUN), 0)


@triton.jit
def _nearest_box(queries, boxes, first, last, DIMS: tl.constexpr):
    """Among boxes `first` to `last`, the one nearest to the queries as a whole."""
    choice, least = first, tl.full([], INFINITY, tl.float64)
    while first < last:
        index = first + tl.arange(0, RUN)
        distances, _ = _box_distances(queries, boxes, index, index < last, DIMS)
        totals = tl.sum(distances, 0)
        nearest = tl.min(totals, 0)
        choice = tl.where(nearest < least, tl.min(tl.where(totals == nearest, index, NO_ROW), 0), choice)
        least = tl.minimum(least, nearest)
        first += RUN
    return choice


@triton.jit
def _open_branch(
    branch, first_leaf, last_leaf, queries, own_rows, points, rows, leaf_boxes, kept, kept_rows, within,
    DIMS: tl.constexpr, COUNTING: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, RUN)
    leaves = branch * RUN + lane
    unopened = (leaves >= first_leaf) & (leaves < last_leaf)
    box_distances, lowest_rows = _box_distances(queries, leaf_boxes, leaves, unopened, DIMS)
    chosen = _next_box(box_distances, lowest_rows, unopened, kept, kept_rows)
    while chosen < RUN:
        places = (branch * RUN + chosen).to(tl.int64) * RUN + lane
        candidates = tl.load(rows + places)[None, :]
        distances = tl.zeros([RUN, RUN], tl.float64)
        for axis in range(DIMS):
            gap = tl.load(queries + axis)[:, None] - tl.load(points + places * DIMS + axis)[None, :]
            distances += gap * gap
        distances = tl.where((candidates < 0) | (candidates == own_rows[:, None]), INFINITY, distances)
        worst, worst_row = _worst(kept, kept_rows)
        if COUNTING:
            within += tl.sum((distances < worst).to(tl.int32), 1)
        else:
            best, best_row = _best(distances, candidates)
            gains = _precedes(best[:, None], best_row[:, None], worst, worst_row) & (best < INFINITY)[:, None]
            while tl.max(gains.to(tl.int32)) > 0:
                replaced = gains & (kept_rows == worst_row)
                kept, kept_rows = (
                    tl.where(replaced, best[:, None], kept),
                    tl.where(replaced, best_row[:, None], kept_rows),
                )
                distances = tl.where(candidates == best_row[:, None], INFINITY, distances)
                worst, worst_row = _worst(kept, kept_rows)
                best, best_row = _best(distances, candidates)
                gains = _precedes(best[:, None], best_row[:, None], worst, worst_row) & (best < INFINITY)[:, None]
        unopened &= lane != chosen
        chosen = _next_box(box_distances, lowest_rows, unopened, kept, kept_rows)
    return kept, kept_rows, within


@triton.jit
def _search(
    points, rows, leaf_ptr, leaf_boxes, branch_boxes, query_points, query_rows, query_clouds, capacity, out,
    limit: tl.float64, SKIP_SELF: tl.constexpr, DIMS: tl.constexpr, RANKS: tl.constexpr, COUNTING: tl.constexpr,
):  # fmt: skip
    """Write `(M, RANKS)` neighbours, nearest first and then -1; or, when `COUNTING`, how many lie within `limit`."""
    lane, rank = tl.arange(0, RUN), tl.arange(0, RANKS)[None, :]
    places = tl.program_id(0).to(tl.int64) * RUN + lane
    queries, asking = query_points + places * DIMS, tl.load(query_rows + places)
    own_rows = asking if SKIP_SELF else tl.full([RUN], -1, tl.int32)
    cloud = tl.load(query_clouds + tl.program_id(0))
    first_leaf, last_leaf = tl.load(leaf_ptr + cloud), tl.load(leaf_ptr + cloud + 1)

    # A free place holds the limit; one that a query may not use holds -1, which nothing displaces. Rows are distinct.
    room = tl.load(capacity + asking, asking >= 0, 0)[:, None]
    kept = tl.where(rank < room, tl.full([RUN, RANKS], limit, tl.float64), -1)
    kept_rows = tl.zeros([RUN, RANKS], tl.int32) - 1 - rank
    within = tl.zeros([RUN], tl.int32)

    first, last = first_leaf // RUN, (last_leaf + RUN - 1) // RUN
    seed = _nearest_box(queries, branch_boxes, first, last, DIMS)  # Starting near rules out most of the rest.
    kept, kept_rows, within = _open_branch(
        seed,
        first_leaf,
        last_leaf,
        queries,
        own_rows,
        points,
        rows,
        leaf_boxes,
        kept,
        kept_rows,
        within,
        DIMS,
        COUNTING,
    )
    while first < last:
        unopened = (first + lane < last) & (first + lane != seed)
        distances, lowest_rows = _box_distances(queries, branch_boxes, first + lane, unopened, DIMS)
        chosen = _next_box(distances, lowest_rows, unopened, kept, kept_rows)
        while chosen < RUN:
            kept, kept_rows, within = _open_branch(
                first + chosen, first_leaf, last_leaf, queries, own_rows, points, rows, leaf_boxes, kept, kept_rows,
                within, DIMS, COUNTING,
            )  # fmt: skip
            unopened &= lane != chosen
            chosen = _next_box(distances, lowest_rows, unopened, kept, kept_rows)
        first += RUN

    if COUNTING:
        tl.store(out + asking, within, asking >= 0)
    else:
        kept = tl.where(kept_rows < 0, INFINITY, kept)
        for position in range(RANKS):
            best, best_row = _best(kept, kept_rows)
            tl.store(out + asking.to(tl.int64) * RANKS + position, tl.where(best < INFINITY, best_row, -1), asking >= 0)
            kept = tl.where(kept_rows == best_row[:, None], INFINITY, kept)


class _Leaves(NamedTuple):
    points: Tensor
    """`(L, 32, D)`. A cloud's last leaf is filled up with its last point."""
    rows: Tensor
    """`(L, 32)` int32, -1 for the filling."""
    ptr: Tensor
    """`(B + 1,)` int32: each cloud's leaves."""
    clouds: Tensor
    """`(L,)`."""


def _leaves(points: Tensor, layout: Layout) -> _Leaves:
    counts = (layout.ptr.diff() + _RUN - 1) // _RUN
    ptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    clouds = torch.repeat_interleave(counts)
    places = torch.arange(len(clouds) * _RUN, device=points.device).view(-1, _RUN)
    places, last = places + (layout.ptr - ptr * _RUN)[clouds, None], layout.ptr[clouds + 1, None] - 1
    rows = layout.rows_at(places.minimum(last))
    return _Leaves(points[rows], rows.masked_fill(places > last, -1).int(), ptr.int(), clouds)


def _boxes(low: Tensor, high: Tensor, rows: Tensor) -> Tensor:
    """The lower corner, upper corner and lowest row of each run along axis 1."""
    return torch.cat([low.amin(1), high.amax(1), rows.amin(1, keepdim=True).to(low.dtype)], dim=1)


class Search:
    """Queries and the points they look for. With `queries=None`, each point looks for the others."""

    def __init__(
        self, points: Tensor, layout: Layout, queries: Tensor | None, query_layout: Layout, limit: float
    ) -> None:
        self._given = points, layout, queries, query_layout, limit
        self._num_queries = len(points if queries is None else queries)
        self._leaves = leaves = _leaves(points, layout)
        self._asking = leaves if queries is None else _leaves(queries, query_layout)
        self._leaf_boxes = _boxes(leaves.points, leaves.points, leaves.rows.masked_fill(leaves.rows < 0, 2**31 - 1))
        count, dims = len(leaves.rows), points.shape[1]
        members = torch.arange(triton.cdiv(count, _RUN) * _RUN, device=points.device).clamp(max=count - 1)
        runs = self._leaf_boxes[members.view(-1, _RUN)]
        self._branch_boxes = _boxes(runs[:, :, :dims], runs[:, :, dims:-1], runs[:, :, -1])

    def _run(self, capacity: Tensor, ranks: int, counting: bool) -> Tensor:
        points, _, queries, _, limit = self._given
        leaves, asking = self._leaves, self._asking
        out = leaves.rows.new_empty(self._num_queries, ranks)
        launch.launch(
            _search, len(asking.rows), leaves.points, leaves.rows, leaves.ptr, self._leaf_boxes, self._branch_boxes,
            asking.points, asking.rows, asking.clouds, capacity, out, limit, SKIP_SELF=queries is None,
            DIMS=points.shape[1], RANKS=ranks, COUNTING=counting, num_warps=4 if ranks <= 64 else 8,
        )  # fmt: skip
        return out

    def count(self) -> Tensor:
        """Points within the squared distance `limit` of each query."""
        return self._run(self._leaves.clouds.new_ones(self._num_queries), 1, counting=True)[:, 0].long()

    def edges(self, capacity: Tensor, loop: bool, query_side: int) -> Tensor:
        """Up to `capacity[q]` nearest points for each query `q`, after itself if `loop`."""
        most = int(capacity.max())
        table = self._run(capacity, triton.next_power_of_2(max(most, 2)), counting=False)[:, :most]
        if loop:
            table = torch.cat([torch.arange(len(table), device=table.device)[:, None], table], dim=1)
        queries, ranks = (table >= 0).nonzero().unbind(1)
        sides = [queries, table[queries, ranks].long()]
        return torch.stack(sides[::-1] if query_side else sides)
