"""The model's inputs. Those from the geometry depend neither on a survey's origin nor on its sensor."""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.task import Task
from pointgraph import knn_graph
from pointgraph.terrain import ground
from pointgraph.terrain.cells import heights_above_openings, lowest_points
from pointgraph.tiling import map_squares

_CELL = 1.0
_WINDOWS = [3, 5, 9, 15, 21, 31, 41]  # In cells.
_SHOWN_WINDOWS = [_WINDOWS.index(window) for window in (3, 9, 21, 41)]
_CHUNK = 8192  # The neighbours of this many points stay in the cache.
_CONTEXT = 64.0
NUM_FEATURES = 30
"""Without the user's fields. New inputs go last, so that an older checkpoint's weights keep their places."""


def turned(pos: Tensor, angle: float, mirror: bool) -> Tensor:
    """The points, turned about the vertical."""
    cos, sin, side = math.cos(angle), math.sin(angle), -1 if mirror else 1
    return pos @ pos.new_tensor([[cos, sin, 0], [-sin * side, cos * side, 0], [0, 0, 1]])


def _describe_cells(lowest: Tensor) -> Tensor:
    """Per cell: 4 heights over openings, 2 planes of 3 numbers for the ground, and 8 facts about its surfaces."""
    heights = heights_above_openings(lowest, _CELL, _WINDOWS)
    survives = ground.survives_openings(heights, _CELL, _WINDOWS)
    careful, bold = ground.walk(lowest, _CELL)
    guesses = survives, ground.find_ground(survives, careful, bold)
    planes, links = [ground.fit_planes(lowest[guess], lowest) for guess in guesses], careful.links
    area = torch.zeros_like(lowest[:, 0]).index_add_(0, links.start, links.run / 11).square().clamp(0.5, 100)
    facts = [survives * 2.0 - 1, area.log() / 2]
    for surfaces in careful, bold:
        size = surfaces.total(area).clamp(max=2000).log() / 3 - 1
        facts += [2 * surfaces.mean(survives) - 1, surfaces.prominence(), size]
    return torch.column_stack([heights[:, _SHOWN_WINDOWS], *planes, *facts]).float()


def roughness(pos: Tensor) -> Tensor:
    """`(N, 5)` centimetre-scale relief among the points nearest from above, which voxels would average away.

    The columns are the height above the lowest, the depth below the highest and, against their best plane, the point's
    own height, the lowest height and the spread.
    """
    nearest, axes = knn_graph(pos[:, :2], 12, loop=True)[0].view(len(pos), -1), pos.T.contiguous()
    return torch.cat([_relief(axes, rows.T) for rows in nearest.split(_CHUNK)])


def _relief(axes: Tensor, nearest: Tensor) -> Tensor:
    around = (axis.index_select(0, nearest.flatten()).view(nearest.shape) for axis in axes)
    x, y, z = ((values - values.mean(0)).float() for values in around)
    xx, yy, xy, xz, yz = ((a * b).sum(0) for a, b in [(x, x), (y, y), (x, y), (x, z), (y, z)])
    xx, yy = 1.01 * xx + 1e-4, 1.01 * yy + 1e-4  # Points on a line still get a plane.
    residual = z - (x * (xz * yy - yz * xy) + y * (yz * xx - xz * xy)) / (xx * yy - xy**2)
    return torch.stack([z[0] - z.amin(0), z.amax(0) - z[0], residual[0], residual.amin(0), residual.abs().mean(0)], 1)


def echoes(returns: Tensor) -> Tensor:
    """`(N, 5)` from each point's (return number, number of returns). Counts of zero mean that the scan has none."""
    number, count = returns.float().unbind(1)
    kinds = [count == 1, (count > 1) & (number == 1), (count > 1) & (number == count), number < count]
    return torch.column_stack([*kinds, count.clamp(max=5) / 3])


class Features:
    """A scan's inputs. The terrain is worked out once, from afar, so that tiles need little overlap."""

    def __init__(self, scan: Data, task: Task) -> None:
        self.scan, self.task = scan, task
        self.cell, self.lowest = lowest_points(scan.pos, _CELL)
        self.highest = self.lowest[:, 2].scatter_reduce(0, self.cell, scan.pos[:, 2], "amax")
        self.terrain = map_squares(
            lambda rows: _describe_cells(self.lowest[rows]), self.lowest[:, :2], ground.SQUARE_CELLS * _CELL, _CONTEXT
        )

    def __call__(self, rows: Tensor) -> Tensor:
        """`(n, NUM_FEATURES + fields)` for points that lie together."""
        pos, cell, returns = self.scan.pos.index_select(0, rows), self.cell[rows], self.scan.returns[rows]
        offsets = (pos - self.lowest.index_select(0, cell)).float()
        openings, *grounds, facts = self.terrain.index_select(0, cell).split([4, 3, 3, 8], dim=1)
        in_cell, depth = offsets[:, 2:], (self.highest[cell] - pos[:, 2]).float()
        heights = torch.column_stack([in_cell, in_cell + openings, depth])
        over_ground = torch.stack([ground.heights_over_planes(planes, offsets) for planes in grounds], dim=1)
        columns = [
            _squashed(heights / 0.2),
            _squashed(roughness(pos) / 0.04),
            echoes(returns),
            _squashed(over_ground / 0.1),
            _squashed(over_ground / 2),
            *(_squashed(planes[:, 1:].norm(dim=1) / 0.2) for planes in grounds),
            facts,
            self.task.standardised(self.scan.fields[rows]),
        ]
        return torch.column_stack(columns)


def _squashed(values: Tensor) -> Tensor:
    return values.asinh() / 2
