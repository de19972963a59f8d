import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

import pointgraph as pg
from tests import cases
from tests.reference import DIM, HEADS, close, ragged, random_edges

TEMPLATES = {
    "block": lambda: cases.block(act="prelu", conv=GCNConv(DIM, DIM), pos_encoding="relative"),
    "ours": lambda: pg.TransformerEncoderLayer(DIM, HEADS, 24, 0.0),
    "torch": lambda: nn.TransformerEncoderLayer(DIM, HEADS, 24, 0.0, nn.PReLU()),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_layers_are_new_and_freshly_initialised(kind):
    template = TEMPLATES[kind]().double()
    for parameter in template.parameters():
        nn.init.constant_(parameter, 7)
    before = copy.deepcopy(template.state_dict())
    encoder = pg.TransformerEncoder(template, 3, nn.LayerNorm(DIM).double())
    assert [name for name, _ in encoder.named_children()] == ["0", "1", "2", "norm"]
    assert isinstance(encoder.layers, list) and len(encoder.layers) == encoder.num_layers == 3
    assert "num_layers=3" in encoder.extra_repr()
    assert all(value.equal(before[name]) for name, value in template.state_dict().items())
    assert all(parameter.dtype == torch.float64 and not (parameter == 7).any() for parameter in encoder.parameters())
    for first, second in zip(encoder.layers[0].parameters(), encoder.layers[1].parameters(), strict=True):
        assert first is not second and (first.dim() == 1 or not first.equal(second))


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_stack_is_its_layers_in_turn(kind):
    encoder, (x, pos, batch) = pg.TransformerEncoder(TEMPLATES[kind](), 3), ragged([6, 8])
    keywords = {"batch": batch, "edge_index": random_edges(batch), "pos": pos if kind == "block" else x.flip(0)}
    out, all_weights = encoder(x, **keywords, return_attention_weights=True)
    for layer, (_, weights) in zip(encoder.layers, all_weights, strict=True):
        x, (_, expected) = layer(x, **keywords, return_attention_weights=True)
        close(weights, expected)
    close(out, x)


def test_the_pattern_is_prepared_once(monkeypatch):
    calls, prepare = [], pg.KNN.prepare
    monkeypatch.setattr(pg.KNN, "prepare", lambda *arguments: calls.append(1) or prepare(*arguments))
    x, pos, _ = ragged([9])
    pg.TransformerEncoder(cases.block(neighborhood=pg.KNN(3)), 4)(Data(x=x, pos=pos))
    assert len(calls) == 1


def test_windows_alternate_so_that_they_mix():
    template = cases.block(neighborhood=pg.Window(4))
    encoder, x = pg.TransformerEncoder(template, 3), torch.randn(16, DIM, requires_grad=True)
    assert [layer.neighborhood.shift for layer in (template, *encoder.layers)] == [False, False, True, False]
    (grad,) = torch.autograd.grad(encoder(x, pos=torch.arange(16.0)[:, None])[3].square().sum(), x)
    assert grad.any(1).tolist() == [True] * 8 + [False] * 8


def test_return_intermediate_stacks_each_normed_output():
    decoder = pg.TransformerDecoder(cases.DECODERS["decoder_layer"](), 3, nn.LayerNorm(DIM), return_intermediate=True)
    tgt, (memory, _, batch) = torch.randn(2, 4, DIM), ragged([5, 8])
    keywords = {"memory_batch": batch, "pos": memory.flip(0), "query_pos": tgt[0]}
    outs, weights = decoder(tgt, memory, **keywords, return_attention_weights=True)
    assert [tuple(each.shape) for each in weights] == [(2, HEADS, 4, 8)] * 3
    for layer, out in zip(decoder.layers, outs, strict=True):
        tgt = layer(tgt, memory, **keywords)
        close(out, decoder.norm(tgt))


def test_data_pos_is_never_the_embedding():
    layer, x = pg.TransformerEncoderLayer(DIM, HEADS, 24, 0.0), torch.randn(5, DIM)
    close(layer(Data(x=x, pos=torch.randn(5, DIM))).x, layer(x))


@pytest.mark.parametrize(
    "parametrise",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        lambda linear: parametrize.register_parametrization(linear, "weight", nn.Tanh()),
    ],
)
@pytest.mark.parametrize("path", ["attn.qkv", "mlp.lins.0"])
def test_parametrized_weights_start_afresh(parametrise, path):
    template = cases.block()
    parametrise(template.get_submodule(path))
    stack = pg.TransformerEncoder(template, 2)
    assert stack(torch.randn(5, DIM)).isfinite().all()
    first, second = (layer.get_submodule(path).weight for layer in stack.layers)
    assert torch.cosine_similarity(first.flatten(), second.flatten(), 0).abs() < 0.5


def test_a_layer_can_be_replaced_and_no_other_change_is_lost():
    stack, other, x = pg.TransformerEncoder(cases.block(), 2), cases.block(), torch.randn(5, DIM)
    stack.layers[-1] = other
    close(stack(x), other(stack.layers[0](x)))
    for change in (
        lambda: stack.layers.append(other),
        lambda: stack.layers.pop(),
        lambda: setattr(stack, "layers", nn.ModuleList([other])),
    ):
        with pytest.raises(TypeError, match="replaced one by one"):
            change()
