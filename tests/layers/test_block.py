from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_batch

import pointgraph as pg
from tests import cases, reference
from tests.reference import DIM, HEADS, all_pairs, close, ragged, random_edges, same_with_gradients


@pytest.mark.parametrize(
    ("act", "options", "function"),
    [
        ("elu", {"alpha": 0.5}, partial(F.elu, alpha=0.5)),
        (nn.ELU, {"alpha": 0.5}, partial(F.elu, alpha=0.5)),
        (F.elu, {"alpha": 0.5}, partial(F.elu, alpha=0.5)),
        (nn.Tanh(), None, torch.tanh),
        (torch.tanh, None, torch.tanh),
        (lambda x: x * x, None, torch.square),
        ("swish", None, F.silu),
        (None, None, torch.clone),
    ],
)
def test_activation_forms(act, options, function):
    x = torch.randn(50)
    close(cases.block(act=act, act_kwargs=options).mlp.act(x), function(x))
    close(pg.TransformerEncoderLayer(DIM, HEADS, 8, 0.0, act=act, act_kwargs=options).activation(x), function(x))


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "layer_norm", "norm_kwargs": {"eps": 0.1}},
        {"norm": nn.LayerNorm, "norm_kwargs": {"eps": 0.1}},
        {"norm": nn.LayerNorm(DIM, 0.1)},
        {"norm": partial(nn.LayerNorm, eps=0.1)},
        {"norm": lambda dim: nn.LayerNorm(dim, 0.1)},
    ],
)
def test_layer_norm_forms_are_per_token(options):
    block, x = cases.block(**options).to(torch.empty(0).device), torch.randn(2, 5, DIM)
    assert block.norm1.eps == 0.1 and len({id(block.norm1), id(block.norm2), id(options["norm"])}) == 3
    close(block(x).flatten(0, 1), reference.block(block, x.flatten(0, 1), all_pairs(torch.arange(10) // 5)))


@pytest.mark.parametrize(("norm", "function"), [(None, torch.clone), (lambda x: x.tanh(), torch.tanh)])
def test_no_norm_or_a_function(norm, function):
    block, x = cases.block(norm=norm), torch.randn(5, DIM)
    middle = x + block.attn(function(x))
    close(block(x), middle + block.mlp(function(middle)))


@pytest.mark.parametrize("norm", ["graph_norm", "instance_norm", "batch_norm", pyg.LayerNorm])
def test_pooling_norms_get_the_clouds_and_no_padding(norm):
    block, (x, _, batch) = cases.block(norm=norm), ragged([4, 9, 6])
    dense, real = to_dense_batch(x, batch, 1e3)
    out = block(x, batch=batch)
    close(block(dense, key_padding_mask=~real)[real], out)
    if norm != "batch_norm":
        close(out, torch.cat([block(x[batch == cloud]) for cloud in range(3)]))
        close(block(dense[:, :4]), torch.stack([block(sample) for sample in dense[:, :4]]))
    assert block(x[:0], batch=batch[:0]).shape == (0, DIM)


def test_qk_scale_zero_averages():
    _, weights = pg.Attention(DIM, HEADS, qk_scale=0)(torch.randn(4, DIM), return_attention_weights=True)
    close(weights, torch.full((1, HEADS, 4, 4), 0.25))


@pytest.mark.parametrize("form", ["ragged", "dense", "prepared"])
def test_drop_path_drops_whole_clouds(form):
    block, (x, pos, batch) = cases.block(drop_path=0.5), ragged([5] * 400, shuffle=form != "dense")
    if form == "dense":
        out = block(x.view(400, 5, DIM)).flatten(0, 1)
    else:
        out = block(x, batch=batch) if form == "ragged" else block(x, pg.KNN(3)(pos, batch))
    untouched = torch.bincount(batch[(out == x).all(1)], minlength=400)
    assert set(untouched.tolist()) == {0, 5}
    assert (untouched == 5).float().mean().item() == pytest.approx(0.25, abs=0.07)


def test_drop_path_rescales_what_it_keeps():
    block, x = cases.block(drop_path=0.2), torch.randn(1, 3, DIM).expand(50, -1, -1)
    nn.init.zeros_(block.attn.proj.weight)
    nn.init.zeros_(block.attn.proj.bias)
    change = block(x) - x
    kept = change[change.flatten(1).any(1)]
    close(kept, (block.eval()(x) - x)[: len(kept)] / 0.8)


CONVS = {
    "gcn": lambda: pyg.GCNConv(DIM, DIM),
    "sage": lambda: pyg.SAGEConv(DIM, DIM),
    "gat": lambda: pyg.GATConv(DIM, DIM),
    "gine": lambda: pyg.GINEConv(nn.Linear(DIM, DIM), edge_dim=3),
    "edge": lambda: pyg.EdgeConv(nn.Linear(2 * DIM, DIM)),
    "pointnet": lambda: pyg.PointNetConv(nn.Linear(DIM + 3, DIM)),
}


@pytest.mark.parametrize("name", CONVS)
@pytest.mark.parametrize("neighborhood", [None, pg.Global(), pg.KNN(3)], ids=str)
def test_conv_runs_first_on_the_edge_index(name, neighborhood):
    conv, (x, pos, batch) = CONVS[name](), ragged([7, 9])
    block, edge_index = cases.block(conv=conv, neighborhood=neighborhood), random_edges(batch)
    edge_attr = torch.randn(edge_index.shape[1], 3)
    extra = {"gine": {"edge_attr": edge_attr}, "pointnet": {"pos": pos}}.get(name, {})
    attended = {None: edge_index, pg.Global(): all_pairs(batch), pg.KNN(3): pg.knn_graph(pos, 3, batch, True)}
    expected = reference.block(block, x + conv(block.norm0(x), edge_index=edge_index, **extra), attended[neighborhood])
    assert block.conv is conv
    out = block(Data(x=x, pos=pos, batch=batch, edge_index=edge_index, edge_attr=edge_attr)).x
    same_with_gradients(out, expected, list(block.parameters()), tolerance=1e-4)
    close(block(x, edge_index, batch, **{"pos": pos, **extra}), expected)


@pytest.mark.parametrize("name", ["gcn", "pointnet"])
def test_conv_falls_back_on_the_neighborhood_and_skips_padding(name):
    block, (x, pos, batch) = cases.block(conv=CONVS[name](), neighborhood=pg.KNN(3)), ragged([7, 4])
    expected = block(x, pg.knn_graph(pos, 3, batch, loop=True), batch, pos=pos)
    close(block(x, batch=batch, pos=pos), expected)
    (dense, real), (dense_pos, _) = to_dense_batch(x, batch, torch.nan), to_dense_batch(pos, batch, torch.nan)
    close(block(dense, pos=dense_pos.double() + 6e6, key_padding_mask=~real)[real], expected)


def test_edge_attr_enters_keys_and_values():
    block, (x, _, batch) = cases.block(edge_dim=3), ragged([7, 9])
    edge_index = random_edges(batch)
    edge_attr = torch.randn(edge_index.shape[1], 3, requires_grad=True)
    term = (edge_attr.double() @ block.attn.lin_edge.weight.double().t()).unflatten(1, (HEADS, -1))
    expected = reference.block(block, x, edge_index, edge_keys=term, edge_values=term)
    data, graph = Data(x=x, edge_index=edge_index, edge_attr=edge_attr), pg.Graph(edge_index, 16)
    for out in block(data).x, block(data, graph).x, block(x, graph, edge_attr=edge_attr):
        same_with_gradients(out, expected, [edge_attr, *block.parameters()])
    with pg.attention_backend("scatter"):
        same_with_gradients(block(data).x, expected, [edge_attr, *block.parameters()])


def test_edge_features_keep_no_edges_by_channels_tensor(device):
    def saved(k):
        x, pos, _ = ragged([300])
        graph, layer = pg.KNN(k)(pos), pg.Attention(DIM, HEADS, edge_dim=3)
        return reference.saved_bytes(lambda: layer(x, graph, edge_attr=torch.randn(300 * k, 3)))

    assert (
        saved(64) - saved(16) == 300 * 48 * (HEADS + 3 if device.type == "cpu" else 8) * 4
    )  # A GPU pads, and keeps no weights.
