"""Every kernel is an operator that torch's tools see."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import pointgraph as pg
from pointgraph.geometry import StridedTaps
from pointgraph.geometry.voxels import voxelize
from pointgraph.kernels import read_modes
from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.operands import Epilogue, Linears
from pointgraph.layers import InverseVoxelConv, StridedVoxelConv
from pointgraph.ops.epilogue import run_epilogue
from pointgraph.ops.projection import project
from tests import cases
from tests.reference import DIM, close, gradients, ragged, same_with_gradients
from tests.voxels import occupied

ONLY_ON_GPUS = "turns", "epilogue", "epilogue_backward", "unpool", "unpool_backward"
NAMES = sorted(name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("pointgraph::"))


class Calls(TorchDispatchMode):
    """The calls of our operators, and the kernels that ran outside one."""

    def __init__(self):
        super().__init__()
        self.calls, self.depth = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "pointgraph":
            self.calls.setdefault(function.overloadpacket.__name__, []).append((arguments, keywords or {}))
        self.depth += 1
        try:
            return function(*arguments, **keywords or {})
        finally:
            self.depth -= 1


def use_everything():
    for name in "block-relative", "block-rope", "block-masked", "block-window", "block-ragged", "unet-ragged":
        cases.make(name, p=0.2)().sum().backward()
    x, pos, batch = ragged([9, 5], shuffle=True)
    pg.fps(pos, batch)
    pg.VoxelConv(DIM, 5)(x.requires_grad_(), *occupied([9, 5])).sum().backward()
    taps = StridedTaps(*occupied([9, 5]))
    InverseVoxelConv(5, 3, 2)(StridedVoxelConv(DIM, 5, 2)(x, taps).x, taps).sum().backward()
    weight, modes = torch.randn(DIM, DIM), read_modes(x)
    (hidden,) = project(x.requires_grad_(), Linears(weight), modes)
    mlp = Linears(weight, activation="gelu", hidden_dropout_p=0.1, out_weight=weight)
    project(hidden, mlp, modes)[0].sum().backward()


def test_no_kernel_runs_outside_an_operator(monkeypatch, device):
    use_everything()
    depths, bind = [], Kernel._bind
    with Calls() as mode:
        monkeypatch.setattr(Kernel, "_bind", lambda *given: depths.append(mode.depth) or bind(*given))
        use_everything()
    assert all(depths) and (depths or device.type != "cpu")


def checked_operators():
    for name in NAMES:
        if name not in ("offset_features_backward", "turns_backward"):  # Their gradients are the plain ones.
            yield pytest.param(name, marks=[pytest.mark.triton] * (name in ONLY_ON_GPUS))


@pytest.mark.parametrize("name", list(checked_operators()))
def test_opcheck(name, request):
    with Calls() as mode:
        if request.node.get_closest_marker("triton"):  # Only GPUs have these kernels.
            request.getfixturevalue("triton_kernels")
            x, pos, _ = ragged([9])
            pg.RotaryEncoding()(*[x.view(9, 2, 8)] * 2, pos)
            scale = torch.randn(DIM, requires_grad=True)
            normed = run_epilogue(Epilogue(x.requires_grad_(), x.dtype, eps=1e-5, scale=scale), read_modes(x))
            voxels = voxelize(pos, 0.5)
            voxels.unpool(normed[: len(voxels.first)]).sum().backward()
        else:
            use_everything()
    _, _, batch = ragged([3, 4], shuffle=True)
    for arguments, keywords in mode.calls.get(name, [((batch, None, "batch"), {})])[: 4 if "segments" in name else 2]:
        trains = not name.endswith("backward")
        arguments = tree_map_only(
            torch.Tensor, lambda t, trains=trains: t.detach().requires_grad_(trains and t.requires_grad), arguments
        )
        results = torch.library.opcheck(getattr(torch.ops.pointgraph, name).default, arguments, keywords)
        assert set(results.values()) == {"SUCCESS"}


TRACED = ["block-dense", "block-masked", "block-edges", "block-relative", "block-rope", "block-ragged", "decoder-dense"]


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.parametrize("records_gradients", [False, True])
def test_make_fx_replays_on_other_values(name, records_gradients):
    case, (x, keywords) = cases.make(name), cases.inputs(name)
    if "batch" in keywords and "edge_index" not in keywords:
        keywords["batch"] = torch.randint(4, keywords["batch"].shape)
    with torch.set_grad_enabled(records_gradients):
        program = make_fx(lambda x, keywords: case.module(x, **keywords))(case.x, case.keywords)
    assert "pointgraph" in program.code or not x.is_cpu  # A GPU leaves dense input to torch.
    same_with_gradients(program(x.requires_grad_(), keywords), case.module(x, **keywords), [x])


@pytest.mark.parametrize("name", ["block-dense", "block-masked", "block-edges", "block-rope", "decoder-dense"])
def test_fake_tensors_with_backward(name):
    case = cases.make(name)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        x, keywords = tree_map_only(torch.Tensor, mode.from_tensor, (case.x, case.keywords))
        assert gradients(case.module(x, **keywords), [x])[0].shape == x.shape


@pytest.mark.parametrize("neighborhood", [pg.KNN(4), pg.Radius(0.4), pg.Window(8), None], ids=str)
def test_export_with_a_search_inside(neighborhood):
    block, (x, pos, batch) = cases.block(neighborhood=neighborhood, pos_encoding="rope"), ragged([20, 30])
    program = torch.export.export(block, (x,), {"pos": pos, "batch": batch}).module()
    x, pos, batch = ragged([5, 40, 5], shuffle=True)
    close(program(x, pos=pos, batch=batch), block(x, pos=pos, batch=batch))


def test_geometry_traces():
    def everything(x, pos, batch):
        centres = pg.fps(pos, batch, random_start=False)
        pairs = pg.knn(pos, pos[centres], 3, batch, batch[centres])
        return pairs, pg.curve_order(pos, batch), pg.VoxelPool(0.3)(x, pos, batch).x

    program, given = make_fx(everything, tracing_mode="symbolic")(*ragged([20, 30])), ragged([7, 9, 12], shuffle=True)
    assert all(map(torch.equal, program(*given), everything(*given)))


def test_the_profiler_names_the_kernels():
    case = cases.make("block-knn")
    with torch.profiler.profile() as profile:
        case().sum().backward()
    names = {event.key.removeprefix("pointgraph::") for event in profile.key_averages()}
    assert names >= {"search", "prepare_edges", "linear", "graph_attention", "graph_attention_backward", "mlp_backward"}


@pytest.mark.parametrize(("name", "pairs"), [("block-edges", 37), ("block-dense", 3 * 49), ("block-ragged", 49 + 121)])
def test_the_flop_counter(name, pairs, device):
    if name == "block-dense" and device.type != "cpu":
        pytest.skip("torch's own attention counts its backward in another way")
    case = cases.make(name)
    with FlopCounterMode(display=False) as forward:
        case()
    with FlopCounterMode(display=False) as both:
        case().sum().backward()
    assert forward.get_total_flops() == 24 * DIM * case.x.numel() + 4 * DIM * pairs == both.get_total_flops() / 3
