import pytest
import torch
import torch_geometric.typing

import pointgraph as pg
from pointgraph.ops import segments
from tests.reference import close, nearest, ragged, same_with_gradients


@pytest.fixture(params=["torch", pytest.param("torch_scatter", marks=pytest.mark.cluster)])
def library(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", False)
    else:
        assert torch_geometric.typing.WITH_TORCH_SCATTER


@pytest.mark.parametrize(("reduce", "expected"), [("max", [3, 0, -1]), ("mean", [2, 0, -1.5]), ("sum", [4, 0, -3])])
def test_reductions(library, reduce, expected):
    values, index = torch.tensor([[1.0], [-1], [3], [-2]]), torch.tensor([0, 2, 0, 2])
    assert segments.reduce_segments(values, index, 3, reduce)[:, 0].tolist() == expected


def test_max_keeps_nan_and_infinity_and_gives_ties_to_the_first(library):
    values = torch.tensor([[1.0], [torch.nan], [-torch.inf], [2], [2]], requires_grad=True)
    out = segments.reduce_segments(values, torch.tensor([0, 0, 1, 2, 2]), 3, "max")[:, 0]
    assert out[0].isnan() and out[1:].tolist() == [-torch.inf, 2]
    assert torch.autograd.grad(out[2], values)[0][:, 0].tolist() == [0, 0, 0, 1, 0]


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_second_derivatives(library, reduce):
    x, pos, batch = ragged([12, 7], dtype=torch.float64, dim=3)
    pool = pg.VoxelPool(0.5, reduce)
    assert torch.autograd.gradgradcheck(lambda x: pool(x.sin(), pos, batch).x ** 3, x.requires_grad_())


def test_knn_interpolate(library):
    (x, pos_x, batch_x), (_, pos_y, batch_y) = ragged([9, 0, 2], True), ragged([4, 2, 3], True)
    x.requires_grad_()
    target, source = nearest(pos_x, pos_y, 3, batch_x, batch_y)
    weights = torch.zeros(9, 11).double()
    weights[target, source] = (pos_x[source] - pos_y[target]).double().norm(dim=1) ** -2
    expected = torch.nn.functional.normalize(weights, p=1) @ x.double()
    same_with_gradients(pg.knn_interpolate(x, pos_x, pos_y, batch_x, batch_y), expected, [x])
    close(pg.knn_interpolate(x, pos_x.double() + 6e6, pos_y.double() + 6e6, batch_x, batch_y), expected)
    close(pg.knn_interpolate(x, pos_x, pos_x, batch_x, batch_x), x)
