"""Training crops, altered to look like other surveys: other densities, slopes, buildings and vegetation."""

import math
from collections.abc import Iterator
from itertools import cycle

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch_geometric.data import Data

from lidar.features import features, heights, turned
from pointgraph import knn

_GROUND, _VEGETATION, _BUILDING = range(3)
_POINTS_PER_CROP = 6000
DENSITIES = [(1, 1), (1, 1), (0.04, 0.7), (0.005, 0.04), (0.005, 0.02), (0.005, 0.02)]
"""The share of a scan's points that each crop of a batch keeps. Sparse crops are small, so more of them fit."""


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def _log_uniform(low: float, high: float) -> float:
    return math.exp(_uniform(math.log(low), math.log(high)))


def _chance(probability: float) -> bool:
    return _uniform(0, 1) < probability


def _turned(pos: Tensor) -> Tensor:
    return turned(pos, _uniform(0, 2 * math.pi), mirror=_chance(0.5))


def _cut(scan: Data, density: float) -> Data:
    """A square of the thinned scan, around one of its points."""
    rows = (torch.rand(len(scan.pos)) < max(density, 64 / len(scan.pos))).nonzero()[:, 0]
    pos = scan.pos.index_select(0, rows)
    reach = (pos[:, :2] - pos[torch.randint(len(pos), ()), :2]).abs().amax(1)
    nearest = reach.topk(min(_POINTS_PER_CROP, len(pos)), largest=False, sorted=False).indices
    return scan.subgraph(rows[nearest.sort().values])


def _stretch(crop: Data) -> None:
    """Taller and lower trees and buildings, on the same ground."""
    for label, low, high in (_VEGETATION, 0.6, 1.8), (_BUILDING, 0.5, 1.3):
        crop.pos[:, 2] += (crop.height - 1.5).clamp(min=0) * (crop.y == label) * (_log_uniform(low, high) - 1)


def _build_house(crop: Data) -> None:
    """Lift a rectangle of open ground into a flat, gabled or hipped roof."""
    is_open = (crop.y == _GROUND) & (crop.returns[:, 0] <= 1)
    if not is_open.any():
        return
    centre, size = crop.pos[is_open.float().multinomial(1)], _log_uniform(1.5, 8)
    inset = torch.tensor([size, size * _uniform(1, 2)]) - _turned(crop.pos - centre)[:, :2].abs()
    inside = inset.amin(1) > 0
    if is_open[inside].float().mean() < 0.6:
        return
    rise = (inset.amin(1) if _chance(0.3) else inset[:, 0]).clamp(max=5) * max(_uniform(-0.3, 1.3), 0)
    roof = centre[0, 2] + _uniform(2, 2 + size) + rise
    covered = inside & (crop.pos[:, 2] < roof)
    crop.pos[covered, 2], crop.y[covered], crop.returns[covered] = roof[covered], _BUILDING, 1


def _plant(crop: Data, other: Data) -> Data:
    """Add another crop's vegetation, so that it meets these buildings in new ways. None grows under a roof."""
    plants = other.subgraph((other.y == _VEGETATION) & (other.height > 0.5))
    if not len(plants.pos):
        return crop
    plants.pos = _turned(plants.pos - other.pos.mean(0)) + crop.pos.mean(0)
    plants.pos[:, 2] = plants.height + (crop.pos[:, 2] - crop.height).median()
    below = knn(crop.pos[:, :2], plants.pos[:, :2], 1)[1]
    floor = crop.pos[below, 2] + 0.3
    on_crop = (crop.pos[below, :2] - plants.pos[:, :2]).norm(dim=1) < 2
    return crop.concat(plants.subgraph(on_crop & (plants.pos[:, 2] > floor) & (crop.y[below] != _VEGETATION)))


def _change_leaves(crop: Data) -> Data:
    """Bare branches give more echoes. Thick leaves give fewer, and hide the ground."""
    number, count = crop.returns.unbind(1)
    draws = torch.rand(len(number))
    if _chance(0.5):
        leaves = (crop.y == _VEGETATION) & (crop.height > 1.5) & (draws < _uniform(0.2, 0.9)) & (count > 0)
        count += leaves * torch.randint_like(count, 1, 4)
        number += leaves & (draws < 0.2)
        return crop
    count[(number == 1) & (draws < _uniform(0, 0.7))] = 1
    seen = (number <= 1) | (draws > _uniform(0.3, 0.95))
    return crop.subgraph(seen) if seen.any() else crop


def _terrain(pos: Tensor) -> Tensor:
    """An even slope of up to 35 degrees, with hills and banks on it."""
    z = pos[:, 0] * _uniform(0, 0.84) ** 2
    for _ in range(3):
        length = _log_uniform(2, 20)
        z = z + _uniform(0, 0.2) * length * torch.sin(_turned(pos)[:, 0] / length + _uniform(0, 2 * math.pi))
    return z


class Crops(IterableDataset):
    """An endless stream of crops from labelled scans."""

    def __init__(self, scans: list[Data]) -> None:
        self.scans = [
            Data(
                pos=(scan.pos - scan.pos.mean(0)).float(),
                y=scan.y,
                returns=scan.returns,
                height=heights(scan.pos)[:, 4],
            )
            for scan in scans
        ]
        self.shares = torch.tensor([float(len(scan.pos)) for scan in scans])

    def __iter__(self) -> Iterator[Data]:
        return (self._crop(_log_uniform(*bounds)) for bounds in cycle(DENSITIES))

    def _crop(self, density: float) -> Data:
        crop = _cut(self.scans[int(self.shares.multinomial(1))], density)
        _stretch(crop)
        for _ in range(int(_uniform(0, 2 if density > 0.3 else 8))):
            _build_house(crop)
        if density > 0.04 and _chance(0.4):
            crop = _plant(crop, _cut(self.scans[int(self.shares.multinomial(1))], density))
        crop = _change_leaves(crop) if _chance(0.4) else crop
        pos = _turned(crop.pos)
        pos[:, :2] *= _log_uniform(0.8, 1.25) if density > 0.1 else _log_uniform(0.6, 1.6)
        if _chance(0.4):
            pos[:, 2] += _terrain(pos)
        pos += torch.randn_like(pos) * _log_uniform(0.001, 0.02)
        if _chance(0.08):  # Some surveys record no echoes.
            crop.returns.fill_(int(_chance(0.5)))
        return Data(x=features(pos, crop.returns), pos=pos, y=crop.y)
