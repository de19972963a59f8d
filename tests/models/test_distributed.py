"""Two gloo processes on loopback give the gradients of one."""

import os

import pytest
import torch
from torch import distributed
from torch_geometric.data import Batch, Data

import pointgraph as pg
from tests.reference import close, ragged

STEPS = [[40, 25], [30, 0], [0, 12]]


def setting():
    torch.manual_seed(0)
    model = pg.PointUNet(4, 3, 0.1, (16, 16), head_size=8, neighborhoods=[pg.KNN(5), pg.Global()])
    return model, [[Data(*ragged([size], dim=4)[:1], pos=torch.rand(size, 3)) for size in sizes] for sizes in STEPS]


def step(network, clouds):
    network.zero_grad()
    network(Batch.from_data_list(clouds)).square().sum().backward()
    return [parameter.grad.clone() for parameter in network.parameters()]


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, steps = setting()
    network = torch.nn.parallel.DistributedDataParallel(model)
    torch.save([step(network, clouds[rank : rank + 1]) for clouds in steps], folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_gradients_equal_one_process_even_with_an_empty_cloud(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    with torch.device("cpu"):
        model, steps = setting()
        for rank in range(2):
            for averaged, clouds in zip(torch.load(tmp_path / f"{rank}.pt"), steps, strict=True):
                for actual, expected in zip(averaged, step(model, clouds), strict=True):
                    close(2 * actual, expected, 1e-4)
