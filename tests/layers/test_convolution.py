import multiprocessing
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.export import Dim
from torch_geometric.data import Data

import pointgraph as pg
from pointgraph.geometry.taps import Taps
from pointgraph.layers.convolution import VoxelConv
from pointgraph.ops.convolution import convolve
from tests.accelerator import as_accelerator
from tests.reference import close, gradients, same_with_gradients, saved_bytes
from tests.voxels import dense_convolution, occupied


@pytest.fixture(params=["kernel", "plain", pytest.param("triton", marks=pytest.mark.triton)])
def path(request):
    """Runs a test on the device's own kernels, on the plain definition and on Triton's kernels."""
    if request.param == "triton":
        request.getfixturevalue("triton_kernels")
    with pg.disable_kernels() if request.param == "plain" else nullcontext():
        yield request.param


def expected(conv, x, cells, batch=None):
    return dense_convolution(x, cells, batch, conv.weight, conv.bias)


def check(conv, cells, batch=None, tolerance=2e-5):
    x = torch.randn(len(cells), conv.in_channels, dtype=conv.weight.dtype, requires_grad=True)
    out = conv(x, cells, batch)
    assert out.dtype == x.dtype
    same_with_gradients(out, expected(conv, x, cells, batch), [x, *conv.parameters()], tolerance=tolerance)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "bias"),
    [(32, 32, 3, True), (6, 32, 5, False), (1, 1, 1, True), (7, 3, 7, True), (150, 133, 1, True), (70, 45, 3, False)],
)
def test_equals_dense_convolution(path, inputs, outputs, size, bias):
    check(VoxelConv(inputs, outputs, size, bias), *occupied([40, 0, 1, 30], side=4))


def test_many_voxels_and_wide_layers():
    """Enough of each for several tasks, and for several partial sums of the weight's gradient."""
    check(VoxelConv(3, 5), *occupied([6000, 3000], side=24), tolerance=2e-4)
    check(VoxelConv(290, 261), *occupied([50], side=4))


@pytest.mark.triton
@pytest.mark.parametrize(
    "setting", [{"convolution._LEAST_SHARE": 40, "convolution._LEAST_DEPTH": 20}, {"kernel_map.TALL_FROM": 1}], ids=str
)
def test_partial_sums_and_tall_tiles_on_a_gpu(triton_kernels, setting, monkeypatch):
    for name, value in setting.items():
        monkeypatch.setattr(f"pointgraph.kernels.cuda.{name}", value)
    check(VoxelConv(3, 5), *occupied([100, 31]))


@pytest.mark.triton
def test_a_gpu_skips_the_taps_that_a_tile_lacks(triton_kernels, device, monkeypatch):
    """Shuffled lines along x and along y. Sorted, a tile has the 3 taps of one kind, and at the seam the 5 of both."""
    if device.type == "cuda":
        pytest.skip("only the interpreter's matmuls can be counted")
    from triton.runtime.interpreter import InterpreterBuilder

    line, matmuls, multiply = torch.arange(128)[:, None], [], InterpreterBuilder.create_dot
    cells = torch.cat([line * torch.tensor([1, 0, 0]), line * torch.tensor([0, 1, 0]) + 200])[torch.randperm(256)]
    conv, x, taps = VoxelConv(4, 4), torch.randn(256, 4, requires_grad=True), Taps(cells)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *given: matmuls.append(1) or multiply(*given))
    monkeypatch.delattr("pointgraph.kernels.cuda.convolution.make_schedule")  # `Taps` has sorted once.
    out = conv(x, taps)
    forward = len(matmuls)
    gradients(out, [x, conv.weight])
    assert 4 * 3 <= forward < 4 * 5 and len(matmuls) == 4 * forward  # The weight's gradient takes half a tile a step.


@pytest.mark.triton
def test_taps_from_a_device_that_does_not_sort_them(triton_kernels, device):
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([50, 30]), torch.randn(80, 4, requires_grad=True)
    with pg.disable_kernels():
        taps = Taps(cells, batch)
    costs = []
    for each in taps, taps.to(device):
        with as_accelerator() as cost:
            out = conv(x, each)
        same_with_gradients(out, expected(conv, x, cells, batch), [x, conv.weight])
        costs.append(cost)
    assert costs[0].waits == [] and costs[1].launches == ["_convolve"]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_other_types(path, dtype, tolerance, device):
    if path == "triton" and dtype is torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter cannot multiply bfloat16")
    check(VoxelConv(5, 19).to(dtype), *occupied([20, 9], side=4), tolerance)


def test_autocast(path, device):
    conv, (cells, batch), x = VoxelConv(5, 19), occupied([20, 9], side=4), torch.randn(29, 5, requires_grad=True)
    with torch.autocast(device.type, torch.float16):
        out = conv(x, cells, batch)
    assert out.dtype == torch.float16
    same_with_gradients(out, expected(conv, x, cells, batch), [x, *conv.parameters()], tolerance=4e-3)


def test_strided_operands(path):
    (cells, batch), x = occupied([20, 9], side=4), torch.randn(10, 29, requires_grad=True)
    weight, bias = torch.randn(6, 5, 3, 3, 3, requires_grad=True), torch.randn(12, requires_grad=True)
    views = x.t()[:, ::2], weight.movedim(1, -1), bias[::2]
    out = convolve(views[0], Taps(cells.t().contiguous().t().short(), batch.int()), *views[1:])
    right = dense_convolution(views[0], cells, batch, *views[1:])
    close(out, right)
    for pair in zip(*[torch.autograd.grad(each.sum(), [x, weight, bias]) for each in (out, right)], strict=True):
        close(*pair)


def test_no_voxels(path):
    conv, x = VoxelConv(4, 6), torch.randn(0, 4, requires_grad=True)
    out = conv(x, *occupied([]))
    out.sum().backward()
    assert out.shape == (0, 6) and x.grad.shape == (0, 4) and not conv.weight.grad.any() and not conv.bias.grad.any()


@pytest.mark.parametrize("distance", [50, 2**16, 2**32, 2**61])
def test_far_apart_cells(path, distance):
    """Three islands in each of two clouds convolve as six clouds would."""
    conv, (cells, island), x = VoxelConv(2, 3), occupied([9] * 6, side=3), torch.randn(54, 2)
    far = cells + (island[:, None] % 3 - 1) * torch.tensor([distance, -distance, distance])
    close(conv(x, far, island // 3), expected(conv, x, cells, island))


@pytest.mark.parametrize("size", [3, 5])
def test_no_tap_wraps_around_a_full_box(path, size):
    check(VoxelConv(1, 2, size), *occupied([8, 8], side=2))


def test_a_cloud_is_untouched_by_the_others(path):
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([20, 30], side=4), torch.randn(50, 4)
    own = batch == 0
    out = conv(x.masked_fill(~own[:, None], torch.nan), cells, batch)
    close(out[own], conv(x[own], cells[own]), 1e-6)


def test_the_bits_do_not_depend_on_the_threads():
    conv, taps, x = VoxelConv(8, 8), Taps(*occupied([9000], side=24)), torch.randn(9000, 8, requires_grad=True)
    before, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append([out := conv(x, taps), *gradients(out, [x, conv.weight])])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_second_derivatives():
    taps = Taps(*occupied([5, 2], side=2))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 2), (1, 3, 3, 3, 2), (1,)]]
    assert torch.autograd.gradgradcheck(lambda x, *rest: convolve(x, taps, *rest).sin(), inputs, fast_mode=True)


def test_vmap_over_features():
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([20, 9]), torch.randn(2, 29, 4)
    close(torch.vmap(lambda each: conv(each, cells, batch))(x)[1], expected(conv, x[1], cells, batch))


def test_backward_keeps_no_copy_of_the_input_for_each_tap(path):
    conv, taps, x = VoxelConv(64, 1), Taps(*occupied([64], side=4)), torch.randn(64, 64, requires_grad=True)
    assert saved_bytes(lambda: conv(x, taps)) < 2 * (x.nbytes + conv.weight.nbytes)


def test_prepared_taps_need_no_wait(path):
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([20, 9]), torch.randn(29, 4, requires_grad=True)
    with as_accelerator() as preparing:
        taps = Taps(cells, batch)
    with as_accelerator() as using:
        conv(x, taps).sum().backward()
    assert len(preparing.waits) == 2 and using.waits == []


def test_the_tensors_of_taps_are_copies_and_never_reach_a_kernel():
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([20, 9]), torch.randn(29, 4)
    taps = Taps(cells, batch)
    with torch.profiler.profile() as profile:
        close(conv(x, taps.with_tensors(taps.tensors()).to(x.device)), expected(conv, x, cells, batch))
    assert not any("pointgraph" in event.key for event in profile.key_averages())
    taps.tensors()["table"].fill_(-1)
    close(conv(x, taps), expected(conv, x, cells, batch))


def test_taps_are_built_in_forked_workers():
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    with torch.device("cpu"):
        conv, (cells, batch), x = VoxelConv(2, 3), occupied([5000], side=20), torch.randn(5000, 2)
        right = conv(x, cells, batch)
        options = {"collate_fn": Taps, "num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        (taps,) = torch.utils.data.DataLoader([cells], batch_size=None, **options)
        assert conv(x, taps).equal(right)


def test_repeated_cells_are_refused(path):
    cells = torch.tensor([[4, -1, 2], [0, 0, 0], [4, -1, 2]])
    with pytest.raises(ValueError, match=r"1 of 3 rows repeat another: rows 0 and 2 are both \(4, -1, 2\)"):
        Taps(cells)
    assert Taps(cells, torch.tensor([0, 0, 1])).num_voxels == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda conv, x, cells: VoxelConv(4, 6, 2), "`kernel_size` must be odd"),
        (lambda conv, x, cells: VoxelConv(0, 6), "`in_channels` must be at least 1"),
        (lambda conv, x, cells: conv(x, cells.float()), "`cells` must be a tensor of integers"),
        (lambda conv, x, cells: conv(x, cells[:, :2]), r"`cells` must have shape \(N, 3\)"),
        (lambda conv, x, cells: conv(x, cells + 2**62 + 9), "`cells` must lie between"),
        (lambda conv, x, cells: conv(x, cells, torch.full((9,), -1)), "`batch` must not be negative"),
        (lambda conv, x, cells: conv(x, cells, torch.arange(9) * 2**58), "renumber"),
        (lambda conv, x, cells: conv(x, cells, torch.zeros(8).long()), r"`batch` must have shape \(9,\)"),
        (lambda conv, x, cells: conv(x, Taps(cells), torch.zeros(9).long()), "`batch` cannot go with prepared taps"),
        (lambda conv, x, cells: conv(x, Taps(cells[1:])), r"`x` must have shape \(8, 4\)"),
        (lambda conv, x, cells: conv(x[:, 1:], cells), r"`x` must have shape \(9, 4\)"),
        (lambda conv, x, cells: conv(x.double(), cells), "`x` is torch.float64 but `weight` is torch.float32"),
        (lambda conv, x, cells: conv(x, Taps(cells, kernel_size=5)), "prepared with `kernel_size` 5"),
        (lambda conv, x, cells: conv(x, Taps(cells).to("meta")), "`cells` is on meta"),
        (lambda conv, x, cells: Taps(cells, kernel_size=10_001), "use a smaller `kernel_size`"),
    ],
)
def test_mistakes_get_a_clear_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(VoxelConv(4, 6), torch.randn(9, 4), occupied([9])[0])


class Prepared(torch.nn.Module):
    def __init__(self, conv, taps):
        super().__init__()
        self.conv, self.taps = conv, taps

    def forward(self, x, table):
        return self.conv(x, self.taps.with_tensors({"table": table}))


def export_setting():
    conv, small, large = VoxelConv(4, 6), occupied([20, 9]), occupied([50, 3, 40])
    inputs = [(torch.randn(len(cells), 4), Taps(cells, batch).tensors()["table"]) for cells, batch in (small, large)]
    return Prepared(conv, Taps(*small)).eval(), *inputs, expected(conv, inputs[1][0], *large)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export_runs_at_other_sizes(strict):
    module, small, large, right = export_setting()
    program = torch.export.export(module, small, dynamic_shapes=[{0: Dim.DYNAMIC}] * 2, strict=strict)
    assert "torch.ops.pointgraph" not in program.graph_module.code
    close(program.module()(*large), right)


@pytest.mark.slow
def test_onnx_runs_at_other_sizes():
    runtime = pytest.importorskip("onnxruntime")
    module, small, large, right = export_setting()
    program = torch.onnx.export(module, small, dynamic_shapes=[{0: Dim.DYNAMIC}] * 2, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    feed = {"x": large[0].numpy(force=True), "table": large[1].numpy(force=True)}
    close(torch.as_tensor(session.run(None, feed)[0]), right)


@pytest.mark.parametrize(
    ("is_prepared", "backend"),
    [(False, "aot_eager"), (True, "aot_eager"), pytest.param(False, "inductor", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("path", ["kernel", pytest.param("triton", marks=pytest.mark.triton)], indirect=True)
def test_one_compiled_graph_serves_every_size(is_prepared, backend, path):
    torch.compiler.reset()
    conv = VoxelConv(4, 6)
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend=backend)
    for sizes, stance in ([20, 9], "default"), ([50, 3, 40], "fail_on_recompile"):
        (cells, batch), x = occupied(sizes), torch.randn(sum(sizes), 4, requires_grad=True)
        with torch.compiler.set_stance(stance):
            out = compiled(x, Taps(cells, batch)) if is_prepared else compiled(x, cells, batch)
        right, inputs = expected(conv, x, cells, batch), [x, *conv.parameters()]
        close(out, right)
        for pair in zip(*[torch.autograd.grad(each.sin().sum(), inputs) for each in (out, right)], strict=True):
            close(*pair)


def test_taps_pickle_and_move(device):
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([20, 9]), torch.randn(29, 4)
    taps = pickle.loads(pickle.dumps(Taps(cells, batch).to("cpu"))).to(device)
    close(convolve(x, taps, conv.weight, conv.bias), expected(conv, x, cells, batch))


def test_taps_keep_their_rows_under_a_dtype_and_move_inside_a_data():
    taps = Taps(torch.cartesian_prod(*[torch.arange(8)] * 3))
    for moved in taps.to(torch.bfloat16), Data(taps=taps).to(torch.bfloat16).taps:
        table = moved.tensors()["table"]
        assert table.dtype == torch.int32 and table.equal(taps.tensors()["table"])
    assert Data(taps=taps).to("meta").taps.tensors()["table"].is_meta


@pytest.mark.parametrize("is_compiled", [False, True])
def test_taps_from_inference_mode_can_be_trained_on(path, is_compiled, device):
    torch.compiler.reset()
    conv, (cells, batch), x = VoxelConv(4, 6), occupied([20, 9]), torch.randn(29, 4, requires_grad=True)
    with torch.inference_mode():
        taps = Taps(cells.clone(), batch.clone()).to(device)
    out = (torch.compile(conv, fullgraph=True, backend="aot_eager") if is_compiled else conv)(x, taps)
    right, inputs = expected(conv, x, cells, batch), [x, *conv.parameters()]
    for pair in zip(*[torch.autograd.grad(each.sin().sum(), inputs) for each in (out, right)], strict=True):
        close(*pair)
