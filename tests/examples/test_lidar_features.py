"""Stored checkpoints fit the inputs that they were trained on, so a change to `terrain` must not move those."""

import numpy as np
import torch
from torch_geometric.data import Data

# The mean of each input on `hillside`, from release 0.2.0.
RELEASED_MEANS = [
    *(0.2644, 0.3366, 0.3968, 0.4938, 0.7355, 0.3825, 0.9510, 1.6343, -0.4563, -1.1411, 1.0396),
    *(1.0000, 0.0000, 0.0000, 0.0000, 0.3333, 0.6060, 0.6047, 0.2076, 0.2077, 0.3530, 0.3524),
    *(0.5412, -0.0652, 0.5248, -0.4590, 0.7565, 0.5168, -0.8349, 1.4644, 0.1275, 0.0601, 0.0795),
]


def hillside():
    """A plain with a low hall, and a steep slope with a house and trees."""
    x, y, is_tree, share = np.random.RandomState(0).rand(4, 30_000) * [[120], [120], [1], [1]]
    z = 0.8 * (x - 70).clip(0) + 2.5 * ((abs(x - 30) < 15) & (abs(y - 30) < 15))
    z = np.where((abs(x - 85) < 5) & (abs(y - 90) < 6), 19, z + 12 * share * (is_tree < 0.2) * (y > 60))
    return torch.from_numpy(np.stack([x, y, z], axis=1))


def means():
    from lidar.features import Features
    from lidar.task import DEFAULT_CLASSES, Task

    pos = hillside()
    scan = Data(pos=pos, returns=torch.ones(len(pos), 2), fields=torch.empty(len(pos), 0))
    return Features(scan, Task(DEFAULT_CLASSES))(torch.arange(len(pos))).mean(0)


def test_the_inputs_are_those_of_the_stored_checkpoints(lidar):
    torch.testing.assert_close(means(), torch.tensor(RELEASED_MEANS), rtol=0, atol=2e-4)
