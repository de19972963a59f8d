"""Low roofs, which pass for gentle hills in openings but stand on walls. Lengths are in cells."""

import torch
from torch import Tensor

from pointgraph.terrain.planes import nearest_rows
from pointgraph.terrain.surfaces import Surfaces

_LOWEST_WALL, _WALL_SLOPE = 0.75, 0.15
_LOWEST_ROOF, _FEWEST_CELLS = 1.0, 10


def find_low_roofs(points: Tensor, is_ground: Tensor, surfaces: Surfaces, over_widest_opening: Tensor) -> Tensor:
    """`(V,)` true on surfaces that the widest opening removes, and from which walls lead down to the other ground."""
    surface = surfaces.of_point
    sizes = surface.bincount()

    def total(of_surface: Tensor, values: Tensor) -> Tensor:
        return torch.zeros_like(sizes, dtype=torch.float64).index_add_(0, of_surface, values.double())

    has_ground = total(surface, is_ground) > 0
    is_raised = has_ground & (sizes >= _FEWEST_CELLS) & (total(surface, over_widest_opening > _LOWEST_ROOF) > sizes / 2)
    if not is_raised.any():
        return torch.zeros_like(is_ground)
    start, end = _crossings(points, has_ground[surface], surfaces)
    x, y, rise = (points[end] - points[start]).T
    start, end, run = surface[start], surface[end], x.hypot(y)
    is_wall = rise.abs() > _LOWEST_WALL + _WALL_SLOPE * run
    # A surface that is little more than the foot of its walls is a ditch, and makes no roof of the field beside it.
    is_ditch = sizes < 0.4 * total(start, is_wall & (rise > 0))
    counts = ~(is_wall & (rise < 0) & is_ditch[end])
    falls = is_wall & (rise < 0) & counts
    balance = total(start, falls) - total(start, is_wall & (rise > 0))
    is_prominent = (balance > 0.7 * (total(start, counts) + 1)) & (balance > 2 * sizes.sqrt())
    # A terrace falls to one side only.
    is_enclosed = total(start, falls * x / run).hypot(total(start, falls * y / run)) < 0.55 * balance
    return (is_raised & is_prominent & is_enclosed)[surface]


def _crossings(points: Tensor, is_ground: Tensor, surfaces: Surfaces) -> tuple[Tensor, Tensor]:
    """Pairs of ground points on two surfaces, both ways: neighbours, and those across a parapet or a row of trees."""
    surface, links = surfaces.of_point, surfaces.crossings
    is_border = torch.zeros_like(is_ground)
    is_border[links.start] = True
    border = (is_border & is_ground).nonzero()[:, 0]
    around_gaps = border.take(nearest_rows(points[border], points[~is_ground]))
    start = torch.cat([links.start, around_gaps[:, :1].expand_as(around_gaps).flatten()])
    end = torch.cat([links.end, around_gaps.flatten()])
    crosses = is_ground.take(start) & is_ground.take(end) & (surface.take(start) != surface.take(end))
    start, end = start[crosses], end[crosses]
    return torch.cat([start, end]), torch.cat([end, start])
