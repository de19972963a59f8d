"""Search and sampling without kernels, and coordinates that are integers."""

import pytest
import torch
import torch_geometric.nn as pyg

import pointgraph as pg
from pointgraph.tiling import tiles
from tests import cases
from tests.reference import DIM, close, nearest, ragged


@pytest.mark.parametrize("on_grid", [True, False])
def test_plain_searches_equal_brute_force(on_grid):
    (_, x, batch), (_, y, batch_y) = ragged([300, 0, 1, 33], True), ragged([70, 2, 40], True)
    x, y = ((pos * 4).round() / 4 if on_grid else pos for pos in (x, y))
    with pg.disable_kernels():
        for loop in False, True:
            assert pg.knn_graph(x, 5, batch, loop).equal(nearest(x, x, 5, batch, batch, loop=loop).flip(0))
            assert pg.radius_graph(x, 0.25, batch, loop, None).equal(
                nearest(x, x, None, batch, batch, 0.25, loop).flip(0)
            )
        assert pg.knn(x, y, 40, batch, batch_y).equal(nearest(x, y, 40, batch, batch_y))
        assert pg.radius(x, y, 0.5, batch, batch_y, 4).equal(nearest(x, y, 4, batch, batch_y, 0.5))


@pytest.mark.parametrize("on_grid", [True, False])
def test_plain_sampling_equals_the_kernels(on_grid):
    _, pos, batch = ragged([300, 0, 1, 33], True)
    pos, samples = (pos * 4).round() if on_grid else pos, []
    for switch in pg.disable_kernels, torch.no_grad:
        torch.manual_seed(1)
        with switch():
            samples.append(pg.fps(x=pos, batch=batch, ratio=0.9))
    assert samples[0].equal(samples[1])


@pytest.mark.parametrize(("dtype", "offset"), [(torch.int32, 627_760_000), (torch.int64, 2**40), (torch.uint8, 0)])
def test_integer_coordinates_are_exact(dtype, offset):
    x, pos = torch.randn(60, DIM), (torch.randint(256, (60, 3)) + offset).to(dtype)
    conv = cases.block(conv=pyg.PointNetConv(torch.nn.Linear(DIM + 3, DIM)), neighborhood=pg.KNN(4))
    patches, unet = pg.PatchEmbedding(DIM, 8, 4, 5).eval(), pg.PointUNet(DIM, 3, 30.0, (16, 16))
    for function in (
        lambda pos: pg.VoxelPool(90.0)(x, pos).pos - offset,
        lambda pos: patches(x, pos).x,
        lambda pos: conv(x, pos=pos),
        lambda pos: unet(x, pos),
        lambda pos: torch.cat([rows for rows, _ in tiles(pos, 20, 30.0)]),
    ):
        close(function(pos), function(pos.double()), 0)
