import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_csr_tensor

import pointgraph as pg
from tests.reference import close, random_edges, same_with_gradients


def pair(channels=5, **options):
    ours, theirs = (package.TransformerConv(channels, 8, heads=2, **options) for package in (pg, pyg))
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs


@pytest.mark.parametrize("edge_dim", [None, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"concat": False}, {"beta": True}, {"beta": True, "concat": False}, {"root_weight": False, "bias": False}],
    ids=str,
)
@pytest.mark.parametrize("bipartite", [True, False])
def test_results_equal_pygs(options, edge_dim, bipartite, monkeypatch):
    ours, theirs = pair((5, 6) if bipartite else 5, edge_dim=edge_dim, **options)
    monkeypatch.setattr(ours.aggr_module, "reduce", None)  # The fused path never aggregates messages.
    source, target = torch.randn(9, 5, requires_grad=True), torch.randn(7, 6)
    edge_index = random_edges(torch.zeros(9), torch.zeros(7 if bipartite else 9), 30)
    edge_attr = None if edge_dim is None else torch.randn(30, 3, requires_grad=True)
    arguments = (source, target) if bipartite else source, edge_index, edge_attr, True
    (out, (edges, weights)), (expected, (_, expected_weights)) = ours(*arguments), theirs(*arguments)
    inputs = [source] if edge_attr is None else [source, edge_attr]
    assert edges is edge_index
    for actual, wanted in (out, expected), (weights, expected_weights):
        same_with_gradients(actual, wanted, [*inputs, *ours.parameters()], [*inputs, *theirs.parameters()])


@pytest.mark.parametrize("options", [{"flow": "target_to_source"}, {"aggr": "max"}], ids=str)
def test_message_passing_options(options):
    ours, theirs = pair(**options)
    x, edge_index = torch.randn(9, 5), random_edges(torch.zeros(9))
    close(ours(x, edge_index), theirs(x, edge_index))
    close(ours(x, pg.Graph(edge_index, 9)), theirs(x, edge_index))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_hooks_and_sparse_matrices_go_to_the_parent():
    ours, theirs = pair()
    x, edge_index = torch.randn(9, 5), random_edges(torch.zeros(9)).unique(dim=1)
    close(ours(x, to_torch_csr_tensor(edge_index.flip(0), size=(9, 9))), theirs(x, edge_index))
    for conv in ours, theirs:
        conv.register_message_forward_hook(lambda _, __, message: message * 2)
    close(ours(x, edge_index), theirs(x, edge_index))


class Model(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def test_explainer():
    x, edge_index, masks = torch.randn(9, 5), random_edges(torch.zeros(9)), []
    for conv in pair():
        torch.manual_seed(0)
        config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(Model(conv), GNNExplainer(epochs=3), "model", config, edge_mask_type="object")
        masks.append(explainer(x, edge_index).edge_mask)
    assert masks[0].any()
    close(*masks)


def test_inside_gps_conv():
    ours, theirs = (pyg.GPSConv(16, conv) for conv in pair(16))
    ours.load_state_dict(theirs.state_dict())
    x, batch = torch.randn(12, 16), torch.arange(12) // 6
    edge_index = random_edges(batch)
    close(ours(x, edge_index, batch), theirs(x, edge_index, batch))


def test_to_hetero_with_lazy_sizes():
    types = [("a", "to", "b"), ("b", "to", "a")]
    x = {"a": torch.randn(9, 5), "b": torch.randn(4, 3)}
    edges = {kind: random_edges(torch.zeros(len(x[kind[0]])), torch.zeros(len(x[kind[2]]))) for kind in types}
    ours, theirs = (pyg.to_hetero(Model(p.TransformerConv((-1, -1), 8, 2)), (list(x), types)) for p in (pg, pyg))
    ours(x, edges)
    expected = theirs(x, edges)
    ours.load_state_dict(theirs.state_dict())
    for name, out in copy.deepcopy(ours)(x, edges).items():
        close(out, expected[name])


@pytest.mark.parametrize("step", ["update", "message", "aggregate", "propagate"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_an_overridden_step_runs(step, on_instance):
    class Doubled(pg.TransformerConv):
        pass

    ours, (_, theirs) = Doubled(5, 8, heads=2, root_weight=False), pair(root_weight=False)
    ours.load_state_dict(theirs.state_dict())
    x, edge_index = torch.randn(9, 5), random_edges(torch.zeros(9))
    owner = ours if on_instance else Doubled
    original = getattr(owner, step)
    setattr(owner, step, lambda *arguments, **keywords: 2 * original(*arguments, **keywords))
    close(ours(x, edge_index), 2 * theirs(x, edge_index))


@pytest.mark.parametrize(
    "make", [lambda: pyg.Linear(3, 16), lambda: torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh())]
)
def test_a_replaced_edge_linear(make):
    ours, theirs = pair(edge_dim=3)
    ours.lin_edge = theirs.lin_edge = make()
    arguments = torch.randn(9, 5), random_edges(torch.zeros(9)), torch.randn(18, 3, requires_grad=True)
    same_with_gradients(ours(*arguments), theirs(*arguments), [arguments[2], *ours.lin_edge.parameters()])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(layout):
    (ours, theirs), edge_index = pair(bias=False), random_edges(torch.zeros(9))
    x = torch.randn(9, 5).relu().to_sparse(layout=layout)
    close(ours(x, edge_index), theirs(x, edge_index))


def test_torchscript():
    (ours, theirs), x, edge_index = pair(), torch.randn(9, 5), random_edges(torch.zeros(9))
    model = Model(ours)
    close(torch.jit.script(model)(x, edge_index), theirs(x, edge_index))
    close(torch.jit.script(ours)(x, edge_index), theirs(x, edge_index))
    close(model(x, pg.Graph(edge_index, 9)), theirs(x, edge_index))
