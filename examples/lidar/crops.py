"""Training crops, altered to look like other surveys: other densities, slopes, buildings and vegetation."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch_geometric.data import Data

from lidar.features import features, heights

_VEGETATION, _BUILDING = 1, 2
_POINTS_PER_CROP = 10_000


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def _log_uniform(low: float, high: float) -> float:
    return math.exp(_uniform(math.log(low), math.log(high)))


def _chance(probability: float) -> bool:
    return _uniform(0, 1) < probability


def _turned(pos: Tensor) -> Tensor:
    angle, mirror = _uniform(0, 2 * math.pi), 1 if _chance(0.5) else -1
    cos, sin = math.cos(angle), math.sin(angle)
    return pos @ torch.tensor([[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]])


def _terrain(xy: Tensor) -> Tensor:
    """An even slope of up to 35 degrees, with hills and banks on it."""
    z = xy[:, 0] * _uniform(0, 0.84) ** 2
    for _ in range(3):
        length, wave = _log_uniform(2, 20), _turned(torch.tensor([[1.0, 0, 0]]))[0, :2]
        z = z + _uniform(0, 0.2) * length * torch.sin(xy @ wave / length + _uniform(0, 2 * math.pi))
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
        while True:
            yield self._crop()

    def _crop(self) -> Data:
        scan = self.scans[int(self.shares.multinomial(1))]
        density = 1.0 if _chance(0.45) else _log_uniform(0.01, 1)
        rows = (torch.rand(len(scan.pos)) < max(density, 64 / len(scan.pos))).nonzero()[:, 0]
        pos = scan.pos.index_select(0, rows)
        pos = pos - pos[torch.randint(len(pos), ())]
        nearest = pos[:, :2].abs().amax(1).topk(min(_POINTS_PER_CROP, len(pos)), largest=False, sorted=False).indices
        nearest = nearest.sort().values
        rows = rows[nearest]
        pos, y, returns, height = _turned(pos[nearest]), scan.y[rows], scan.returns[rows], scan.height[rows]

        # Taller and lower trees and buildings, on the same ground.
        pos[:, 2] += height * (
            (y == _VEGETATION) * (_log_uniform(0.6, 1.8) - 1) + (y == _BUILDING) * (_log_uniform(0.5, 1.3) - 1)
        )
        if _chance(0.3):  # Leaves that hide more of the ground, and give fewer echoes.
            hidden = (returns[:, 0] > 1) & (torch.rand(len(y)) < _uniform(0.3, 0.95))
            hidden[0] = False
            single = (returns[:, 0] == 1) & (torch.rand(len(y)) < _uniform(0, 0.7))
            pos, y, returns = pos[~hidden], y[~hidden], returns.masked_fill(single[:, None], 1)[~hidden]
        pos[:, :2] *= _log_uniform(0.8, 1.25 if density > 0.1 else 2)
        if _chance(0.5):
            pos[:, 2] += _terrain(pos[:, :2])
        pos += torch.randn_like(pos) * _log_uniform(0.002, 0.03)
        if _chance(0.1):
            returns = torch.full_like(returns, int(_chance(0.5)))
        return Data(x=features(pos, returns), pos=pos, y=y)
