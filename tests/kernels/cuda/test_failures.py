"""A kernel that cannot compile or launch hands its call to the plain definition, with one warning."""

import warnings

import pytest
import torch

import pointgraph as pg
from pointgraph.kernels.errors import KernelError
from tests.accelerator import Recorder
from tests.reference import close, gradients, ragged, random_edges
from tests.voxels import occupied

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]


@pytest.fixture
def break_kernels(monkeypatch):
    """Call it with a test of a kernel's full name. It returns the list of launches that failed."""
    from pointgraph.kernels.cuda import launch
    from pointgraph.kernels.operation import Operation

    start, recover, failures = launch.launch, Operation._fill_without_kernel, []

    def forgetful(operation, *arguments):
        monkeypatch.setattr(operation, "_failed", set(operation._failed))  # So that later tests get their kernels.
        recover(operation, *arguments)

    def breaks(is_broken):
        def launch_or_fail(kernel, *arguments, **options):
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"
            if name != "probe._fill" and is_broken(name):
                failures.append(name)
                raise KernelError(f"{name} does not fit")
            start(kernel, *arguments, **options)

        monkeypatch.setattr(launch, "launch", launch_or_fail)
        return failures

    monkeypatch.setattr(Operation, "_fill_without_kernel", forgetful)
    monkeypatch.setattr("pointgraph.runtime.checks._warned", set())
    monkeypatch.setattr("pointgraph.ops.attention.multihead._LEAST_FOR_KERNEL", 0)  # Only a CPU skips small kernels.
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "pointgraph")
        breaks.warnings = lambda: [str(each.message) for each in caught if "pointgraph" in str(each.message)]
        yield breaks


class Everything(torch.nn.Module):
    """Each differentiable kernel, on prepared input."""

    def __init__(self):
        super().__init__()
        _, self.pos, batch = ragged([14, 9])
        cells, _ = occupied([23])
        with pg.disable_kernels():
            self.graph, self.patches = pg.Graph(random_edges(batch), 23), pg.CurvePatches(8)(cells - cells.min())
        self.taps, self.conv = pg.Taps(cells), pg.VoxelConv(16, 16)
        self.local = pg.TransformerBlock(16, 2, pos_encoding="relative")
        self.patch = pg.TransformerBlock(16, 2, pos_encoding="rope")

    def forward(self, x):
        x = self.local(self.conv(x, self.taps), self.graph, pos=self.pos)
        return self.patch(x, self.patches, pos=self.pos)


BREAKAGES = {
    "all": lambda name: True,
    "forward": lambda name: name.endswith("._forward"),
    "backward": lambda name: "backward_by_key" in name or "backward_by_source" in name or "outer" in name,
}


@pytest.mark.parametrize("breakage", BREAKAGES)
@pytest.mark.parametrize("how", ["eager", "under a mode", "compiled"])
def test_layers_go_on_without_their_kernels(breakage, how, break_kernels):
    torch.compiler.reset()
    failures = break_kernels(BREAKAGES[breakage])
    model, x = Everything(), torch.randn(23, 16, requires_grad=True)
    inputs = [x, *model.parameters()]
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    with Recorder() if how == "under a mode" else torch.enable_grad():
        results = [out := run(x), *torch.autograd.grad(out.sin().sum(), inputs)]
    with pg.disable_kernels():
        expected = [out := model(x), *torch.autograd.grad(out.sin().sum(), inputs)]
    for ours, theirs in zip(results, expected, strict=True):
        close(ours, theirs, 1e-4)
    (warning,) = break_kernels.warnings()
    assert len(set(failures)) >= 3 and failures[0] in warning


def test_a_failed_call_keeps_its_dropout_and_its_second_derivative(break_kernels):
    _, pos, batch = ragged([14, 9], shuffle=True)
    x, pattern, results = torch.randn(23, 2, 8, requires_grad=True), pg.Global()(pos, batch), []
    for is_broken in False, True:
        break_kernels(lambda _, is_broken=is_broken: is_broken)
        for p in 0, 0.3:
            torch.manual_seed(1)
            out = pg.functional.attention(x, x, x, pattern, dropout_p=p)
            (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
            results.append(torch.stack([out, *gradients(out, [x]), *gradients(slope, [x])]))
    close(torch.stack(results[2:]), torch.stack(results[:2]), 1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, pos, batch: pg.knn_graph(pos, 3, batch),
        lambda x, pos, batch: pg.fps(pos, batch, 0.5, random_start=False),
        lambda x, pos, batch: pg.curve_order(pos, batch),
        lambda x, pos, batch: pg.CurvePatches(4)((pos * 99).long(), batch).tensors()["key_rows"],
        lambda x, pos, batch: gradients(pg.VoxelPool(0.5, "max")(x.requires_grad_(), pos, batch)[0], [x])[0],
        lambda x, pos, batch: pg.Taps(torch.arange(69).view(23, 3) // 3, batch).tensors()["table"],
    ],
    ids=["search", "sampling", "curves", "patches", "pooling", "taps"],
)
def test_geometry_goes_on_without_its_kernels(call, break_kernels):
    failures, inputs = break_kernels(BREAKAGES["all"]), ragged([14, 9], shuffle=True)
    result = call(*inputs)
    with pg.disable_kernels():
        assert result.equal(call(*inputs))
    assert failures and len(break_kernels.warnings()) == 1


def test_a_convolution_runs_on_taps_that_could_not_be_sorted(break_kernels):
    failures, (cells, batch) = break_kernels(lambda name: name == "kernel_map._list_taps"), occupied([60, 30])
    conv, x = pg.VoxelConv(3, 5), torch.randn(90, 3, requires_grad=True)
    results = [out := conv(x, cells, batch), *gradients(out, [x, conv.weight])]
    with pg.disable_kernels():
        expected = [out := conv(x, cells, batch), *gradients(out, [x, conv.weight])]
    for ours, theirs in zip(results, expected, strict=True):
        close(ours, theirs)
    assert len(failures) == 1
