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
@pytest.mark.parametrize("codes", [[2], [5], [6, 1], [2, 5, 6]])
def test_any_scan_gives_finite_crops_and_is_left_alone(lidar, size, codes):
    from lidar.crops import Crops
    from lidar.task import DEFAULT_CLASSES, Task

    code = torch.tensor(codes, dtype=torch.uint8)[torch.arange(size) % len(codes)]
    returns, fields = torch.ones(size, 2, dtype=torch.uint8), torch.rand(size, 1)
    scan = Data(pos=torch.rand(size, 3).double() * 20, code=code, returns=returns, fields=fields)
    original = scan.clone()
    for crop in islice(Crops([scan], Task(DEFAULT_CLASSES, ["intensity"], [0.5], [0.3])), 30):
        assert len(crop.x) == len(crop.y) > 0 and crop.x.isfinite().all() and crop.pos.isfinite().all()
    assert all(scan[key].equal(values) for key, values in original)


def test_other_takes_every_code_left_but_never_classified(lidar):
    from lidar.task import DEFAULT_CLASSES, Task, parse_classes

    task, codes = Task(parse_classes(["ground=2", "tree=5,4", "other"])), torch.tensor([0, 1, 2, 3, 4, 5, 200])
    assert task.labels(codes).tolist() == [-1, 2, 0, 2, 1, 1, 2] and task.codes().tolist() == [2, 5, 1]
    assert Task(DEFAULT_CLASSES).labels(codes).tolist() == [-1, -1, 0, 1, 1, 1, -1]
    assert task.noise_label() == -1 and Task(parse_classes(["other", "noise=18"])).noise_label() == 1


def test_missing_and_constant_fields_stay_finite(lidar):
    from lidar.task import DEFAULT_CLASSES, Task

    task, fields = (
        Task(DEFAULT_CLASSES),
        torch.tensor([[1, 7, torch.nan], [3, 7, torch.nan], [torch.nan, 7, torch.nan]]),
    )
    task.calibrate(fields)
    assert task.standardised(fields).tolist() == [[-1, 0, 0], [1, 0, 0], [0, 0, 0]]
