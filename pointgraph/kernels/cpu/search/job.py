"""What every method of search is given, and the distance that decides."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pointgraph.kernels.cpu.runtime.jit import helper

OPEN = -1
"""The count of a query that no method has answered yet."""


class Job(NamedTuple):
    """Find each query's nearest points of its cloud, by (`squared_distance`, row). All arrays go by row."""

    points: ndarray
    queries: ndarray
    skips_self: bool
    """Whether the queries are the points, and each leaves out its own row."""
    limit: float
    """Only squared distances below it count."""
    cap: int
    offsets: ndarray
    """Query `q` wants as many as fit from `offsets[q]` to `offsets[q + 1]` in `table`.

    If empty, the job is only to count those within `limit`. That count may be too high, and may stop at `cap`.
    """
    table: ndarray
    counts: ndarray
    """How many each query got, or `OPEN`."""


@helper
def squared_distance(points: ndarray, row: int, queries: ndarray, query_row: int, dims: int) -> float:
    """Rounded after each step, axis by axis, so that every method and every machine gets the same bits."""
    distance = 0.0
    for axis in range(dims):
        distance += (queries[np.uint64(query_row), axis] - points[np.uint64(row), axis]) ** 2
    return distance
