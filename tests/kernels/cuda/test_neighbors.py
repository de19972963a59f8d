import pytest
import torch

import pointgraph as pg
from tests.reference import nearest, ragged

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]


@pytest.mark.parametrize("dims", [1, 3, 9])
@pytest.mark.parametrize("on_grid", [True, False])
def test_ragged_clouds_equal_brute_force(dims, on_grid):
    (_, _, batch), (_, _, batch_y) = ragged([40, 0, 1, 9], True), ragged([5, 2, 34], True)
    x, y = (
        torch.randint(3, (len(ids), dims)).float() if on_grid else torch.randn(len(ids), dims)
        for ids in (batch, batch_y)
    )
    assert pg.knn_graph(x, 5, batch, loop=True).equal(nearest(x, x, 5, batch, batch, loop=True).flip(0))
    assert pg.knn(x, y, 3, batch, batch_y).equal(nearest(x, y, 3, batch, batch_y))
    assert pg.radius(x, y, 2.0, batch, batch_y, 4).equal(nearest(x, y, 4, batch, batch_y, 2.0))


def test_long_lists_take_several_passes(monkeypatch):
    monkeypatch.setattr("pointgraph.kernels.cuda.neighbors.RANKS_IN_A_PASS", 8)
    monkeypatch.setattr("pointgraph.kernels.cuda.neighbors.MAX_NEIGHBORS", 24)
    x = (torch.rand(31, 3, dtype=torch.float64) * 5).round() / 5 + 6e6
    assert pg.knn_graph(x, 20, loop=True).equal(nearest(x, x, 20, loop=True).flip(0))
    assert pg.radius_graph(x, 0.5, max_num_neighbors=None).equal(nearest(x, x, r=0.5, loop=False).flip(0))
    assert pg.knn(x, x[:2], 29).equal(nearest(x, x[:2], 29))  # More than the kernel takes.
    assert pg.knn_graph(x, 1, loop=True).equal(torch.arange(31).repeat(2, 1))
    assert pg.radius_graph(x, 0.0).shape == (2, 0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_coordinates_are_refused_after_the_kernels_ran_on_them(bad):
    x, pos, _ = ragged([20])
    pos[7, 1] = bad
    for call in lambda: pg.knn_graph(pos, 3), lambda: pg.VoxelPool(0.3)(x, pos):
        with pytest.raises(ValueError, match="first in row 7"):
            call()


@pytest.mark.parametrize("queries", ["the points", "others"])
def test_a_large_cloud_opens_few_leaves(queries, device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("only the interpreter calls helpers through Python, where they can be counted")
    from pointgraph.kernels.cuda import launch, neighbors

    opened, open_leaf, start = [], neighbors._open_leaf, launch.launch
    monkeypatch.setattr(neighbors, "_open_leaf", lambda *arguments: opened.append(1) or open_leaf(*arguments))
    x = torch.cat([torch.rand(2400, 2), torch.full((600, 2), 0.5), torch.rand(100, 2)])
    batch = torch.arange(3100) // 3000
    if queries == "others":
        y, batch_y = 0.5 + 0.01 * torch.randn(9, 2), torch.arange(9) // 8
        y[0] = 0.5
        assert pg.knn(x, y, 4, batch, batch_y).equal(nearest(x, y, 4, batch, batch_y))
    else:  # Two programs stand for all, which would take minutes.

        def stop_early(kernel, programs, *arguments, **options):
            start(kernel, 2 if kernel is neighbors._search else programs, *arguments, **options)
            if kernel is neighbors._search:
                raise InterruptedError

        monkeypatch.setattr(launch, "launch", stop_early)
        with pytest.raises(InterruptedError):
            pg.knn_graph(x, 4, batch)
    assert 0 < len(opened) < 98 / 5
