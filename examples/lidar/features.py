"""The model's inputs. None depends on a survey's origin or on how its intensities are calibrated."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pointgraph import knn_graph

_WINDOWS = (1, 3, 9, 21, 41)  # In cells of 1 m.
_MAX_CELLS_ACROSS = 1500
NUM_FEATURES = len(_WINDOWS) + 11


def turned(pos: Tensor, angle: float, mirror: bool) -> Tensor:
    """The points, turned about the vertical."""
    cos, sin, side = math.cos(angle), math.sin(angle), -1 if mirror else 1
    return pos @ pos.new_tensor([[cos, sin, 0], [-sin * side, cos * side, 0], [0, 0, 1]])


def heights(pos: Tensor) -> Tensor:
    """`(N, 6)`: height above the opening of the lowest surface at each window, then depth below the highest.

    An opening removes whatever is narrower than its window but follows an even slope.
    """
    xy, z = (pos[:, :2] - pos[:, :2].amin(0)).numpy(), (pos[:, 2] - pos[:, 2].min()).float()
    cells = (xy / max(1.0, xy.max() / _MAX_CELLS_ACROSS)).astype(np.int64)
    shape = tuple(cells.max(0) + 1)
    cell = torch.from_numpy(np.ravel_multi_index(tuple(cells.T), shape))
    lowest = torch.full(shape, torch.inf).flatten().scatter_reduce_(0, cell, z, "amin").view(shape).numpy()
    highest = torch.zeros(shape).flatten().scatter_reduce_(0, cell, z, "amax")
    floors = np.stack(
        [ndimage.grey_opening(lowest, size=window, mode="nearest").ravel() for window in _WINDOWS], axis=1
    )
    return torch.cat([z[:, None] - torch.from_numpy(floors)[cell], (highest[cell] - z)[:, None]], dim=1)


def roughness(pos: Tensor) -> Tensor:
    """`(N, 5)` centimetre-scale relief among the points nearest from above, which voxels would average away.

    The columns are the height above the lowest, the depth below the highest and, against their best plane, the point's
    own height, the lowest height and the spread.
    """
    around = (pos[knn_graph(pos[:, :2], 12, loop=True)[0].view(len(pos), -1)] - pos[:, None]).float()
    x, y, z = (around - around.mean(1, keepdim=True)).permute(2, 1, 0).contiguous()
    xx, yy, xy, xz, yz = ((a * b).sum(0) for a, b in [(x, x), (y, y), (x, y), (x, z), (y, z)])
    xx, yy = 1.01 * xx + 1e-4, 1.01 * yy + 1e-4  # Points on a line still get a plane.
    residual = z - (x * (xz * yy - yz * xy) + y * (yz * xx - xz * xy)) / (xx * yy - xy**2)
    return torch.stack([z[0] - z.amin(0), z.amax(0) - z[0], residual[0], residual.amin(0), residual.abs().mean(0)], 1)


def features(pos: Tensor, returns: Tensor) -> Tensor:
    """`(N, NUM_FEATURES)`. Return counts of zero mean that the scan has none."""
    number, count = returns.float().unbind(1)
    echoes = [
        count == 1,
        (count > 1) & (number == 1),
        (count > 1) & (number == count),
        number < count,
        count.clamp(max=5) / 3,
    ]
    lengths = torch.cat([heights(pos) / 0.2, roughness(pos) / 0.04], dim=1)
    return torch.cat([lengths.asinh() / 2, torch.stack([echo.float() for echo in echoes], dim=1)], dim=1)
