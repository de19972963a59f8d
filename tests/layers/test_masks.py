import math

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_batch

import pointgraph as pg
from tests import cases, reference
from tests.reference import DIM, HEADS, all_pairs, close, ragged, random_edges, same_with_gradients

BACKENDS = ["fused", "scatter", "padded"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("kind", ["padding", "bool", "float", "graph"])
def test_nothing_to_attend_to_stays_finite_through_two_layers(backend, need_weights, kind):
    encoder, x = cases.LAYERS["encoder"](), torch.randn(2, 4, DIM, requires_grad=True)
    shut = torch.tensor([False, True])[:, None].expand(2, 4)
    masks = {
        "padding": {"src_key_padding_mask": shut},
        "bool": {"mask": shut[:, None, None]},
        "float": {"mask": torch.zeros(2, 4).masked_fill(shut, -math.inf)[:, None, :, None]},
        "graph": {"mask": all_pairs(torch.zeros(4))},
    }[kind]
    with pg.attention_backend(backend):
        out = encoder(x, **masks, return_attention_weights=need_weights)
    expected = x.flatten(0, 1)
    for block in encoder.layers:
        expected = reference.block(block, expected, all_pairs(torch.zeros(4)))
    expected = reference.layer_norm(encoder.norm, expected).view(2, 4, DIM)
    same_with_gradients(out[0] if need_weights else out, expected, [x, *encoder.parameters()], tolerance=1e-4)


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 1e30, 3e18])
@pytest.mark.parametrize("graph", [True, False])
def test_garbage_in_padding_reaches_nothing(garbage, graph):
    layer = pg.TransformerEncoderLayer(DIM, HEADS, 24, 0.0, norm_first=False)
    x, pos, padding = torch.randn(9, DIM), torch.randn(9, DIM), torch.arange(9) >= 6
    mask = all_pairs(torch.zeros(9)) if graph else None
    out = layer(x.masked_fill(padding[:, None], garbage), mask, padding, pos.masked_fill(padding[:, None], garbage))
    same_with_gradients(out[:6], layer(x[:6], pos=pos[:6]), list(layer.parameters()))


def test_a_float_bias_with_padding_is_the_same_in_every_mode():
    layer = pg.TransformerEncoderLayer(DIM, HEADS, 24, 0.0, batch_first=True)
    arguments = torch.randn(2, 5, DIM), torch.randn(5, 5), torch.arange(5) >= torch.tensor([[3], [2]])
    expected = layer(*arguments)
    close(layer.eval()(*arguments), expected)
    with torch.no_grad():
        close(layer(*arguments), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(9, 9), (HEADS, 9, 9), (3, 1, 9, 9), (3, 1, 1, 9), (3, HEADS, 9, 9)])
def test_ragged_masks_and_weights_are_in_the_padded_layout(backend, shape):
    layer, (x, _, batch) = pg.Attention(DIM, HEADS), ragged([8, 2, 9], shuffle=True)
    mask, order = torch.randn(shape, requires_grad=True), batch.argsort(stable=True)
    dense, real = to_dense_batch(x[order], batch[order])
    expected, expected_weights = layer(dense, mask, key_padding_mask=~real, return_attention_weights=True)
    with pg.attention_backend(backend):
        out, weights = layer(x, mask, batch, return_attention_weights=True)
        same_with_gradients(layer(x, mask, batch)[order], expected[real], [mask])
    close(out[order], expected[real])
    same_with_gradients(weights, expected_weights * real[:, None, :, None], [mask, layer.qkv.weight])


@pytest.mark.parametrize("backend", BACKENDS)
def test_graph_weights_follow_the_callers_edge_order(backend):
    layer, (x, _, batch) = pg.Attention(DIM, HEADS), ragged([8, 5])
    edge_index = random_edges(batch, count=60)
    with pg.attention_backend(backend):
        _, (returned, weights) = layer(x, edge_index, batch, return_attention_weights=True)
    heads = reference.linear(layer.qkv, x).view(-1, 3, HEADS, DIM // HEADS).unbind(1)
    assert returned.equal(edge_index)
    same_with_gradients(weights, reference.attention(*heads, edge_index)[1], [layer.qkv.weight])


def test_window_weights_come_as_a_graph():
    layer, (x, pos, batch) = pg.Attention(DIM, HEADS, neighborhood=pg.Window(4)), ragged([10, 3])
    out, (edge_index, weights) = layer(x, batch=batch, pos=pos, return_attention_weights=True)
    assert weights.shape == (16 + 16 + 4 + 9, HEADS)
    close(out, layer(x, batch=batch, pos=pos))
    close(out, reference.self_attention(layer, x, edge_index))


def test_dense_tokens_are_numbered_sample_by_sample():
    layer, src = pg.TransformerEncoderLayer(DIM, HEADS, 24, 0.0), torch.randn(5, 3, DIM)
    edge_index = random_edges(torch.arange(15) // 5)
    close(layer(src, edge_index).transpose(0, 1).flatten(0, 1), layer(src.transpose(0, 1).flatten(0, 1), edge_index))


def test_a_large_negative_number_shuts_a_pair_out():
    block, x, shut = cases.block(), torch.randn(2, 6, DIM), torch.ones(6, 6, dtype=torch.bool).triu(1)
    for number in -1e9, torch.finfo(torch.float32).min:
        close(block(x, shut * number), block(x, shut))


def test_who_decides():
    x, pos, batch = ragged([9, 8])
    own, prepared = random_edges(batch), random_edges(batch)
    data, block = Data(x=x, pos=pos, batch=batch, edge_index=own), cases.block(neighborhood=pg.KNN(3))
    close(block(data, pg.Graph(prepared, 17)).x, reference.block(block, x, prepared))
    out = block(data)
    close(out.x, reference.block(block, x, reference.nearest(pos, pos, 3, batch, batch, loop=True).flip(0)))
    assert out.edge_index is own
    block.neighborhood = pg.Global()
    close(block(data).x, reference.block(block, x, all_pairs(batch)))


def test_knn_flipped_is_a_memory_mask():
    layer = pg.TransformerDecoderLayer(DIM, HEADS, 24, 0.0)
    (memory, pos, _), (tgt, centres, _) = ragged([12]), ragged([3])
    far = torch.cdist(centres, pos).argsort(1).argsort(1) >= 4
    close(layer(tgt, memory, memory_mask=pg.knn(pos, centres, 4).flip(0)), layer(tgt, memory, memory_mask=far))


@pytest.mark.cluster
@pytest.mark.parametrize("kind", ["knn", "radius"])
def test_torch_cluster_graphs_go_straight_in(kind):
    import torch_cluster

    x, pos, batch = ragged([30, 17])
    if kind == "knn":
        edge_index, neighborhood = torch_cluster.knn_graph(pos, 5, batch, loop=True), pg.KNN(5, "torch_cluster")
    else:
        edge_index = torch_cluster.radius_graph(pos, 0.4, batch, loop=True)
        neighborhood = pg.Radius(0.4, backend="torch_cluster")
    block = cases.block()
    expected = reference.block(block, x, edge_index)
    close(block(x, edge_index, batch), expected)
    close(block(x, neighborhood(pos, batch), batch), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1, 200, 200), (8, 1, 1, 200), (1, 2, 200, 1), (1, 1, 1, 1)])
@pytest.mark.parametrize("ragged_input", [False, True])
def test_an_expanded_mask_is_never_written_out(dtype, shape, ragged_input):
    layer, x, padding = pg.Attention(4, 2), torch.randn(8, 200, 4), torch.rand(8, 200) < 0.2
    mask = (torch.rand(shape) < 0.3 if dtype == torch.bool else torch.randn(shape).to(dtype)).expand(8, 2, 200, 200)
    keywords = {"batch": torch.arange(1600) // 200} if ragged_input else {}
    x, padding = (x.flatten(0, 1), padding.flatten()) if ragged_input else (x, padding)
    with torch.profiler.profile(profile_memory=True) as profile:
        (out := layer(x, mask, key_padding_mask=padding, **keywords)).sum().backward()
    assert (
        0
        < max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
        < mask.numel()
    )
    close(out, layer(x, mask.contiguous(), key_padding_mask=padding, **keywords))


@pytest.mark.parametrize("shape", [(3, 2, 40, 40), (1, 2, 40, 40), (3, 1, 1, 40), (1, 1, 40, 1)])
@pytest.mark.parametrize("cells", [1, 2**22])
def test_gradients_of_a_mask_and_of_key_padding(shape, cells, monkeypatch):
    monkeypatch.setattr("pointgraph.kernels.operands._MASK_GRADIENT_CELLS", cells)
    layer, (x, _, batch) = pg.Attention(DIM, HEADS), ragged([40, 3, 35], shuffle=True)
    mask, key_bias = torch.randn(shape, requires_grad=True), torch.randn(78, requires_grad=True)
    source, target = edge_index = reference.all_pairs(batch)
    ranks = (batch[:, None] == batch).tril().sum(1) - 1
    bias = mask.expand(3, 2, 40, 40)[batch[target], :, ranks[target], ranks[source]] + key_bias[source, None]
    expected = reference.self_attention(layer, x, edge_index, bias=bias)
    reference.same_with_gradients(layer(x, mask, batch, key_padding_mask=key_bias), expected, [mask, key_bias])
