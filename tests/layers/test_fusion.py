"""Wide inputs take the sliced path. It must match the kernel and plain modules, and step aside for anything unusual."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import pointgraph as pg
from pointgraph.kernels.cpu import projection
from pointgraph.kernels.cpu import sliced as engine
from tests import cases, reference
from tests.reference import DIM, HEADS, close, gradients, randomised, same_with_gradients, saved_bytes


@pytest.fixture
def sliced(monkeypatch):
    """Switch slicing on for tiny inputs, with a ragged last slice."""

    def switch_on():
        monkeypatch.setattr(projection, "MAX_TILED_WIDTH", 0)
        monkeypatch.setattr(engine, "wins", lambda operands: True)
        for name, value in {"_ONEDNN_MIN_WORK": 1, "MIN_ROWS": 4, "ROW_STEP": 2, "_ELEMENTS_PER_THREAD": 1}.items():
            monkeypatch.setattr(engine, name, value)

    return switch_on


@pytest.mark.parametrize("name", cases.ALL)
def test_slices_change_nothing(name, sliced):
    case = cases.make(name, dtype=torch.float64)
    randomised(case.module)
    expected = case()
    sliced()
    same_with_gradients(case(), expected, [case.x, *case.module.parameters()], tolerance=1e-10)


@pytest.mark.parametrize("act", ["relu", "silu", "tanh", "prelu", nn.GELU("tanh"), None])
@pytest.mark.parametrize("norm", ["layer_norm", "batch_norm", nn.RMSNorm, None])
def test_every_activation_and_norm(act, norm, sliced):
    block, x = randomised(cases.block(act=act, norm=norm)), torch.randn(23, DIM, requires_grad=True)
    outs = [block(x)]
    sliced()
    outs.append(block(x))
    for module in block.modules():
        module.register_forward_hook(lambda *_: None)  # Hooks keep it on the plain path.
    for out in outs:
        same_with_gradients(out, block(x), [x, *block.parameters()])


@pytest.mark.parametrize("dim", [16, 128, 272])
def test_real_sizes_match_float64(dim):
    block = randomised(pg.TransformerBlock(dim, dim // 8))
    x, graph = torch.randn(9001, dim, requires_grad=True), pg.KNN(4)(torch.rand(9001, 3))
    exact = copy.deepcopy(block).double()
    for module in exact.modules():
        module.register_forward_hook(lambda *_: None)  # Hooks keep it on the plain path.
    out, expected = block(x, graph), exact(x.double(), graph)
    pairs = zip(gradients(out, [x, *block.parameters()]), gradients(expected, [x, *exact.parameters()]), strict=True)
    for ours, theirs in [(out, expected), *pairs]:
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_dropout_has_first_and_second_derivatives(sliced):
    sliced()
    case = cases.make("block-edges", p=0.3, size=3, dtype=torch.float64)

    def seeded(x):
        torch.manual_seed(3)
        return case(x=x)

    assert torch.autograd.gradcheck(seeded, case.x, fast_mode=True)
    assert torch.autograd.gradgradcheck(seeded, case.x, fast_mode=True)


def test_dropout_keeps_the_mean(sliced):
    sliced()
    block, x = cases.block(dropout=0.25), torch.zeros(4000, DIM)
    loops = torch.arange(4000).repeat(2, 1)
    nn.init.zeros_(block.mlp.lins[1].weight)
    nn.init.zeros_(block.mlp.lins[1].bias)
    nn.init.ones_(block.attn.proj.bias)
    out = block(x, loops).detach()
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert out.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", ["block-edges", "block-relative", "decoder-ragged", "unet-ragged", "conv-edges"])
def test_autocast(name, sliced, device):
    case = cases.make(name)
    inputs = [case.x, *case.module.parameters()]
    with torch.autocast(device.type, torch.bfloat16):
        expected = case()
        sliced()
        out = case()
    assert out.dtype == expected.dtype
    close(out, expected, 0.05)
    ours, theirs = (torch.cat([grad.flatten() for grad in gradients(each, inputs)]) for each in (out, expected))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("dim", [16, 272])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_without_the_processors_products(dim, autocast, monkeypatch, device):
    if device.type != "cpu":
        pytest.skip("about a CPU kernel")
    monkeypatch.setitem(projection._HAS_PRODUCTS, torch.bfloat16, False)
    widened, widen = [], projection._widened
    monkeypatch.setattr(projection, "_widened", lambda operands: widened.append(1) or widen(operands))
    dtype = torch.float32 if autocast else torch.bfloat16
    block, x = pg.TransformerBlock(dim, 2).to(dtype), torch.randn(70, dim, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = block(x)
    expected, inputs = reference.block(block, x, reference.all_pairs(torch.zeros(70))), [x, *block.parameters()]
    assert out.dtype == dtype and len(widened) == 3
    for ours, theirs in [(out, expected), *zip(gradients(out, inputs), gradients(expected, inputs), strict=True)]:
        assert (ours.double() - theirs).norm() < 0.02 * theirs.double().norm()


@pytest.mark.parametrize("path", ["norm1", "attn", "attn.qkv", "attn.proj", "mlp", "mlp.act", "mlp.lins.1"])
@pytest.mark.parametrize("slices", [False, True])
def test_hooks_see_one_whole_call(path, slices, sliced):
    if slices:
        sliced()
    block, x, seen = cases.block(), torch.randn(23, DIM), []
    expected = block(x)
    block.get_submodule(path).register_forward_hook(lambda _, __, out: seen.append(len(out)))
    close(block(x), expected)
    assert seen == [23]


def test_pruned_parametrised_and_frozen_weights(sliced):
    block, x = cases.block(), torch.randn(23, DIM, requires_grad=True)
    prune.random_unstructured(block.attn.qkv, "weight", 0.5)
    parametrize.register_parametrization(block.mlp.lins[0], "weight", nn.Tanh())
    block.mlp.lins[1].requires_grad_(False)
    out, inputs = block(x), [x, *(p for p in block.parameters() if p.requires_grad)]
    sliced()
    same_with_gradients(block(x), out, inputs)
    same_with_gradients(out, reference.block(block, x, reference.all_pairs(torch.zeros(23))), inputs)


def test_a_block_keeps_few_tensors_for_backward(device):
    if device.type != "cpu":
        pytest.skip("slicing is for the CPU")
    count = 20_000 * torch.get_num_threads()
    block, x, graph = cases.block(), torch.randn(count, DIM), pg.KNN(8)(torch.rand(count, 3))
    assert 8 * HEADS == DIM  # So the weights take as much as `x` does.
    assert saved_bytes(lambda: block(x, graph)) < 7.1 * x.nbytes
