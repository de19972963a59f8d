"""Training crops: squares of a scan, thinned to other surveys' densities and altered at random."""

from collections.abc import Iterator
from itertools import cycle

import torch
from torch.utils.data import IterableDataset
from torch_geometric.data import Data

from lidar import alterations as alter
from lidar.alterations import chance, log_uniform, uniform
from lidar.features import features, heights

_POINTS_PER_CROP = 5000
DENSITIES = [(1, 1), (1, 1), (0.04, 0.7), (0.005, 0.04), (0.005, 0.02), (0.005, 0.02)]
"""The share of a scan's points that each crop of a batch keeps. Sparse crops are small, so more of them fit."""


def _cut(scan: Data, density: float) -> Data:
    """A square of the thinned scan, around one of its points."""
    rows = (torch.rand(len(scan.pos)) < max(density, 64 / len(scan.pos))).nonzero()[:, 0]
    pos = scan.pos.index_select(0, rows)
    reach = (pos[:, :2] - pos[torch.randint(len(pos), ()), :2]).abs().amax(1)
    nearest = reach.topk(min(_POINTS_PER_CROP, len(pos)), largest=False, sorted=False).indices
    return scan.subgraph(rows[nearest.sort().values])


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
        return (self._crop(log_uniform(*bounds)) for bounds in cycle(DENSITIES))

    def _crop(self, density: float) -> Data:
        crop = _cut(self.scans[int(self.shares.multinomial(1))], density)
        alter.stretch(crop)
        houses = int(uniform(0, 1.6 if density > 0.3 else 16))  # A sparse crop covers more ground.
        alter.build_houses(crop, houses, clears_trees=density < 0.3 and chance(0.4))
        if density > 0.04 and chance(0.4):
            crop = alter.plant(crop, _cut(self.scans[int(self.shares.multinomial(1))], density))
        if chance(0.3 if density == 1 else 0.7):
            crop = alter.change_leaves(crop)
        pos = alter.spun(crop.pos)
        pos[:, :2] *= log_uniform(0.8, 1.25) if density > 0.1 else log_uniform(0.6, 1.6)
        if chance(0.4):
            pos[:, 2] += alter.terrain(pos)
        if density < 1 and chance(0.3):
            pos[:, 2] += alter.embankment(pos)
        pos += torch.randn_like(pos) * log_uniform(0.001, 0.02)
        if chance(0.08):  # Some surveys record no echoes.
            crop.returns.fill_(int(chance(0.5)))
        return Data(x=features(pos, crop.returns), pos=pos, y=crop.y)
