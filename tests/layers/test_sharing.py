"""What a stack prepares once reaches subclassed, wrapped and hooked layers, and never a layer with other points."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv

import pointgraph as pg
from tests import cases
from tests.reference import DIM, HEADS, close, gradients, ragged


class Empty(pg.TransformerBlock):
    pass


class OwnSignature(pg.TransformerBlock):
    def forward(self, x, mask=None, batch=None, *, pos=None):
        return super().forward(x, mask, batch, pos=pos)


@pytest.fixture
def searches(monkeypatch):
    calls, prepare = [], pg.KNN.prepare
    monkeypatch.setattr(pg.KNN, "prepare", lambda *arguments: calls.append(1) or prepare(*arguments))
    return calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("form", ["tensors", "Batch"])
@pytest.mark.parametrize("change", ["Empty", "OwnSignature", "hook", "attn", "mlp"])
def test_four_customised_blocks_search_once(change, form, mode, searches):
    kind = {"Empty": Empty, "OwnSignature": OwnSignature}.get(change, pg.TransformerBlock)
    stack = pg.TransformerEncoder(kind(DIM, HEADS, neighborhood=pg.KNN(4), pos_encoding="relative"), 4)
    for layer in stack.layers if kind is pg.TransformerBlock else ():
        getattr(layer, change, layer).register_forward_hook(lambda *_: None)
    with mode():
        x, pos, batch = ragged([20, 9])
        data = Batch.from_data_list([Data(x=x[:20], pos=pos[:20]), Data(x=x[20:], pos=pos[20:])])
        out = stack(x, batch=batch, pos=pos) if form == "tensors" else stack(data).x
        assert len(searches) == 1
        close(out, nn.Sequential(*stack.layers)(data).x)


@pytest.mark.parametrize("in_a_stack", [False, True])
def test_a_conv_and_its_attention_search_once(in_a_stack, searches):
    block, (x, pos, batch) = cases.block(neighborhood=pg.KNN(4), conv=GCNConv(DIM, DIM)), ragged([20, 9])
    (pg.TransformerEncoder(block, 3) if in_a_stack else block)(x, batch=batch, pos=pos)
    assert len(searches) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("place", ["layer", "attn"])
def test_points_that_move_in_place_are_searched_again(place, mode):
    stack = pg.TransformerEncoder(cases.block(neighborhood=pg.KNN(3), pos_encoding="rope"), 3)
    with mode():
        x, pos, _ = ragged([20])
        start, hooked = pos.clone(), getattr(stack.layers[1], place, stack.layers[1])
        hooked.register_forward_pre_hook(lambda *_: [pos.copy_(start.flip(0)), None][1])
        out = stack(x, pos=pos)
        pos.copy_(start)
        close(out, nn.Sequential(*stack.layers)(Data(x=x, pos=pos)).x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_repeats_its_own_random_graph(reentrant):
    class Random(pg.Neighborhood):
        def edges(self, source_pos, target_pos, source_batch, target_batch):
            return torch.randint(len(source_pos), (2, 60))

    class Checkpointed(pg.TransformerBlock):
        def forward(self, x, mask=None, *, pos=None):
            run = super().forward
            return checkpoint(lambda x: run(x, pos=pos), x, use_reentrant=reentrant)

    stack, (x, pos, _) = pg.TransformerEncoder(Checkpointed(DIM, HEADS, neighborhood=Random()), 2), ragged([20])
    torch.manual_seed(1)
    stack(x.requires_grad_(), pos=pos).square().sum().backward()
    torch.manual_seed(1)
    out = x
    for layer in stack.layers:
        out = pg.TransformerBlock.forward(layer, out, pos=pos)
    close(x.grad, torch.autograd.grad(out.square().sum(), x)[0])


def test_neighborhoods_that_only_look_equal_do_not_share():
    @dataclass(frozen=True)
    class Slabs(pg.Neighborhood):
        def groups(self, pos, batch):
            return (pos[:, 0] / self.width).floor().long()

    class Sized(Slabs):
        def __init__(self, width):
            self.width = width

    stack, (x, pos, _) = pg.TransformerEncoder(cases.block(neighborhood=Sized(0.1)), 2), ragged([40])
    stack.layers[1].neighborhood = Sized(0.5)
    close(stack(x, pos=pos), nn.Sequential(*stack.layers)(Data(x=x, pos=pos)).x)


@pytest.mark.parametrize("encoding", ["rope", "relative", "distance"])
def test_every_layer_passes_gradients_to_the_points(encoding):
    stack, (x, pos, _) = pg.TransformerEncoder(cases.block(pos_encoding=encoding), 3), ragged([20])
    graph, out = pg.Radius(0.6, smooth=True)(pos.requires_grad_()), x
    for layer in stack.layers:
        out = layer(out, graph, pos=pos)
    close(*(torch.autograd.grad(each.square().sum(), pos)[0] for each in (stack(x, graph, pos=pos), out)), 1e-4)
    assert gradients(stack(x, graph, pos=pos), [pos])[0].any()
