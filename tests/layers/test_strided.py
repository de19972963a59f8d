"""`StridedVoxelConv` and `InverseVoxelConv`, against dense convolutions in float64 and against spconv."""

import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import pointgraph as pg
from pointgraph.geometry.strides import StridedTaps
from pointgraph.layers import InverseVoxelConv, StridedVoxelConv
from tests.reference import close, gradients, same_with_gradients, saved_bytes
from tests.voxels import occupied

each_path = pytest.mark.parametrize("path", [nullcontext, pg.disable_kernels], ids=["kernel", "plain"])


def dense(layer, x, cells, batch):
    """The layer on a dense grid, and the coarser voxels' cloud ids and cells."""
    stride, weight, bias = layer.stride, layer.weight.double(), layer.bias.double()
    coarse = torch.cat([batch[:, None], cells // stride], dim=1).unique(dim=0)
    low = coarse[:, 1:].amin(0)
    small, large = (coarse[:, 0], *(coarse[:, 1:] - low).t()), (batch, *(cells - low * stride).t())
    sides, is_down = coarse[:, 1:].amax(0) - low + 1, isinstance(layer, StridedVoxelConv)
    grid = x.new_zeros(batch.max() + 1, *(sides * stride if is_down else sides), x.shape[1]).double()
    grid = grid.index_put(large if is_down else small, x.double()).movedim(-1, 1)
    if is_down:
        return F.conv3d(grid, weight.movedim(-1, 1), bias, stride).movedim(1, -1)[small], coarse
    return F.conv_transpose3d(grid, weight.movedim(-1, 0), bias, stride).movedim(1, -1)[large], coarse


def round_trip(inputs=3, stride=2, dtype=torch.float32):
    down, up = StridedVoxelConv(inputs, 4, stride).to(dtype), InverseVoxelConv(4, 2, stride).to(dtype)
    return lambda x, *places: up(down(x, *places).x, *places), [*down.parameters(), *up.parameters()]


@each_path
@pytest.mark.parametrize(
    ("sizes", "side", "stride", "inputs", "outputs"),
    [([90, 0, 30, 1], 7, 2, 5, 37), ([400, 50], 12, 5, 6, 16), ([4000], 24, 3, 33, 4), ([20], 4, 1, 1, 1)],
)
def test_both_equal_a_dense_convolution(path, sizes, side, stride, inputs, outputs):
    cells, batch = occupied(sizes, side)
    down, up = StridedVoxelConv(inputs, outputs, stride), InverseVoxelConv(inputs, outputs, stride)
    x = torch.randn(len(cells), inputs, requires_grad=True)
    with path():
        pooled, (expected, coarse) = down(x, cells, batch), dense(down, x, cells, batch)
        same_with_gradients(pooled.x, expected, [x, *down.parameters()], tolerance=1e-4)
        assert pooled.batch.equal(coarse[:, 0]) and pooled.pos.equal(coarse[:, 1:])
        assert pooled.unpool(pooled.pos).equal(cells // stride) and pooled.unpool(pooled.batch).equal(batch)
        x = torch.randn(len(coarse), inputs, requires_grad=True)
        same_with_gradients(up(x, cells, batch), dense(up, x, cells, batch)[0], [x, *up.parameters()], tolerance=1e-4)


@pytest.mark.parametrize("stride", [2, 3])
def test_they_load_the_weights_of_spconv(stride, device, request):
    spconv = pytest.importorskip("spconv.pytorch")
    if device.type != "cpu":
        pytest.skip("this build of spconv is for CPUs")
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # Its results on more are unreliable.
    their_down = spconv.SparseConv3d(3, 8, stride, stride, indice_key="down")
    their_up = spconv.SparseInverseConv3d(8, 5, stride, indice_key="down")
    down, up = StridedVoxelConv(3, 8, stride), InverseVoxelConv(8, 5, stride)
    down.load_state_dict(their_down.state_dict())
    up.load_state_dict(their_up.state_dict())
    (cells, batch), x = occupied([80, 30]), torch.randn(110, 3)
    cells = cells + 3
    theirs = their_down(spconv.SparseConvTensor(x, torch.cat([batch[:, None], cells], 1).int(), [6] * 3, 2))
    pooled = down(x, cells, batch)
    close(pooled.x[theirs.indices.unique(dim=0, return_inverse=True)[1]], theirs.features)
    close(up(pooled.x, cells, batch), their_up(theirs).features)


@each_path
def test_second_derivatives(path):
    (convolve, _), places = round_trip(dtype=torch.float64), occupied([6, 3], 3)
    x = torch.randn(9, 3, dtype=torch.float64, requires_grad=True)
    with path():
        assert torch.autograd.gradgradcheck(lambda x: convolve(x, *places).square(), x)


@each_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(path, dtype, device):
    (convolve, weights), places, x = round_trip(), occupied([80, 30]), torch.randn(110, 3)
    with path(), torch.autocast(device.type, dtype):
        out = convolve(x, *places)
    assert out.dtype == dtype
    close(out, expected := convolve(x, *places), 2e-2)
    for ours, exact in zip(gradients(out, weights), gradients(expected, weights), strict=True):
        assert ours.dtype == torch.float32 and (ours - exact).norm() < 3e-2 * exact.norm()


@each_path
def test_no_voxels(path):
    (convolve, weights), x = round_trip(), torch.randn(0, 3, requires_grad=True)
    with path():
        out = convolve(x, *occupied([]))
        assert out.shape == (0, 2) and not any(grad.any() for grad in gradients(out, [x, *weights]))


@each_path
def test_a_cloud_of_nan_stays_apart(path):
    (convolve, _), (cells, batch), x = round_trip(), occupied([80, 30]), torch.randn(110, 3)
    with path():
        spoilt = convolve(x.masked_fill(batch[:, None] == 0, torch.nan), cells, batch)
        close(spoilt[batch == 1], convolve(x[batch == 1], cells[batch == 1]))


@pytest.mark.parametrize("far", [2**22, 2**61])
def test_cells_may_lie_far_apart(far):
    (convolve, _), (cells, batch), x = round_trip(stride=4), occupied([80, 30]), torch.randn(110, 3)
    close(convolve(x, cells + far * batch[:, None]), convolve(x, cells, batch))


@each_path
def test_empty_cells_cost_nothing(path):
    cells, x = torch.arange(6000).view(2000, 3) * 5, torch.randn(2000, 16, requires_grad=True)
    for layer in StridedVoxelConv(16, 16, 5), InverseVoxelConv(16, 16, 5):
        with path(), FlopCounterMode(display=False) as counter:
            layer(x, cells)
        assert 1 <= counter.get_total_flops() / (2 * 2000 * 16 * 16) < 2
        with path():
            assert saved_bytes(lambda layer=layer: layer(x, cells)) < 4 * x.nbytes + 6 * layer.weight.nbytes


def test_prepared_taps_are_safe_to_keep():
    (convolve, weights), (cells, batch), x = round_trip(), occupied([80, 30]), torch.randn(110, 3)
    with torch.inference_mode():
        taps = StridedTaps(cells, batch)
    for indices in *StridedVoxelConv(3, 1, 2)(x, taps)[1:], *taps.tensors().values():
        indices.fill_(10**9)
    for each in taps, pickle.loads(pickle.dumps(taps)), taps.with_tensors(taps.tensors()):
        same_with_gradients(convolve(x, each), convolve(x, cells, batch), weights)


def test_prepared_taps_need_no_values():
    """A meta tensor has none, so any host sync would raise."""
    taps, x = StridedTaps(*occupied([80, 30])).to("meta"), torch.randn(110, 3, device="meta")
    with torch.device("meta"):
        convolve, _ = round_trip()
    out = convolve(x, taps)
    out.sum().backward()
    assert out.shape == (110, 2)


@pytest.mark.slow
def test_they_compile_as_one_graph_with_their_taps():
    convolve, weights = round_trip()
    compiled = torch.compile(convolve, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [80, 30], [50, 9, 14]:
        x, places = torch.randn(sum(sizes), 3), occupied(sizes)
        out, expected = compiled(x, *places), convolve(x, *places)
        close(out, expected)
        torch.testing.assert_close(*[torch.autograd.grad(each.square().sum(), weights) for each in (out, expected)])


def test_mistakes_get_clear_errors():
    down, up, (cells, batch) = StridedVoxelConv(3, 4, 2), InverseVoxelConv(3, 4, 2), occupied([80, 30])
    x = torch.randn(110, 3)
    for call, error, message in [
        (lambda: down(x, cells), ValueError, "unique within a cloud"),
        (lambda: down(x, cells.float(), batch), TypeError, "tensor of integers"),
        (lambda: down(x, cells[:, :2], batch), ValueError, r"shape \(N, 3\)"),
        (lambda: down(x, cells, -batch), ValueError, "must not be negative"),
        (lambda: down(x[1:], cells, batch), ValueError, r"\(110, 3\), a row for each cell"),
        (lambda: up(x, cells, batch), ValueError, "a row for each coarser voxel"),
        (lambda: down(x.double(), cells, batch), TypeError, "float64 but `weight`"),
        (lambda: down(x, StridedTaps(cells, batch, 3)), ValueError, "prepared with `stride` 3"),
        (lambda: down(x, StridedTaps(cells, batch), batch), ValueError, "cannot go with prepared"),
        (lambda: StridedVoxelConv(3, 4, 0), ValueError, "`stride`"),
    ]:
        with pytest.raises(error, match=message):
            call()
