"""Generated land for crops to stand on: slopes, terraces, cliffs, fields and woods."""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data

from lidar.alterations import chance, log_uniform, spun, uniform
from lidar.task import BRIDGE, BUILDING, GROUND, VEGETATION


def waves(pos: Tensor, length: float) -> Tensor:
    """`(N,)` a smooth random field of about unit size, which changes by as much over `length`."""
    directions = torch.randn(2, 6) / length
    return (pos[:, :2] @ directions + 2 * math.pi * torch.rand(6)).sin().sum(1) / math.sqrt(3)


def hills(pos: Tensor) -> Tensor:
    """An even slope of up to 40 degrees, with hills and banks on it."""
    z = spun(pos)[:, 0] * uniform(0, 0.89) ** 1.5
    for low, high in (2, 6), (6, 20), (20, 60):
        length = log_uniform(low, high)
        z = z + uniform(0, 0.5) ** 2 * length * waves(pos, length)
    return z


def terraces(pos: Tensor, rise: float) -> Tensor:
    """Steps `rise` high, with walls or steep faces between them: gardens, a quarry or a cliff."""
    tread = max(rise, 2) * log_uniform(1.5, 10)
    level = (spun(pos)[:, 0] + uniform(0, 1.2) * tread * waves(pos, 2 * tread)) / tread + uniform(0, 1)
    face = min(1.0, rise / tread / log_uniform(0.7, 10))
    steps = level.floor() + (level.frac().remainder(1) / face).clamp(max=1)
    return rise * steps.clamp(-log_uniform(0.5, 12), log_uniform(0.5, 12))


def embankment(pos: Tensor) -> Tensor:
    """A railway's bank or cutting, which is as high and as flat as a roof."""
    from_axis = spun(pos - pos[torch.randint(len(pos), ())])[:, 0].abs()
    is_cutting = chance(0.4)
    steepness = log_uniform(0.3, 10 if is_cutting else 1.2)
    height = (uniform(1, 8) - (from_axis - uniform(2, 15)).clamp(min=0) * steepness).clamp(min=0)
    return -height if is_cutting else height


def level_yards(pos: Tensor, z: Tensor) -> Tensor:
    """`z` with yards and roads cut into it. Their retaining walls make them look like roofs from below."""
    for _ in range(int(uniform(2, 16))):
        centre = torch.randint(len(pos), ())
        along, across, _ = spun(pos - pos[centre]).abs().unbind(1)
        is_inside = (along < log_uniform(5, 40)) & (across < log_uniform(2, 12))
        z = torch.where(is_inside, z[centre], z)
    return z


def relief(pos: Tensor, is_wide: bool) -> Tensor:
    """`(N,)` heights to add to a crop. A wide crop has room for more."""
    z = torch.zeros(len(pos))
    if chance(0.7 if is_wide else 0.4):
        z += hills(pos)
    if chance(0.4 if is_wide else 0.1):
        z += terraces(pos, log_uniform(0.7, 5))
    if is_wide and chance(0.3):
        z += terraces(pos, log_uniform(4, 25))
    if is_wide and chance(0.2):
        z = level_yards(pos, z)
    if is_wide and chance(0.3):
        z += embankment(pos)
    return z


def add_bridge(crop: Data) -> None:
    """A road over a cutting, or up a ramp. It joins the ground smoothly, but is none."""
    along, across, _ = spun(crop.pos - crop.pos[torch.randint(len(crop.pos), ())]).abs().unbind(1)
    is_deck, over_cutting = (across < uniform(1.5, 7)) & (crop.code != BUILDING), chance(0.6)
    steepness = log_uniform(0.4, 4) if over_cutting else uniform(0.06, 0.2)
    gap = (uniform(3.5, 9) - (along - uniform(4, 30)).clamp(min=0) * steepness).clamp(min=0)
    crop.pos[:, 2] += gap * (is_deck.float() - float(over_cutting))
    is_aloft = is_deck & (gap > 1) & (crop.code == GROUND)
    crop.code[is_aloft], crop.height[is_aloft] = BRIDGE, gap[is_aloft]


def clear_fields(crop: Data) -> None:
    """Turn part of a levelled crop into bare ground."""
    is_bare = waves(crop.pos, log_uniform(15, 60)) > uniform(-1.8, 0.5)
    crop.pos[is_bare, 2], crop.height[is_bare] = 0, 0
    crop.code[is_bare], crop.returns[is_bare] = GROUND, 1


def grow_woods(crop: Data) -> None:
    """Cover part of a levelled crop's ground with trees or scrub, from a few to a closed canopy."""
    count, tallest = len(crop.pos), log_uniform(2, 30)
    is_wooded = (waves(crop.pos, log_uniform(3, 50)) > uniform(-1.5, 1.5)) & (crop.code == GROUND)
    is_leaf = is_wooded & (torch.rand(count) < uniform(0.1, 0.95))
    canopy = tallest * (1 + 0.2 * waves(crop.pos, uniform(1.5, 5))).clamp(min=0.3)
    height = 0.5 + canopy * torch.rand(count) ** log_uniform(0.1, 1.5)
    crop.pos[:, 2] += is_leaf * height
    crop.height += is_leaf * height
    crop.code[is_leaf] = torch.where(height[is_leaf] > 1.5, VEGETATION[2], VEGETATION[1]).byte()
    echoes = torch.randint(1, 5, (count,))
    number = torch.where(is_leaf, 1 + (torch.rand(count) ** 2 * echoes).long(), echoes)
    crop.returns[is_wooded] = torch.stack([number, echoes], dim=1)[is_wooded].byte()
