"""The model's inputs. Those from the geometry depend neither on a survey's origin nor on its sensor.

A checkpoint's weights fit these inputs alone, so none may change within a format. That is why the guesses at the ground
are the first steps of `height_above_ground`, and not its result.
"""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.neighbours import flatness, roughness
from lidar.task import Task
from pointgraph.terrain import ground
from pointgraph.terrain.cells import heights_above_openings, lowest_points
from pointgraph.terrain.planes import fit_planes, link
from pointgraph.tiling import map_squares

_CELL = 1.0
_WINDOWS = [3, 5, 9, 15, 21, 31, 41]  # In cells.
_SHOWN_WINDOWS = [_WINDOWS.index(window) for window in (3, 9, 21, 41)]
_CONTEXT = 64.0
NUM_FEATURES = 33
"""Without the user's fields. New inputs go last, so that an older checkpoint's weights keep their places."""


def turned(pos: Tensor, angle: float, mirror: bool) -> Tensor:
    """The points, turned about the vertical."""
    cos, sin, side = math.cos(angle), math.sin(angle), -1 if mirror else 1
    return pos @ pos.new_tensor([[cos, sin, 0], [-sin * side, cos * side, 0], [0, 0, 1]])


def _describe_cells(lowest: Tensor) -> Tensor:
    """Per cell: 4 heights over openings, 2 planes of 3 numbers for the ground, and 8 facts about its surfaces."""
    heights = heights_above_openings(lowest, _CELL, _WINDOWS, torch.float64)
    survives = ground.survives_openings(heights, _CELL, _WINDOWS)
    around = link(lowest, torch.float64)
    careful, bold = ground.walk(around, _CELL)
    guesses = survives, ground.find_ground(survives, careful, bold)
    planes = [fit_planes(lowest[guess], lowest) for guess in guesses]
    area = (around.runs() / 11).sum(0).square().clamp(0.5, 100)
    facts = [survives * 2.0 - 1, area.log() / 2]
    for surfaces in careful, bold:
        size = surfaces.total(area).clamp(max=2000).log() / 3 - 1
        facts += [2 * surfaces.mean(survives) - 1, surfaces.prominence(), size]
    return torch.column_stack([heights[:, _SHOWN_WINDOWS], *planes, *facts]).float()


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
        over_ground = torch.stack([_heights_over_planes(planes, offsets) for planes in grounds], dim=1)
        columns = [
            _squashed(heights / 0.2),
            _squashed(roughness(pos) / 0.04),
            echoes(returns),
            _squashed(over_ground / 0.1),
            _squashed(over_ground / 2),
            *(_squashed(planes[:, 1:].norm(dim=1) / 0.2) for planes in grounds),
            facts,
            flatness(pos),
            self.task.standardised(self.scan.fields[rows]),
        ]
        return torch.column_stack(columns)


def _heights_over_planes(planes: Tensor, offsets: Tensor) -> Tensor:
    """`(N,)` for points at `(N, 3)` offsets from those that `fit_planes` was given."""
    return planes[:, 0] + offsets[:, 2] - planes[:, 1] * offsets[:, 0] - planes[:, 2] * offsets[:, 1]


def _squashed(values: Tensor) -> Tensor:
    return values.asinh() / 2
