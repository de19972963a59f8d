import pytest
import torch

import pointgraph as pg
from tests import cases
from tests.reference import close

QUICK = ("block-edges", "block-prepared", "block-masked", "decoder-edges", "block-knn", "block-ragged")


def marked(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def agrees_at_each_size(name, compiled, module, later_stance="fail_on_recompile"):
    # No size may equal another by chance, which the compiler would take for a rule.
    for size in 43, 64, 101:
        x, keywords = cases.inputs(name, size)
        inputs = [x.requires_grad_(), *module.parameters()]
        with torch.compiler.set_stance("default" if size == 43 else later_stance):
            out, expected = compiled(x, **keywords), module(x, **keywords)
        upstream = torch.randn_like(out)
        grads = (torch.autograd.grad(each, inputs, upstream) for each in (out, expected))
        for ours, theirs in [(out, expected), *zip(*grads, strict=True)]:
            close(ours, theirs, 2e-4)


@pytest.mark.parametrize("name", marked(cases.STATIC))
def test_one_graph_serves_every_size(name):
    module = cases.build(name)
    agrees_at_each_size(name, torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"), module)


@pytest.mark.parametrize("name", marked(cases.DYNAMIC))
def test_data_ragged_batches_and_neighborhoods(name):
    module = cases.build(name)
    agrees_at_each_size(name, torch.compile(module, dynamic=True, backend="aot_eager"), module, "default")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["block-edges", "block-relative", "block-edge_dim", "decoder_layer-masked"])
def test_the_default_compiler(name):
    module = cases.build(name)
    agrees_at_each_size(name, torch.compile(module, fullgraph=True, dynamic=True), module)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["block-edges", "block-prepared", "block-dense"])
def test_dropout_and_drop_path_stay_in_one_graph(name):
    case = cases.make(name, p=0.3)
    compiled = torch.compile(case.module, fullgraph=True, dynamic=True, backend="aot_eager")
    assert not case(compiled).equal(case(compiled))
    case.module.eval()
    close(case(compiled), case())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["block-masked", "block-relative", "block-rope", "decoder_layer-dense", "conv-edges"])
@pytest.mark.parametrize("switch", [torch.enable_grad, pg.disable_kernels])
def test_one_graph_under_a_default_device(name, switch, device):
    case = cases.make(name)
    with torch.device(device), switch():
        close(case(torch.compile(case.module, fullgraph=True, dynamic=True, backend="aot_eager")), case(), 2e-4)


def test_a_compiled_layer_still_checks_edges():
    case = cases.make("block-edges")
    compiled = torch.compile(case.module, fullgraph=True, dynamic=True, backend="aot_eager")
    with pytest.raises(IndexError, match="out of range"):
        compiled(case.x, case.keywords["edge_index"] + 1000)


@pytest.mark.parametrize(
    ("name", "operator"),
    [("block-edges", "graph_attention"), ("block-masked", "group_attention"), ("block-dense", "mlp")],
)
def test_a_compiled_layer_runs_the_kernels(name, operator):
    case, graphs = cases.make(name), []
    case(torch.compile(case.module, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph))
    assert f"pointgraph.{operator}" in graphs[0]
