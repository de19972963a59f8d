from itertools import islice

import pytest
import torch
from torch_geometric.data import Data


def test_muon_follows_torchs(lidar):
    from lidar.muon import Muon

    start = [torch.randn(shape) for shape in [(24, 12), (12, 30), (24, 12)]]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    optimizers = Muon(ours, 0.1, 0.05), torch.optim.Muon(theirs, 0.1, 0.05, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, before in zip(ours, theirs, start, strict=True):
        assert (mine - other).norm() < 0.05 * (other - before).norm()  # Torch's works in bfloat16.


@pytest.mark.parametrize("size", [1, 5, 3000])
@pytest.mark.parametrize("labels", [[0], [1], [2, -1], [0, 1, 2]])
def test_any_scan_gives_finite_crops_and_is_left_alone(lidar, size, labels):
    from lidar.crops import Crops

    y, returns = torch.tensor(labels)[torch.arange(size) % len(labels)], torch.ones(size, 2, dtype=torch.uint8)
    crops = Crops([Data(pos=torch.rand(size, 3).double() * 20, y=y.clone(), returns=returns)])
    for crop in islice(crops, 30):
        assert len(crop.x) == len(crop.y) > 0 and crop.x.isfinite().all() and crop.pos.isfinite().all()
    assert crops.scans[0].y.equal(y) and returns.eq(1).all()
