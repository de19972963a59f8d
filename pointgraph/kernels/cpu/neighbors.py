"""Exact nearest-neighbour search.

Candidates are ranked by (squared float64 distance, row), so the answer does not depend on the method. `grouped` and
`shortlist` are fast where they fit and leave open what they cannot be sure of; `single` and `exhaustive` answer
the rest.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu import tree
from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.cpu.runtime.target import REGISTERS
from pointgraph.kernels.cpu.search import by_row, copies, exhaustive, grouped, shortlist, single
from pointgraph.kernels.cpu.search.job import OPEN, Job
from pointgraph.kernels.operands import Search

NEEDS_CURVE_ORDER = False
_COUNT_FIRST_ABOVE = 64  # Past this cap, counting a radius's points costs less than reserving room for the cap.
_LEAF_POINTS_PER_QUERY = 4  # A leaf's size, for each point that there is to a query.
_TRIAL_QUERIES = 32
_FEWEST_VISITED = 128  # By one query, in a tree that prunes well.
_EDGES_PER_TASK = 2**17


class Lists(NamedTuple):
    """Query `q` has `counts[q]` neighbours, from `offsets[q]` on in `table`. A loop is not among them."""

    offsets: ndarray
    table: ndarray
    counts: ndarray


class _Searcher:
    """Chooses methods for a request, and builds only the indexes that they need."""

    def __init__(self, request: Search) -> None:
        self.request = request
        self.queries = request.points if request.queries is None else request.queries
        self.ptr, self.query_ptr = request.layout.ptr.numpy(), request.query_layout.ptr.numpy()
        self.sizes, self.query_counts = np.diff(self.ptr), np.diff(self.query_ptr)
        self.query_rows = tree.rows_of(request.query_layout, len(self.queries))
        # Split no further than the queries repay: for very few, a cloud is one leaf.
        leaf_size = _LEAF_POINTS_PER_QUERY * len(request.points) // len(self.queries)
        self.leaf_size = max(leaf_size // grouped.LANES, 1) * grouped.LANES
        self.uses_products: bool | None = None

    @cached_property
    def forest(self) -> tree.Forest:
        return tree.build(self.request.points, self.request.layout, self.leaf_size)

    @cached_property
    def asking(self) -> tree.Forest:
        """The queries' own forest, in whose order each is near the last."""
        if self.request.queries is None:
            return self.forest
        return tree.build(self.queries, self.request.query_layout, grouped.LANES)

    @cached_property
    def packed(self) -> shortlist.Packed:
        points = self.request.points.numpy(force=True)
        rows = tree.rows_of(self.request.layout, len(points))
        most_copies = self.request.cap + 1  # One may be the query itself.
        return shortlist.pack(points, *copies.keep_first(points, self.ptr, rows, most_copies))

    def make_job(self) -> Job:
        """The request, with room in its table for each query's neighbours."""
        request, count = self.request, len(self.queries)
        cap = min(request.cap, request.read(request.layout.ptr.diff().max()))
        points, queries = request.points.numpy(force=True), self.queries.numpy(force=True)
        loop, skips_self = request.loop, request.queries is None
        no_offsets, no_table, counts = np.empty(0, np.int64), np.empty(0, np.int32), np.empty(count, np.int64)
        job = Job(points, queries, skips_self, request.limit, cap - loop, no_offsets, no_table, counts)

        if request.limit < np.inf and cap > _COUNT_FIRST_ABOVE:
            capacity = self.run(job)
        else:
            capacity = np.repeat(self.sizes - skips_self, self.query_counts)
            if request.query_layout.order is not None:
                capacity[self.query_rows] = capacity.copy()
        offsets = np.zeros(count + 1, np.int64)
        np.cumsum(np.minimum(capacity, job.cap), out=offsets[1:])
        request.check_size(int(offsets[-1]) + loop * count)
        return job._replace(offsets=offsets, table=np.empty(offsets[-1], np.int32))

    def run(self, job: Job) -> ndarray:
        """Do `job`, and return its counts."""
        if self.uses_products is None:
            self.uses_products = self._products_are_cheaper(job)
        job.counts.fill(OPEN)
        if self.uses_products:
            shortlist.run(job, self.packed, self.query_ptr, self.query_rows)
            if len(job.offsets) and job.counts.min() == OPEN:
                exhaustive.run(job, self.packed.ptr, self.packed.rows, self.query_ptr, self.query_rows)
        elif self.leaf_size == grouped.LANES:
            grouped.run(job, self.forest, self.asking)
        if job.counts.min() == OPEN:
            rows = self.asking.rows
            places = np.flatnonzero(job.counts[rows] == OPEN)
            single.run(job, self.forest, self.leaf_size, self.query_ptr, rows, places)
        return job.counts

    def _products_are_cheaper(self, job: Job) -> bool:
        """Costs are nanoseconds a query. What a tree prunes depends on the points, so in doubt a few queries try."""
        (count, dims), query_count = job.points.shape, len(job.queries)
        if not 3 < dims <= shortlist.MAX_DIMS:
            return False
        cloud_size = float(self.sizes @ self.query_counts) / query_count
        wanted = len(job.table) / query_count
        products = cloud_size * (dims + 22) / (7 * REGISTERS.floats) + 35 * (wanted + 4)
        building = count / query_count * (4 * dims + 5 * math.log2(1 + cloud_size / self.leaf_size))

        def walking(visited: float) -> float:
            # Queries that walk together each meet about four times the points that they would alone.
            return min(4 * visited, cloud_size) * (0.07 * dims + 0.3)

        if products < building + walking(_FEWEST_VISITED):
            return True
        if products > building + walking(cloud_size):
            return False
        places = np.unique(np.linspace(0, query_count - 1, _TRIAL_QUERIES).astype(np.int64))
        visited = single.run(job, self.forest, self.leaf_size, self.query_ptr, self.query_rows, places)
        return products < walking(float(visited.mean()))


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
    return _edges(request, find_lists(request))


def ball_query(request: Search, skips_same_row: bool) -> Tensor:
    """The edges to the lowest rows within the limit, in place of the nearest. Only this device has it."""
    searcher = _Searcher(request)
    job = searcher.make_job()._replace(skips_self=skips_same_row)
    by_row.run(job, searcher.forest, searcher.asking)
    return _edges(request, Lists(job.offsets, job.table, job.counts))


def find_lists(request: Search) -> Lists:
    """Each query's nearest points."""
    searcher = _Searcher(request)
    job = searcher.make_job()
    return Lists(job.offsets, job.table, searcher.run(job))


def _edges(request: Search, lists: Lists) -> Tensor:
    offsets, table, counts = lists
    count, loop = len(counts), request.loop
    ends = np.cumsum(counts + loop)
    edges = request.new_edges(int(ends[-1]))
    sides = edges[request.query_side], edges[1 - request.query_side]
    grain = 1 + _EDGES_PER_TASK * count // (len(table) + count)
    _write_edges.parallel(count, grain, offsets, table, counts, ends, loop, *sides)
    return edges
