import pytest
import torch
from torch.export import Dim

from tests import cases
from tests.reference import DIM, HEADS, close

NAMES = [name for name in cases.STATIC if "prepared" not in name]
QUICK = ("block-dense", "block-edges", "block-masked")
each_case = pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)


class Positional(torch.nn.Module):
    def __init__(self, module, names):
        super().__init__()
        self.module, self.names = module, names

    def forward(self, tensors):
        return self.module(tensors[0], **dict(zip(self.names, tensors[1:], strict=True)))


def setting(name):
    """A module, its inputs at 64 and at 100 points, and the axes that differ between them."""
    (x, keywords), (other_x, other_keywords) = cases.inputs(name, 64), cases.inputs(name, 100)
    small, large = (
        [tensor.clone() for tensor in (a, *b.values())] for a, b in [(x, keywords), (other_x, other_keywords)]
    )
    axes = [
        {axis: Dim.DYNAMIC for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]}
        for a, b in zip(small, large, strict=True)
    ]
    return Positional(cases.build(name), list(keywords)).eval(), small, large, (axes,)


@each_case
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export_runs_at_other_sizes(name, strict):
    module, small, large, axes = setting(name)
    program = torch.export.export(module, (small,), dynamic_shapes=axes, strict=strict)
    assert "torch.ops.pointgraph" not in program.graph_module.code
    close(program.module()(large), module(large))


def test_exported_edge_features_stay_narrow():
    case = cases.make("block-edge_dim")
    program, edges = torch.export.export(case.module, (case.x,), case.keywords), len(case.keywords["edge_attr"])
    shapes = {getattr(node.meta.get("val"), "shape", None) for node in program.graph.nodes}
    assert (edges, 3) in shapes and (edges, HEADS, DIM) not in shapes


@pytest.mark.slow
@each_case
def test_onnx_runs_at_other_sizes(name):
    runtime = pytest.importorskip("onnxruntime")
    module, small, large, axes = setting(name)
    program = torch.onnx.export(module, (small,), dynamic_shapes=axes, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    feed = {each.name: tensor.numpy(force=True) for each, tensor in zip(session.get_inputs(), large, strict=True)}
    close(torch.as_tensor(session.run(None, feed)[0]), module(large))
