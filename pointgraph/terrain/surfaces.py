"""Surfaces: sets of points between which one can walk without a step."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from pointgraph.terrain.planes import Neighbours


class Links(NamedTuple):
    """Pairs of points, with the distance between them seen from above, and the gain in height."""

    start: Tensor
    end: Tensor
    run: Tensor
    rise: Tensor

    def where(self, is_kept: Tensor) -> "Links":
        kept = is_kept.nonzero()[:, 0]
        return Links(*(values.take(kept) for values in self))


def components(start: Tensor, end: Tensor, count: int) -> Tensor:
    """`(count,)` the connected component of each node of the graph with these edges."""
    return _components(csr_array((np.ones(len(start)), (start.numpy(), end.numpy())), shape=(count, count)))


def _components(graph: csr_array) -> Tensor:
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


class Surfaces(NamedTuple):
    """The parts that remain connected once links that climb over a step plus a slope times their length are cut."""

    of_point: Tensor
    crossings: Links
    """The links from one surface to another."""

    def merged(self, step: float, slope: float) -> "Surfaces":
        """The larger surfaces that a higher step and a steeper slope give."""
        joints = self.crossings.where(self.crossings.rise.abs() <= step + slope * self.crossings.run)
        count = int(self.of_point.max()) + 1
        of_point = components(self.of_point[joints.start], self.of_point[joints.end], count).take(self.of_point)
        return Surfaces(of_point, self.crossings.where(of_point[self.crossings.start] != of_point[self.crossings.end]))

    def total(self, values: Tensor) -> Tensor:
        """For each point, the sum of `(V,)` values over its surface."""
        return self.of_point.bincount(values.double()).take(self.of_point)

    def mean(self, values: Tensor) -> Tensor:
        """For each point, the mean of `(V,)` values over its surface."""
        return (self.of_point.bincount(values.double()) / self.of_point.bincount()).take(self.of_point)

    def prominence(self) -> Tensor:
        """For each point, near 1 if every way off its surface leads down, as from a roof, and near -1 in a pit."""
        sides, count = self.of_point[torch.cat([self.crossings.start, self.crossings.end])], len(self.of_point)
        falls = -self.crossings.rise.sign()
        balance = sides.bincount(torch.cat([falls, -falls]), count) / (sides.bincount(minlength=count) + 1)
        return balance.take(self.of_point)


def find_surfaces(around: Neighbours, step: float, slope: float) -> Surfaces:
    """The surfaces among points that are each linked to their neighbours."""
    (degree, count), runs = around.rows.shape, around.runs()
    own = torch.arange(count, device=runs.device)
    # A link that is cut becomes a loop, so that every row of the matrix has the same length.
    ends = around.rows.where(around.z.abs() <= step + slope * runs, own).int().T.flatten().numpy()
    starts = degree * np.arange(count + 1, dtype=np.int32)
    of_point = _components(csr_array((np.ones(len(ends)), ends, starts), shape=(count, count)))
    leaving = (of_point.take(around.rows) != of_point).flatten().nonzero()[:, 0]
    return Surfaces(of_point, Links(leaving % count, *(each.take(leaving) for each in (around.rows, runs, around.z))))
