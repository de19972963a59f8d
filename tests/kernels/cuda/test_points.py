"""Position encodings, pooling, curves and sampling, against their plain definitions."""

import pytest
import torch

import pointgraph as pg
from tests.reference import close, ragged, random_edges, same_with_gradients

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]
TYPES = [(torch.float32, 2e-5), (torch.float64, 1e-9), (torch.float16, 4e-3)]


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(("heads", "size"), [(2, 16), (3, 2), (1, 24)])
def test_rotary_positions(dtype, tolerance, heads, size):
    packed, encoding = torch.randn(70, 2, heads, size, dtype=dtype, requires_grad=True), pg.RotaryEncoding(0.3)
    pos = torch.rand(70, 3, dtype=torch.float64) + 1e4
    with pg.disable_kernels():
        expected = torch.stack(encoding(*packed.double().unbind(1), pos))
    same_with_gradients(torch.stack(encoding(*packed.unbind(1), pos)), expected, [packed], tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize("dims", [2, 3])
def test_relative_positions(dtype, tolerance, dims):
    pos, edge_index = torch.rand(70, dims, dtype=torch.float64) + 6e6, random_edges(torch.zeros(70))
    lifted = torch.cat([(pos[edge_index[0]] - pos[edge_index[1]]) / 0.3, torch.ones(140, 1)], dim=1)
    unit = lifted / lifted.norm(dim=1, keepdim=True)
    close(
        pg.RelativeEncoding(8, 0.3, dims)(pos, edge_index, dtype).features, torch.cat([unit, unit**2], dim=1), tolerance
    )


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(("width", "origin"), [(5, None), (130, 0.1)])
def test_pooling(reduce, dtype, tolerance, width, origin):
    x, pos, batch = ragged([40, 0, 9], shuffle=True, dim=width)
    x, pool = (x * 4).round().to(dtype).requires_grad_(), pg.VoxelPool(0.6, reduce, origin=origin)  # With ties.
    with pg.disable_kernels():
        expected = pool(x.double(), pos, batch)
    pooled = pool(x, pos, batch)
    assert pooled.inverse.equal(expected.inverse) and pooled.batch.equal(expected.batch)
    close(pooled.pos, expected.pos)
    same_with_gradients(pooled.x, expected.x, [x], tolerance=tolerance)


def test_a_maximum_keeps_nan_and_infinity():
    x, pos = torch.tensor([[1.0], [torch.nan], [5], [-torch.inf]]), torch.tensor([0.0, 0, 0, 2])
    assert str(pg.VoxelPool(1.0)(x, pos).x.flatten().tolist()) == "[nan, -inf]"


@pytest.mark.parametrize("order", ["hilbert", "z", "hilbert-trans", "z-trans"])
@pytest.mark.parametrize("dims", [1, 2, 3, 6])
def test_curves(order, dims):
    _, _, batch = ragged([0, 300, 1, 0, 33, 2], shuffle=True)
    pos = (torch.rand(336, dims, dtype=torch.float64) * 40).round() / 100 + 6e6
    with pg.disable_kernels():
        expected = pg.curve_order(pos, batch, order), pg.curve_order(pos, order=order)
    assert pg.curve_order(pos, batch, order).equal(expected[0]) and pg.curve_order(pos, order=order).equal(expected[1])


def test_the_curve_of_a_cloud_that_several_programs_share():
    pos = torch.randn(5000, 3)
    with pg.disable_kernels():
        expected = pg.curve_order(pos)
    assert pg.curve_order(pos).equal(expected)


@pytest.mark.parametrize(("sizes", "dims"), [([300, 0, 1, 33], 3), ([9, 5], 1), ([8200], 3), ([20], 9)])
@pytest.mark.parametrize("on_grid", [True, False])
def test_farthest_points(sizes, dims, on_grid):
    _, _, batch = ragged(sizes, shuffle=True)
    pos, samples = torch.rand(len(batch), dims), []
    for switch in pg.disable_kernels, torch.no_grad:
        torch.manual_seed(1)
        with switch():
            samples.append(pg.fps(pos.round() if on_grid else pos, batch, num_samples=20))
    assert samples[0].equal(samples[1])


def test_patches_and_interpolation():
    (x, pos, batch), patches = ragged([12, 7]), pg.PatchEmbedding(16, 8, 3, 4).eval()
    outs = []
    for switch in torch.enable_grad, pg.disable_kernels:
        with switch():
            pooled = patches(x.requires_grad_(), pos, batch)
            outs.append(pg.knn_interpolate(pooled.x, pooled.pos, pos, pooled.batch, batch))
    same_with_gradients(*outs, [x])
