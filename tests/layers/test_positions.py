import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pointgraph as pg
from tests import cases, reference
from tests.reference import DIM, HEADS, all_pairs, close, ragged, random_edges, same_with_gradients


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("pos_trains", [True, False])
def test_rope_turns_pairs_by_the_documented_wavelengths(graph, pos_trains):
    block, (x, pos, batch) = cases.block(pos_encoding=pg.RotaryEncoding(0.5, span=4)), ragged([7, 9])
    pos.requires_grad_(pos_trains)
    edge_index = random_edges(batch) if graph else all_pairs(batch)
    phases = torch.exp(2j * math.pi * pos.double()[:, None, [0, 1, 2, 0]] / torch.tensor([0.5, 0.5, 0.5, 2]))

    def turn(heads):
        return torch.view_as_real(torch.complex(heads[..., 0::2], heads[..., 1::2]) * phases).flatten(2)

    out, expected = (
        block(x, edge_index if graph else None, batch, pos=pos),
        reference.block(block, x, edge_index, turn=turn),
    )
    same_with_gradients(out, expected, [*block.parameters(), *[pos] * pos_trains], tolerance=1e-4)


@pytest.mark.parametrize("pos_trains", [True, False])
@pytest.mark.parametrize("dims", [2, 3])
def test_relative_offsets_enter_keys_and_values(pos_trains, dims):
    encoding, (x, pos, batch) = pg.RelativeEncoding(DIM, 0.3), ragged([7, 9])
    block, edge_index = cases.block(pos_encoding=encoding), random_edges(batch)
    pos[:, dims:] = 0
    given = pos[:, :dims].clone().requires_grad_(pos_trains)
    full = torch.cat([given, pos[:, dims:]], dim=1).double()
    lifted = torch.cat([(full[edge_index[0]] - full[edge_index[1]]) / 0.3, torch.ones(edge_index.shape[1], 1)], dim=1)
    unit = lifted / lifted.norm(dim=1, keepdim=True)
    features = torch.cat([unit, unit**2], dim=1)
    keys, values = ((features @ w.double().t()).unflatten(1, (HEADS, -1)) for w in encoding.parameters())
    expected = reference.block(block, x, edge_index, edge_keys=keys, edge_values=values)
    same_with_gradients(
        block(x, edge_index, pos=given), expected, [*block.parameters(), *[given] * pos_trains], tolerance=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"pos_encoding": "rope"},
        {"pos_encoding": "rope", "neighborhood": pg.Window(5)},
        {"pos_encoding": "rope", "neighborhood": pg.KNN(5)},
        {"pos_encoding": "relative", "neighborhood": pg.Radius(0.5)},
        {"pos_encoding": "rope", "edge_dim": 3},
        {"pos_encoding": "relative", "edge_dim": 3},
    ],
    ids=str,
)
def test_the_origin_does_not_matter(options):
    block, (x, _, batch) = cases.block(**options), ragged([17, 9])
    pos, edges = torch.rand(26, 3, dtype=torch.float64), {}
    if "edge_dim" in options:
        edges = {"edge_index": random_edges(batch), "edge_attr": torch.randn(52, 3)}
    out = block(x, batch=batch, pos=pos, **edges)
    close(block(x, batch=batch, pos=pos + torch.tensor([7e5, 6e6, 100]), **edges), out, 1e-5)
    assert not torch.allclose(block(x, batch=batch, pos=pos * 0.9, **edges), out, atol=1e-3)


@pytest.mark.parametrize("size", [2, 4, 6, 10])
@pytest.mark.parametrize("axis", range(3))
def test_rope_sees_every_axis_at_any_even_head_size(size, axis):
    layer, x = pg.Attention(3 * size, 3, pos_encoding="rope"), torch.randn(6, 3 * size)
    pos = torch.zeros(6, 3)
    pos[:, axis] = torch.rand(6)
    with pg.attention_backend("padded"):
        close(layer(x, pos=pos + 0.3), layer(x, pos=pos))
        assert not torch.allclose(layer(x, pos=pos), layer(x, pos=pos * 0), atol=1e-3)


def test_autocast_leaves_graphs_and_angles_alone(device):
    layer = pg.Attention(DIM, HEADS, neighborhood=pg.KNN(6), pos_encoding=pg.RotaryEncoding(0.05))
    x, pos, _ = ragged([200])
    _, (expected_edges, expected) = layer(x, pos=pos + 100, return_attention_weights=True)
    with torch.autocast(device.type, torch.bfloat16):
        _, (edges, weights) = layer(x, pos=pos + 100, return_attention_weights=True)
    assert edges.equal(expected_edges)
    close(weights, expected, 0.01)


def test_fourier_embeddings_are_alike_within_the_length_scale():
    embedding = pg.FourierEmbedding(8192, length_scale=2.0)
    pos = torch.tensor([[0, 0, 0], [0.5, 0, 0], [0, 2, 0], [0, 0, 9]], dtype=torch.float64)
    embedded = embedding(pos + 6e6)
    assert embedded.dtype == torch.float32
    close(embedded @ embedded[0] / 4096, (-pos.square().sum(1) / 8).exp(), 0.03)
    copy = pg.FourierEmbedding(8192, length_scale=2.0)
    copy.load_state_dict(embedding.state_dict())
    assert copy(pos + 6e6).equal(embedded)


@pytest.mark.parametrize("encoding", ["rope", "relative"])
def test_pos_gets_its_gradient_when_a_stacks_layers_are_checkpointed(encoding):
    encoder = pg.TransformerEncoder(cases.block(pos_encoding=encoding, neighborhood=pg.KNN(4)), 2)
    x, pos = (tensor.requires_grad_() for tensor in ragged([9])[:2])
    (expected,) = torch.autograd.grad(encoder(x, pos=pos).square().sum(), pos)
    for layer in encoder.layers:
        layer.forward = lambda *given, pos, run=layer.forward: checkpoint(
            partial(run, pos=pos), *given, use_reentrant=True
        )
    encoder(x, pos=pos).square().sum().backward()
    close(pos.grad, expected)
