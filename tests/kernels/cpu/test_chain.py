"""The chain kernel, against torch's own modules in float64."""

import copy

import pytest
import torch
from torch import nn

from pointgraph.layers.chain import Dropout, apply_chain
from pointgraph.ops import compiled_chain
from tests.reference import close, randomised, same_with_gradients

ACTIVATIONS = [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ReLU()]


@pytest.fixture(autouse=True)
def reaches_the_kernel(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("about a CPU kernel")
    calls, forward = [], compiled_chain.forward
    monkeypatch.setattr(compiled_chain, "forward", lambda *given: calls.append(1) or forward(*given))
    yield
    assert calls


def compare(modules, x, adds_input=False, pieces=1):
    exact = copy.deepcopy(randomised(modules)).double()
    out = torch.cat(apply_chain(x, modules, residual=x if adds_input else None, pieces=pieces), dim=1)
    expected = exact(x.double()) + (x.double() if adds_input else 0)
    ours, theirs = ([x, *(p for p in each.parameters() if p.requires_grad)] for each in (modules, exact))
    upstream = torch.rand(out.shape)  # Of one sign, so that a bias's gradient does not cancel to rounding noise.
    grads = torch.autograd.grad(out, ours, upstream), torch.autograd.grad(expected, theirs, upstream.double())
    for actual, wanted in [(out, expected), *zip(*grads, strict=True)]:
        assert (actual - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("rows", [1, 31, 32, 33, 200, 5003])
@pytest.mark.parametrize(("width", "hidden"), [(3, 1), (13, 37), (48, 96), (64, 256)])
def test_any_shape(rows, width, hidden):
    modules = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
    compare(modules, torch.randn(rows, width, requires_grad=True), adds_input=True)


@pytest.mark.parametrize("width", [5, 16, 24])
def test_pieces(width):
    compare(nn.Sequential(nn.Linear(7, 3 * width, bias=False)), torch.randn(77, 7, requires_grad=True), pieces=3)


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}, {"eps": 0.0}, {"eps": 0.5}])
def test_norm_options_in_any_place(options):
    modules = nn.Sequential(nn.LayerNorm(9, **options), nn.SiLU(), nn.Linear(9, 32), nn.LayerNorm(32, **options))
    compare(modules, torch.randn(45, 9, requires_grad=True))


def test_frozen_and_transposed_weights():
    modules = nn.Sequential(nn.Linear(8, 20), nn.LayerNorm(20), nn.Linear(20, 8))
    modules[0].weight = nn.Parameter(torch.randn(8, 20).t())
    for frozen in modules[0].bias, modules[1].weight, modules[2].weight:
        frozen.requires_grad_(False)
    compare(modules, torch.randn(8, 70, requires_grad=True).t())


def test_norm_of_rows_far_from_zero():
    x = torch.randn(100, 128) + 1e4
    close(apply_chain(x, nn.LayerNorm(128))[0], nn.functional.layer_norm(x.double(), (128,)), 1e-6)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations_are_exact_to_rounding(act):
    x = torch.cat([torch.linspace(-12, 12, 100_000), torch.tensor([0, 1e-20, -90, 90, -1e10, 1e10])])[:, None]
    x, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    out, expected = apply_chain(x, act)[0], act(exact)
    close(out, expected, 3e-7)
    close(*(torch.autograd.grad(result.sum(), given)[0] for result, given in [(out, x), (expected, exact)]), 3e-7)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_nan_stays_in_its_row(act):
    x = torch.randn(40, 6)
    x[32, 2] = torch.nan
    (out,) = apply_chain(x, nn.Linear(6, 6), act)
    assert out[32].isnan().all() and out.isnan().sum() == 6


@pytest.mark.parametrize("columns", [1, 10])
def test_dropout_masks(columns):
    x, keep = torch.randn(70, 4, requires_grad=True), torch.rand(70, columns) < 0.6
    linear, residual = nn.Linear(4, 10), torch.randn(70, 10, requires_grad=True)
    (out,) = apply_chain(x, linear, Dropout(0.2, keep), residual=residual)
    same_with_gradients(out, residual + linear(x) * keep / 0.8, [x, residual, *linear.parameters()])


def test_second_derivatives():
    modules, x = randomised(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.GELU())), torch.randn(40, 6)
    outs = apply_chain(x.requires_grad_(), modules)[0], modules(x)
    slopes = [torch.autograd.grad(out.square().sum(), x, create_graph=True)[0] for out in outs]
    same_with_gradients(*slopes, [x, *modules.parameters()], tolerance=1e-4)


def test_parts_of_the_wrong_shape_or_type_raise_as_in_torch():
    x = torch.randn(40, 6)
    short_bias, bool_weight = nn.Linear(6, 6), nn.Linear(6, 6)
    short_bias.bias = nn.Parameter(torch.zeros(5))
    bool_weight.weight = nn.Parameter(torch.ones(6, 6, dtype=torch.bool), requires_grad=False)
    for part in nn.Linear(5, 6), nn.LayerNorm(7), nn.Linear(6, 6).double(), short_bias, bool_weight:
        with pytest.raises(RuntimeError):
            apply_chain(x, nn.ReLU(), part)
