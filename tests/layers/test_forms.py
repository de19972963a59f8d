"""A cloud gives the same output alone, in any batch, padded, in any order and on any back end."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, Sequential
from torch_geometric.utils import to_dense_batch

import pointgraph as pg
from tests import cases, reference
from tests.reference import DIM, HEADS, all_pairs, close, nearest, ragged, random_edges, randomised, same_with_gradients

sizes = st.lists(st.integers(0, 20), min_size=1, max_size=4)
backends = st.sampled_from([None, "fused", "scatter", "padded"])
NEIGHBORHOODS = [None, pg.Global(), pg.KNN(4), pg.Radius(0.5, 5), pg.Window(4), pg.Window(5, "z", shift=True)]


def forced(backend):
    return pg.attention_backend(backend) if backend else nullcontext()


def as_batch(x, pos, sizes):
    return Batch.from_data_list([Data(x=a, pos=b) for a, b in zip(x.split(sizes), pos.split(sizes), strict=True)])


@given(sizes, backends, st.sampled_from(["global", "edges", "prepared", "mask", "knn", "radius"]), st.integers(0, 999))
def test_block_equals_the_float64_loop(sizes, backend, kind, seed):
    torch.manual_seed(seed)
    x, pos, batch = ragged(sizes, shuffle=True)
    neighborhood = {"knn": pg.KNN(4), "radius": pg.Radius(0.5, 5)}.get(kind)
    block, edges, mask = randomised(cases.block(neighborhood=neighborhood)), random_edges(batch), None
    if kind in ("edges", "prepared", "mask"):
        mask = {"edges": edges, "prepared": pg.Graph(edges, len(x), batch), "mask": pg.attention_mask(edges, batch)}[
            kind
        ]
    elif kind == "global":
        edges = all_pairs(batch)
    else:
        edges = nearest(pos, pos, *((4, batch, batch) if kind == "knn" else (5, batch, batch, 0.5)), loop=True).flip(0)
    x.requires_grad_()
    with forced(backend):
        out = block(x, mask, batch, pos=pos)
    same_with_gradients(out, reference.block(block, x, edges), [x, *block.parameters()], tolerance=1e-4)


@pytest.mark.parametrize("name", cases.LAYERS)
@pytest.mark.parametrize("neighborhood", NEIGHBORHOODS, ids=str)
@pytest.mark.parametrize("backend", [None, "padded", "scatter"])
def test_forms_agree(name, neighborhood, backend):
    layer, sizes = cases.LAYERS[name](neighborhood=neighborhood), [6, 0, 13, 1, 0]
    x, pos, batch = ragged(sizes)
    alone = torch.cat([layer(Data(x=a, pos=b)).x for a, b in zip(x.split(sizes), pos.split(sizes), strict=True)])
    order = torch.randperm(len(x))
    dense, real = to_dense_batch(x, batch, math.nan, batch_size=5)
    dense_pos, _ = to_dense_batch(pos, batch, math.nan, batch_size=5)
    with forced(backend):
        close(layer(as_batch(x, pos, sizes)).x, alone)
        close(layer(Data(x=x[order], pos=pos[order], batch=3 * batch[order])).x, alone[order])
        if name == "encoder_layer":
            padded = layer(dense, neighborhood and neighborhood(dense_pos, key_padding_mask=~real), ~real)
        else:
            padded = layer(dense, pos=dense_pos, **{"src_" * (name == "encoder") + "key_padding_mask": ~real})
    close(padded[real], alone)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(padded[real].sum(), list(layer.parameters())))


@given(sizes, backends, st.booleans(), st.integers(0, 999))
def test_decoder_forms_agree(sizes, backend, with_graph, seed):
    torch.manual_seed(seed)
    layer = randomised(pg.TransformerDecoderLayer(DIM, HEADS, 24, 0.0))
    memory, _, batch = ragged(sizes, shuffle=True)
    pos, (tgt, query_pos) = torch.randn_like(memory), torch.randn(2, 3, len(sizes), DIM)
    tgt_batch = torch.arange(len(sizes)).repeat_interleave(3)
    clouds = range(len(sizes))
    alone = [layer(tgt[:, b], memory[batch == b], pos=pos[batch == b], query_pos=query_pos[:, b]) for b in clouds]
    shared = {"pos": pos, "memory_batch": batch, "batch_size": len(sizes)}
    shared["memory_mask"] = all_pairs(batch, tgt_batch) if with_graph else None
    rows, row_pos = tgt.transpose(0, 1).flatten(0, 1), query_pos.transpose(0, 1).flatten(0, 1)
    with forced(backend):
        close(layer(tgt, memory, query_pos=query_pos, **shared), torch.stack(alone, dim=1))
        close(layer(rows, memory, query_pos=row_pos, tgt_batch=tgt_batch, **shared), torch.cat(alone))


def test_queries_of_an_empty_last_cloud_get_zero_cross_attention():
    layer, tgt = randomised(pg.TransformerDecoderLayer(DIM, HEADS, 24, 0.0)), torch.randn(4, 3, DIM)
    x, pos, _ = ragged([5, 2, 0])
    memory = as_batch(x, pos, [5, 2, 0])
    memory.edge_index = torch.tensor([[0], [99]])  # Ignored.
    out, weights = layer(tgt, memory, return_attention_weights=True)
    assert weights.shape == (3, HEADS, 4, 5)
    close(weights.sum(3), torch.tensor([1, 1, 0])[:, None, None].expand(3, HEADS, 4))
    mixed = []
    layer.multihead_attn.out_proj.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0]))
    close(layer(tgt, memory), out)
    assert not mixed[0][8:].any()


@pytest.mark.parametrize("name", cases.LAYERS)
def test_a_batch_comes_back_as_a_new_batch(name):
    x, pos, _ = ragged([0, 2, 0])
    data = as_batch(x, pos, [0, 2, 0])
    out, weights = cases.LAYERS[name]()(data, return_attention_weights=True)
    assert data.x.equal(x) and out.pos is data.pos and not out.x.equal(x)
    assert [len(cloud.x) for cloud in out.to_data_list()] == [0, 2, 0]
    assert (weights[0] if name == "encoder" else weights).shape == (3, HEADS, 2, 2)


@pytest.mark.parametrize("name", cases.LAYERS)
@pytest.mark.parametrize("neighborhood", NEIGHBORHOODS, ids=str)
def test_no_points_at_all(name, neighborhood):
    layer, (x, pos, _) = cases.LAYERS[name](0.1, neighborhood=neighborhood), ragged([0, 0])
    out = layer(as_batch(x, pos, [0, 0])).x
    assert out.shape == (0, DIM)
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), list(layer.parameters())))


@pytest.mark.parametrize("shape", [(0, 4, DIM), (3, 0, DIM)])
def test_empty_dense_input(shape):
    out, weights = cases.block()(torch.empty(shape), return_attention_weights=True)
    assert out.shape == shape and weights.shape == (shape[0], HEADS, shape[1], shape[1])
    assert cases.block()(torch.empty(shape)).shape == shape


@pytest.mark.parametrize("neighborhood", NEIGHBORHOODS, ids=str)
@pytest.mark.parametrize("backend", [None, "padded"])
@pytest.mark.parametrize("factor", [9, math.nan])
def test_one_cloud_cannot_move_another(neighborhood, backend, factor):
    block = cases.block(neighborhood=neighborhood, norm="layer_norm")
    x, pos, batch = ragged([6, 7], shuffle=True)
    other = (batch == 1)[:, None]
    with forced(backend):
        before = block(x, batch=batch, pos=pos)
        after = block(torch.where(other, x * factor, x), batch=batch, pos=torch.where(other, pos * 9, pos))
    close(after[batch == 0], before[batch == 0], 1e-6)


def test_explicit_arguments_override_data():
    block, (x, _, batch) = cases.block(), ragged([4, 5])
    own, other = random_edges(batch), random_edges(batch)
    data = Data(x=x, edge_index=own)
    close(block(data).x, reference.block(block, x, own))
    close(block(data, edge_index=other).x, reference.block(block, x, other))
    close(block(data, torch.zeros(5, 5), batch).x, reference.block(block, x, all_pairs(batch)))


def test_blocks_sit_between_message_passing_layers():
    x, pos, batch = ragged([9, 12])
    edge_index = pg.knn_graph(pos, 4, batch, loop=True)
    first, block, last = GCNConv(DIM, DIM), cases.block(), GCNConv(DIM, DIM)
    steps = [(first, "x, edge_index -> x"), (block, "x, edge_index, batch -> x"), (last, "x, edge_index -> x")]
    expected = last(reference.block(block, first(x, edge_index), edge_index).float(), edge_index)
    close(Sequential("x, edge_index, batch", steps)(x, edge_index, batch), expected)

    out = torch.nn.Sequential(block, block)(Data(x=x, edge_index=edge_index, batch=batch))
    close(out.x, reference.block(block, reference.block(block, x, edge_index), edge_index))
