import pytest
import torch

import pointgraph as pg
from tests.reference import nearest, ragged

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]


@pytest.mark.parametrize("dims", [2, 3, 9])
@pytest.mark.parametrize("on_grid", [True, False])
def test_ragged_clouds_equal_brute_force(dims, on_grid):
    (_, _, batch), (_, _, batch_y) = ragged([70, 0, 1, 33], True), ragged([5, 2, 40, 0], True)
    x, y = (
        torch.randint(3, (len(ids), dims)).float() if on_grid else torch.randn(len(ids), dims)
        for ids in (batch, batch_y)
    )
    assert pg.knn_graph(x, 5, batch, loop=True).equal(nearest(x, x, 5, batch, batch, loop=True).flip(0))
    assert pg.knn(x, y, 3, batch, batch_y).equal(nearest(x, y, 3, batch, batch_y))
    assert pg.radius(x, y, 2.0, batch, batch_y, 4).equal(nearest(x, y, 4, batch, batch_y, 2.0))


def test_an_uncapped_radius_and_more_neighbours_than_registers_hold():
    x = torch.rand(300, 3, dtype=torch.float64) + 6e6
    assert pg.radius_graph(x, 0.2, max_num_neighbors=None).equal(nearest(x, x, r=0.2, loop=False).flip(0))
    assert pg.knn(x, x[:2], 290).equal(nearest(x, x[:2], 290))
    assert pg.knn_graph(x, 1, loop=True).equal(torch.arange(300).repeat(2, 1))


def test_a_large_cloud_opens_few_leaves(device, monkeypatch):
    from pointgraph.kernels.cuda import neighbors

    steps = []
    if device.type != "cpu":
        pytest.skip("only the interpreter calls helpers through Python, where they can be counted")
    choose = neighbors._next_box
    monkeypatch.setattr(neighbors, "_next_box", lambda *arguments: steps.append(1) or choose(*arguments))
    batch = torch.arange(65_000) // 64_000
    x = torch.cat([torch.rand(60_000, 3), torch.full((4000, 3), 0.5), torch.rand(1000, 3)])
    y, batch_y = 0.5 + 0.03 * torch.randn(40, 3), torch.arange(40) // 32
    y[0] = 0.5
    assert pg.knn(x, y, 8, batch, batch_y).equal(nearest(x, y, 8, batch, batch_y))
    assert 0 < len(steps) < 2032 / 10
