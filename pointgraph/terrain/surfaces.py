"""Surfaces: sets of points between which one can walk without a step."""

from typing import NamedTuple

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pointgraph.geometry import knn_graph


class Links(NamedTuple):
    """From each point to its nearest, seen from above."""

    start: Tensor
    end: Tensor
    run: Tensor
    rise: Tensor


def link(points: Tensor) -> Links:
    """The links among `(V, 3)` points."""
    end, start = knn_graph(points[:, :2], 8)
    offsets = points.index_select(0, end) - points.index_select(0, start)
    return Links(start, end, offsets[:, 0].hypot(offsets[:, 1]), offsets[:, 2])


class Surfaces:
    """The parts that remain connected once links that climb over `step` plus `slope` times their length are cut."""

    def __init__(self, links: Links, count: int, step: float, slope: float) -> None:
        is_gentle = links.rise.abs() <= step + slope * links.run
        ends = links.start[is_gentle].numpy(), links.end[is_gentle].numpy()
        graph = coo_array((torch.ones_like(links.run[is_gentle]).numpy(), ends), shape=(count, count))
        self.of_point = torch.from_numpy(connected_components(graph, directed=False)[1]).long()
        self.links = links

    def total(self, values: Tensor) -> Tensor:
        """For each point, the sum of `(V,)` values over its surface."""
        return self.of_point.bincount(values.double())[self.of_point]

    def mean(self, values: Tensor) -> Tensor:
        """For each point, the mean of `(V,)` values over its surface."""
        return self.total(values) / self.total(torch.ones_like(values))

    def prominence(self) -> Tensor:
        """For each point, near 1 if every way off its surface leads down, as from a roof, and near -1 in a pit."""
        start, end = self.of_point[self.links.start], self.of_point[self.links.end]
        leaves, count = start != end, len(self.of_point)
        sides, falls = torch.cat([start[leaves], end[leaves]]), -self.links.rise[leaves].sign()
        balance = sides.bincount(torch.cat([falls, -falls]), count) / (sides.bincount(minlength=count) + 1)
        return balance[self.of_point]
