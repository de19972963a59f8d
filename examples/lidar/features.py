"""The model's inputs. None depends on a survey's origin or on how its intensities are calibrated."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

_WINDOWS = (1, 3, 9, 21, 41)  # In cells of 1 m.
_MAX_CELLS_ACROSS = 1500
NUM_FEATURES = len(_WINDOWS) + 6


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
    return torch.cat([(heights(pos) / 0.25).log1p() / 2, torch.stack([echo.float() for echo in echoes], dim=1)], dim=1)
