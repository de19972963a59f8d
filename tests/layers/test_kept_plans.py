"""A layer keeps its plan between calls. No change, copy or thread may show that."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from tests import cases
from tests.reference import DIM, close, randomised


def swap_data(parameter):
    parameter.data = torch.randn_like(parameter)


CHANGES = {
    "in place": lambda block: block.attn.qkv.weight.mul_(2),
    "data": lambda block: swap_data(block.mlp.lins[0].weight),
    "transposed data": lambda block: setattr(block.attn.proj.weight, "data", block.attn.proj.weight.data.t()),
    "parameter": lambda block: setattr(block.norm1, "weight", nn.Parameter(torch.randn(DIM))),
    "new bias": lambda block: setattr(block.attn.qkv, "bias", nn.Parameter(torch.randn(3 * DIM))),
    "no bias": lambda block: setattr(block.attn.proj, "bias", None),
    "module": lambda block: setattr(block, "norm2", nn.RMSNorm(DIM)),
    "inner module": lambda block: block.mlp.lins.__setitem__(1, nn.Linear(4 * DIM, DIM)),
    "activation": lambda block: setattr(block.mlp, "act", nn.ReLU()),
    "approximation": lambda block: setattr(block.mlp.act, "approximate", "tanh"),
    "layer scale": lambda block: setattr(block, "ls1", nn.Tanh()),
    "eps": lambda block: setattr(block.norm1, "eps", 0.5),
    "dropout": lambda block: setattr(block.attn.proj_drop, "p", 1.0),
    "rates": lambda block: block.mlp.dropout.__setitem__(0, 1.0),
    "hook": lambda block: block.norm2.register_forward_hook(lambda _, __, out: out * 2),
    "pre-hook": lambda block: block.mlp.lins[1].register_forward_pre_hook(lambda _, given: given[0] * 2),
    "forward": lambda block: setattr(block.attn.proj, "forward", torch.sin),
    "pruning": lambda block: prune.l1_unstructured(block.attn.qkv, "weight", 0.5),
    "parametrization": lambda block: parametrize.register_parametrization(block.attn.proj, "weight", nn.Sigmoid()),
    "state dict": lambda block: block.load_state_dict(cases.block().state_dict(), assign=True),
}


def plainly(layer, x):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        return layer(x)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_any_change_takes_effect_in_the_next_call(change, mode):
    block, x = randomised(cases.block()), torch.randn(40, DIM)
    with mode():
        before = block(x), block(x)
        with torch.no_grad():
            CHANGES[change](block)
        after = block(x), block(x)
    assert before[0].equal(before[1]) and after[0].equal(after[1]) and not after[0].equal(before[0])
    close(after[0], plainly(block, x))


@torch.no_grad()
def test_modes_classes_and_types_may_change_between_calls(monkeypatch):
    block, x = randomised(cases.block(dropout=0.5)).eval(), torch.randn(40, DIM)
    expected = block(x)
    assert not block.train()(x).allclose(expected) and block.eval()(x).equal(expected)
    close(block(x.t().contiguous().t()), expected)
    close(block.double()(x.double()), expected)
    close(block.float()(x[:7]), plainly(block, x[:7]))
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda _, x: x)
    assert not block(x).allclose(expected)


@torch.no_grad()
@pytest.mark.parametrize("name", ["block-dense", "encoder_layer-dense", "attention-dense"])
def test_copies_run_on_their_own_parameters(name):
    case = cases.make(name)
    untouched, expected = pickle.dumps(case.module), case()
    assert len(pickle.dumps(case.module)) < len(untouched) + 200
    for other in copy.deepcopy(case.module), pickle.loads(pickle.dumps(case.module)):
        close(case(randomised(other)), plainly(other, case.x))
    swapped = {key: torch.randn_like(value) for key, value in case.module.named_parameters()}
    assert not torch.func.functional_call(case.module, swapped, case.x).allclose(expected)
    assert case().equal(expected)


@torch.no_grad()
def test_a_replica_has_its_own_plan():
    layer, x = cases.build("attention-dense"), torch.randn(9, DIM)
    expected, replica = layer(x), layer._replicate_for_data_parallel()
    replica.proj = nn.Linear(DIM, DIM)
    close(replica(x), plainly(replica, x))
    assert layer(x).equal(expected)


def test_a_layer_is_freed_without_the_garbage_collector():
    block = cases.block()
    block(torch.randn(9, DIM))
    weight = weakref.ref(block.attn.qkv.weight)
    gc.disable()
    try:
        del block
        assert weight() is None
    finally:
        gc.enable()
