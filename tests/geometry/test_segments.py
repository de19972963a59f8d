import contextlib

import pytest
import torch

import pointgraph as pg
from pointgraph.geometry import segments
from pointgraph.kernels.operands import Layout
from tests.reference import close, nearest, ragged, same_with_gradients

pytestmark = pytest.mark.usefixtures("with_and_without_kernels")


@pytest.fixture(params=[contextlib.nullcontext, pg.disable_kernels], ids=["kernels", "plain"])
def with_and_without_kernels(request):
    with request.param():
        yield


def reduced(values, index, count, reduce):
    ascending, order = index.sort(stable=True)
    layout = Layout(segments.sorted_layout(ascending, count).ptr, None if ascending.equal(index) else order)
    return segments.reduce_segments(values, index, count, reduce, layout)


@pytest.mark.parametrize(("reduce", "expected"), [("max", [3, 0, -1]), ("mean", [2, 0, -1.5]), ("sum", [4, 0, -3])])
def test_reductions(reduce, expected):
    values, index = torch.tensor([[1.0], [-1], [3], [-2]]), torch.tensor([0, 2, 0, 2])
    assert reduced(values, index, 3, reduce)[:, 0].tolist() == expected
    assert segments.reduce_segments(values, index, 3, reduce)[:, 0].tolist() == expected
    assert reduced(values[:0], index[:0], 2, reduce).tolist() == [[0], [0]]


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 2e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)],
)
def test_strided_values_equal_a_loop(reduce, dtype, tolerance):
    values, index = torch.randn(37, 4000).to(dtype).t().requires_grad_(), torch.randint(50, (4000,))
    one_group = {
        "max": lambda rows: rows.max(0).values,
        "mean": lambda rows: rows.mean(0),
        "sum": lambda rows: rows.sum(0),
    }
    expected = torch.stack([one_group[reduce](values[index == group].double()) for group in range(50)])
    out = reduced(values, index, 50, reduce)
    assert out.dtype == dtype
    same_with_gradients(out, expected, [values], tolerance=tolerance)


def test_values_for_other_rows_are_refused():
    with pytest.raises(ValueError, match="a row for each of 3 points"):
        reduced(torch.zeros(2, 1), torch.tensor([0, 1, 1]), 2, "max")


@pytest.mark.parametrize("width", [1, 40])
def test_max_keeps_nan_and_infinity_and_gives_ties_to_the_first(width):
    nan, inf, largest = torch.nan, torch.inf, torch.finfo(torch.float32).max
    column = torch.tensor([inf, nan, nan, 1, -inf, -inf, 2, 2, largest, inf, -inf, -largest])
    values = column[:, None].repeat(1, width).requires_grad_()
    out = reduced(values, torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]), 5, "max")[:, 0]
    assert out[0].isnan() and out[1:].tolist() == [-inf, 2, inf, -largest]
    assert torch.autograd.grad(out.sum(), values)[0][:, 0].nonzero()[:, 0].tolist() == [1, 4, 6, 9, 11]


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_second_derivatives(reduce):
    x, pos, batch = ragged([12, 7], dtype=torch.float64, dim=3)
    pool = pg.VoxelPool(0.5, reduce)
    assert torch.autograd.gradgradcheck(lambda x: pool(x.sin(), pos, batch).x ** 3, x.requires_grad_())


def test_knn_interpolate():
    (x, pos_x, batch_x), (_, pos_y, batch_y) = ragged([9, 0, 2], True), ragged([4, 2, 3], True)
    x.requires_grad_()
    target, source = nearest(pos_x, pos_y, 3, batch_x, batch_y)
    weights = torch.zeros(9, 11).double()
    weights[target, source] = (pos_x[source] - pos_y[target]).double().norm(dim=1) ** -2
    expected = torch.nn.functional.normalize(weights, p=1) @ x.double()
    same_with_gradients(pg.knn_interpolate(x, pos_x, pos_y, batch_x, batch_y), expected, [x])
    close(pg.knn_interpolate(x, pos_x.double() + 6e6, pos_y.double() + 6e6, batch_x, batch_y), expected)
    close(pg.knn_interpolate(x, pos_x, pos_x, batch_x, batch_x), x)
