"""Random changes that make a crop look like another survey's: other buildings, vegetation and noise.

They go by ASPRS codes, in `code`, and so serve any choice of classes.
"""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.features import turned
from lidar.task import BUILDING, GROUND, NOISE, VEGETATION
from pointgraph import knn


def uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def log_uniform(low: float, high: float) -> float:
    return math.exp(uniform(math.log(low), math.log(high)))


def chance(probability: float) -> bool:
    return uniform(0, 1) < probability


def spun(pos: Tensor) -> Tensor:
    """The points, turned and perhaps mirrored."""
    return turned(pos, uniform(0, 2 * math.pi), mirror=chance(0.5))


def is_plant(crop: Data) -> Tensor:
    return (crop.code >= min(VEGETATION)) & (crop.code <= max(VEGETATION))


def stretch(crop: Data) -> None:
    """Taller and lower trees and buildings, on the same ground."""
    for chosen, low, high in (is_plant(crop), 0.6, 1.8), (crop.code == BUILDING, 0.45, 1.4):
        crop.pos[:, 2] += (crop.height - 1.5).clamp(min=0) * chosen * (log_uniform(low, high) - 1)


def _draws(low: float, high: float, count: int) -> Tensor:
    return torch.empty(count).uniform_(low, high)


def build_houses(crop: Data, count: int, widest: float, clears_trees: bool) -> None:
    """Lift ground into houses of three rectangles each: flat, gabled or hipped roofs, with walls and chimneys."""
    is_open = (crop.code == GROUND) & (crop.returns[:, 0] <= 1)
    if not count or not is_open.any():
        return
    parts = 3 * count  # The main bodies, then their wings.
    centre = crop.pos[is_open.float().multinomial(count, replacement=True)].repeat(3, 1)
    half_width = _draws(0, math.log(widest / 2), count).exp().repeat(3)
    angle = _draws(0, math.pi, count).repeat(3) + torch.randint(2, (parts,)) * math.pi / 2
    eaves = 2 + half_width.clamp(max=12) * _draws(0, 1.5, parts) * torch.rand(parts)
    centre[count:, :2] += half_width[count:, None] * torch.randn(2 * count, 2)
    half_width[count:] *= _draws(0.4, 1, 2 * count)

    x, y = crop.pos[:, :1] - centre[:, 0], crop.pos[:, 1:2] - centre[:, 1]
    from_side = half_width - (x * angle.cos() + y * angle.sin()).abs()
    inset = from_side.minimum(half_width * _draws(1, 2.2, parts) - (y * angle.cos() - x * angle.sin()).abs())
    if not clears_trees:
        inside = (inset > 0).float()
        inset[:, (is_open | (crop.code == BUILDING)).float() @ inside < 0.6 * inside.sum(0)] = -1
    pitch = _draws(-0.4, 1.4, parts).clamp(min=0)
    rise = torch.where(torch.rand(parts) < 0.3, inset, from_side).clamp(max=5) * pitch
    roof, part = (centre[:, 2] + eaves + rise).masked_fill(inset <= 0, -math.inf).max(1)

    in_the_way = torch.where(is_plant(crop) & clears_trees, crop.pos[:, 2] - crop.height, crop.pos[:, 2])
    rows = (in_the_way + 0.5 < roof).nonzero()[:, 0]
    from_edge, (drop, lift, echo) = inset[rows].amax(1), torch.rand(3, len(rows))
    on_wall, on_chimney = from_edge < uniform(-0.1, 0.3), drop > uniform(0.95, 1.02)
    crop.pos[rows, 2] = roof[rows] + torch.where(
        on_wall, -drop * eaves[part[rows]].minimum(roof[rows] - in_the_way[rows]), on_chimney * lift * 1.2
    )
    crop.code[rows], crop.returns[rows] = BUILDING, 1
    crop.returns[rows[(from_edge < 0.5) & (echo < 0.4)], 1] = 2  # A beam that clips an edge also reaches the ground.


def add_canopy(crop: Data) -> Data:
    """A low roof against a wall or on its own: a shed, or a veranda of glass through which the beam goes on."""
    is_ground, is_wall = crop.code == GROUND, (crop.code == BUILDING) & (crop.height < 5)
    sites = is_wall if is_wall.any() and chance(0.6) else is_ground
    if not sites.any():
        return crop
    site = sites.float().multinomial(1)
    along, across, _ = spun(crop.pos - crop.pos[site]).unbind(1)
    is_inside = (along.abs() < uniform(1.2, 5)) & (across.abs() < uniform(1, 3.5))
    roof = crop.pos[site, 2] - crop.height[site] + uniform(2, 3.6) + across * uniform(0, 0.5) ** 2
    is_covered = is_inside & (crop.pos[:, 2] < roof + uniform(0, 1)) & (crop.code != BUILDING)
    is_covered &= crop.returns[:, 0] >= crop.returns[:, 1]  # One point for each beam.
    goes_on = is_covered & (torch.rand(len(roof)) < uniform(-0.5, 2))
    crop.returns[is_covered] = 1 + goes_on[is_covered, None].byte()
    top = crop.subgraph(is_covered)
    top.pos[:, 2] = roof[is_covered] + torch.randn(len(top.pos)) * log_uniform(0.01, 0.06)
    top.pos[:, :2] += torch.randn(2) * 0.2
    top.code[:], top.returns[:, 0] = BUILDING, 1
    is_hidden = is_inside & (crop.pos[:, 2] < roof + 0.3) & (crop.code != BUILDING)
    crop.pos[goes_on, 2] -= crop.height[goes_on] * ~is_ground[goes_on]
    crop.code[goes_on], crop.height[goes_on] = GROUND, 0
    return crop.subgraph(goes_on | ~(is_hidden | is_covered)).concat(top)


def plant(crop: Data, other: Data) -> Data:
    """Add another crop's vegetation, so that it meets these buildings in new ways. None grows under a roof."""
    plants = other.subgraph(is_plant(other) & (other.height > 0.5))
    if not len(plants.pos):
        return crop
    plants.pos = spun(plants.pos - other.pos.mean(0)) + crop.pos.mean(0)
    plants.pos[:, 2] = plants.height + (crop.pos[:, 2] - crop.height).median()
    below = knn(crop.pos[:, :2], plants.pos[:, :2], 1)[1]
    floor = crop.pos[below, 2] + 0.3
    on_crop = (crop.pos[below, :2] - plants.pos[:, :2]).norm(dim=1) < 2
    return crop.concat(plants.subgraph(on_crop & (plants.pos[:, 2] > floor) & ~is_plant(crop)[below]))


def change_leaves(crop: Data) -> Data:
    """Bare branches give more echoes. Thick leaves give fewer, and hide the ground."""
    number, count = crop.returns.unbind(1)
    draws = torch.rand(len(number))
    if chance(0.7):
        leaves = is_plant(crop) & (crop.height > 1.5) & (draws < uniform(0.2, 0.9)) & (count > 0)
        count += leaves * torch.randint_like(count, 1, 4)
        number += leaves & (draws < 0.2)
        return crop
    count[(number == 1) & (draws < uniform(0, 0.7))] = 1
    seen = (number <= 1) | (draws > uniform(0.3, 0.95))
    return crop.subgraph(seen) if seen.any() else crop


def add_noise(crop: Data) -> None:
    """Points under the ground, alone and in a clump, and in the air: what the noise filter may leave."""
    count = len(crop.pos)
    is_low, is_high = torch.rand(2, count) < log_uniform(0.0002, 0.004)
    if chance(0.3):
        from_clump = (crop.pos - crop.pos[torch.randint(count, ())])[:, :2].norm(dim=1)
        is_low |= (from_clump < uniform(0, 4)) & (torch.rand(count) < min(0.5, 1000 / count))
    depth = log_uniform(1, 20) * _draws(0.7, 1.3, count)
    is_low &= crop.code == GROUND
    crop.pos[:, 2] += torch.where(is_low, -depth, is_high * _draws(5, 60, count))
    crop.code[is_low | is_high] = NOISE[0]
