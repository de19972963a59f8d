"""Training crops: squares of a scan, thinned to other surveys' densities and altered at random."""

import math
from collections.abc import Iterator
from itertools import cycle, product

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch_geometric.data import Data

from lidar import alterations as alter
from lidar import landscapes
from lidar.alterations import chance, log_uniform, uniform
from lidar.features import Features, turned
from lidar.task import BUILDING, GROUND, NEVER_CLASSIFIED, NOISE, UNSCORED, VEGETATION, Task
from pointgraph.terrain import height_above_ground
from pointgraph.tiling import squares
from pointgraph.transforms import RandomCrop

NOT_GROUND = -2
"""The label of an unscored point that is clearly off the ground, such as a car."""
_PATCH = 50.0
_CLOSE_POINTS, _WIDE_POINTS = 5000, 3000
_WIDE_DENSITIES = (0.5, 2.0), (0.08, 0.8)  # Points in a square metre.
_KEYS = "pos", "height", "code", "returns", "fields", "true_code"
CROPS_PER_BATCH = 5


def _patches(scan: Data) -> Iterator[Data]:
    """Squares of the scan around zero, shuffled so that any run of rows is an even sample."""
    is_ground = scan.code == GROUND
    height = height_above_ground(scan.pos, is_ground=is_ground if is_ground.any() else None)
    corner = scan.pos[:, :2].amin(0)
    for rows, _ in squares(scan.pos[:, :2] - corner, _PATCH):
        rows = rows[torch.randperm(len(rows))]
        low, high = scan.pos[rows].aminmax(dim=0)
        pos = (scan.pos[rows] - (low + high) / 2).float()
        kept = {key: scan[key][rows] for key in ("code", "returns", "fields")}
        yield Data(pos=pos, height=height[rows], true_code=kept["code"], **kept)


def _sample(patch: Data, count: float) -> Data:
    count = min(math.ceil(count), len(patch.pos))
    start = int(torch.randint(len(patch.pos) - count + 1, ()))
    return Data(**{key: patch[key][start : start + count].clone() for key in _KEYS})


class Crops(IterableDataset):
    """An endless stream of crops from labelled scans: three close ones, then two wide and sparse ones."""

    def __init__(self, scans: list[Data], task: Task) -> None:
        self.task, self.patches = task, [patch for scan in scans for patch in _patches(scan)]
        self.shares = torch.tensor([float(len(patch.pos)) for patch in self.patches])
        self.fields_by_code = self._fields_by_code()

    def __iter__(self) -> Iterator[Data]:
        for step in cycle(range(CROPS_PER_BATCH)):
            if step < 3:
                yield self._finished(self._close(1 if step < 2 else log_uniform(0.08, 0.7)), is_wide=False)
            else:
                yield self._finished(self._wide(log_uniform(*_WIDE_DENSITIES[step - 3])), is_wide=True)

    def _fields_by_code(self) -> dict[int, Tensor]:
        """Real points' fields, for the kinds of point that are generated. A kind that the scans lack is not."""
        codes, fields = (torch.cat([patch[key] for patch in self.patches]) for key in ("code", "fields"))
        return {code: fields[codes == code] for code in (GROUND, *VEGETATION, BUILDING) if (codes == code).any()}

    def _patch(self) -> Data:
        return self.patches[int(self.shares.multinomial(1))]

    def _cut(self, share: float) -> Data:
        patch = self._patch()
        return RandomCrop(_CLOSE_POINTS)(_sample(patch, max(share * len(patch.pos), 64)))

    def _close(self, share: float) -> Data:
        crop = self._cut(share)
        alter.stretch(crop)
        if {GROUND, BUILDING} <= self.fields_by_code.keys() and chance(0.5):
            crop = alter.add_canopy(crop)
        return alter.plant(crop, self._cut(share)) if chance(0.4) else crop

    def _wide(self, density: float) -> Data:
        """A mosaic of thinned and levelled patches."""
        density = min(density, float(self.shares.max()) / _PATCH**2)
        across, pieces = min(math.ceil(math.sqrt(_WIDE_POINTS / density) / _PATCH), 5), []
        for place in product(range(across), repeat=2):
            piece = _sample(self._patch(), density * _PATCH**2)
            piece.pos = turned(piece.pos, int(torch.randint(4, ())) * math.pi / 2, mirror=chance(0.5))
            piece.pos[:, :2] += (torch.tensor(place) - (across - 1) / 2) * _PATCH
            piece.pos[:, 2] = piece.height
            alter.stretch(piece)
            pieces.append(piece)
        return RandomCrop(_WIDE_POINTS)(Data(**{key: torch.cat([piece[key] for piece in pieces]) for key in _KEYS}))

    def _generate_land(self, crop: Data, is_wide: bool) -> None:
        known = self.fields_by_code
        if is_wide and GROUND in known and chance(0.5):
            landscapes.clear_fields(crop)
        if is_wide and VEGETATION[2] in known and chance(0.5):
            landscapes.grow_woods(crop)
        crop.pos[:, 2] += landscapes.relief(crop.pos, is_wide)
        if is_wide and chance(0.25):
            landscapes.add_bridge(crop)
        if BUILDING in known:
            count = int(uniform(0, 3.5) ** 2) if is_wide else int(uniform(0, 1.6))
            widest = 60 if is_wide and chance(0.35) else 15
            alter.build_houses(crop, count, widest, clears_trees=is_wide and chance(0.6))
        for code, fields in known.items():
            is_new = (crop.code == code) & (crop.true_code != code)
            crop.fields[is_new] = fields[torch.randint(len(fields), (int(is_new.sum()),))]

    def _finished(self, crop: Data, is_wide: bool) -> Data:
        crop.pos[:, :2] *= log_uniform(0.75, 1.4) if is_wide else log_uniform(0.8, 1.25)
        self._generate_land(crop, is_wide)
        if chance(0.6 if is_wide else 0.3):
            crop = alter.change_leaves(crop)
        if chance(0.3):
            alter.add_noise(crop)
        is_old_sensor = chance(0.5 if is_wide else 0.06)  # It records no echoes, and is less precise.
        if is_old_sensor:
            crop.returns.fill_(int(chance(0.5)))
        error = log_uniform(0.01, 0.12) if is_old_sensor and is_wide else log_uniform(0.001, 0.02)
        pos = alter.spun(crop.pos) + torch.randn_like(crop.pos) * error
        crop.pos = pos.double() + 256 + 10 * torch.rand(3)  # Within one square of the terrain, anywhere on the grids.
        y = self.task.labels(crop.code)
        is_off_ground = ((crop.height > 0.4) | (crop.code == NOISE[0])) & (crop.code != NEVER_CLASSIFIED)
        y[(y == UNSCORED) & is_off_ground] = NOT_GROUND
        return Data(x=Features(crop, self.task)(torch.arange(len(y))), pos=crop.pos.float(), y=y)
