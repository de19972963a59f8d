"""Low roofs, which pass for gentle hills in openings but stand on walls. Lengths are in cells."""

import torch
from torch import Tensor

from pointgraph.terrain.planes import nearest_rows
from pointgraph.terrain.surfaces import Links, Surfaces, components

_LOWEST_WALL, _WALL_SLOPE = 0.75, 0.15
_LOWEST_ROOF, _FEWEST_CELLS = 1.0, 10


def find_low_roofs(points: Tensor, is_ground: Tensor, surfaces: Surfaces, over_widest_opening: Tensor) -> Tensor:
    """`(V,)` true on surfaces that the widest opening removes, and from which walls lead down to the other ground."""
    surface = surfaces.of_point
    has_ground = surfaces.total(is_ground) > 0
    is_raised = has_ground & (surfaces.mean(over_widest_opening > _LOWEST_ROOF) > 0.5)
    if is_raised.sum() < _FEWEST_CELLS or is_raised.all():
        return torch.zeros_like(is_ground)
    pairs = _crossings(points, has_ground, surfaces)
    # The parts of a roof of several levels have steps up as well as down, so they are also judged together.
    joints = pairs.where(is_raised.take(pairs.start) & is_raised.take(pairs.end))
    building = components(surface[joints.start], surface[joints.end], int(surface.max()) + 1).take(surface)
    outer_pairs = pairs.where(building.take(pairs.start) != building.take(pairs.end))
    return is_raised & (_stands_on_walls(surface, pairs, points) | _stands_on_walls(building, outer_pairs, points))


def _stands_on_walls(part: Tensor, pairs: Links, points: Tensor) -> Tensor:
    """`(V,)` true in the parts that walls lead down from, on most sides. `pairs` lead from one part to another."""
    sizes = part.bincount()
    is_wall = pairs.rise.abs() > _LOWEST_WALL + _WALL_SLOPE * pairs.run

    def count(links: Links, weights: Tensor | None = None) -> Tensor:
        return part.take(links.start).bincount(weights, len(sizes)).double()

    ups, downs = count(pairs.where(is_wall & (pairs.rise > 0))), pairs.where(is_wall & (pairs.rise < 0))
    # A part that is little more than the foot of its walls is a ditch, and makes no roof of the field beside it.
    downs = downs.where((sizes >= 0.4 * ups)[part[downs.end]])
    balance, total = count(downs) - ups, count(downs) + ups + count(pairs.where(~is_wall))
    is_prominent = (balance > 0.7 * (total + 1)) & (balance > 2 * sizes.sqrt())
    east, north = (points[downs.end, :2] - points[downs.start, :2]).T / downs.run
    is_enclosed = count(downs, east).hypot(count(downs, north)) < 0.55 * balance  # A terrace falls to one side only.
    return (is_prominent & is_enclosed & (sizes >= _FEWEST_CELLS)).take(part)


def _crossings(points: Tensor, is_ground: Tensor, surfaces: Surfaces) -> Links:
    """Pairs of ground points on two surfaces, both ways: neighbours, and those across a parapet or a row of trees."""
    surface, links = surfaces.of_point, surfaces.crossings
    is_border = torch.zeros_like(is_ground)
    is_border[links.start] = is_border[links.end] = True
    border = (is_border & is_ground).nonzero()[:, 0]
    around_gaps = border.take(nearest_rows(points[border], points[~is_ground]))
    start = torch.cat([links.start, around_gaps[:, :1].expand_as(around_gaps).flatten()])
    end = torch.cat([links.end, around_gaps.flatten()])
    crosses = is_ground.take(start) & is_ground.take(end) & (surface.take(start) != surface.take(end))
    start, end = start[crosses], end[crosses]
    start, end = torch.cat([start, end]), torch.cat([end, start])
    x, y, rise = (points.index_select(0, end) - points.index_select(0, start)).T
    return Links(start, end, x.hypot(y), rise.contiguous())
