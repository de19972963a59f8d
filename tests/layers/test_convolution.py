import pickle
from contextlib import nullcontext

import pytest
import torch
from torch.export import Dim

import pointgraph as pg
from pointgraph.geometry.taps import Taps
from pointgraph.layers.convolution import VoxelConv
from pointgraph.ops.convolution import convolve
from tests.reference import close, same_with_gradients
from tests.voxels import dense_convolution, occupied

each_path = pytest.mark.parametrize("path", [nullcontext, pg.disable_kernels], ids=["kernel", "plain"])


def expected(conv, x, cells, batch=None):
    return dense_convolution(x, cells, batch, conv.weight, conv.bias)


@each_path
@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "bias"),
    [(32, 32, 3, True), (6, 32, 5, False), (1, 1, 1, True), (7, 3, 7, True), (150, 83, 3, True), (48, 48, 3, False)],
)
def test_equals_dense_convolution(path, inputs, outputs, size, bias):
    conv, (cells, batch) = VoxelConv(inputs, outputs, size, bias), occupied([90, 0, 1, 40])
    x = torch.randn(len(cells), inputs, requires_grad=True)
    with path():
        out = conv(x, cells, batch)
    same_with_gradients(out, expected(conv, x, cells, batch), [x, *conv.parameters()])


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


@pytest.mark.parametrize("is_prepared", [False, True])
def test_one_compiled_graph_serves_every_size(is_prepared):
    torch.compiler.reset()
    conv = VoxelConv(4, 6)
    compiled = torch.compile(conv, fullgraph=True, dynamic=True, backend="aot_eager")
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
