"""The tiled kernel, against torch's own modules in float64."""

import copy

import pytest
import torch
from torch import nn

from pointgraph.kernels.cpu import tiled
from pointgraph.layers import fusion
from tests import projections
from tests.reference import close, randomised, same_with_gradients

ACTIVATIONS = [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ReLU()]


@pytest.fixture(autouse=True)
def reaches_the_kernel(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("about a CPU kernel")
    calls, forward = [], tiled._Forward.launch
    monkeypatch.setattr(tiled._Forward, "launch", lambda *given: calls.append(1) or forward(*given))
    yield
    assert calls


def fused(modules, x, residual=None, pieces=1):
    """A norm, then a linear or an MLP."""
    norm, first, *rest = modules
    mlp = {"activation": rest[0], "out_linear": rest[1]} if rest else {}
    return torch.cat(projections.fused(x, first, residual, pieces=pieces, norm=norm, **mlp), dim=1)


def identity(width):
    linear = nn.Linear(width, width, bias=False)
    nn.init.eye_(linear.weight)
    return linear


def compare(modules, x, adds_input=False, pieces=1):
    exact = copy.deepcopy(randomised(modules)).double()
    out = fused(modules, x, x if adds_input else None, pieces)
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
    modules = nn.Sequential(nn.Identity(), nn.Linear(7, 3 * width, bias=False))
    compare(modules, torch.randn(77, 7, requires_grad=True), pieces=3)


@pytest.mark.parametrize("options", [{"bias": False}, {"elementwise_affine": False}, {"eps": 0.0}, {"eps": 0.5}])
def test_norm_options(options):
    compare(nn.Sequential(nn.LayerNorm(9, **options), nn.Linear(9, 32)), torch.randn(45, 9, requires_grad=True))


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False, "eps": 0.5}])
@pytest.mark.parametrize(("rows", "width"), [(45, 9), (523, 300)])
def test_rms_norm(options, rows, width):
    modules = nn.Sequential(nn.RMSNorm(width, **options), nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))
    compare(modules, (torch.randn(rows, width) + 1).requires_grad_(), adds_input=True)


def test_frozen_and_transposed_weights():
    modules = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 20), nn.Identity(), nn.Linear(20, 8))
    modules[1].weight = nn.Parameter(torch.randn(8, 20).t())
    for frozen in modules[0].weight, modules[1].bias, modules[3].weight:
        frozen.requires_grad_(False)
    compare(modules, torch.randn(8, 70, requires_grad=True).t())


def test_a_negated_view():
    x = torch.randn(40, 6)
    close(fused([None, identity(6)], torch._neg_view(x)), -x, 0)


def test_norm_of_rows_far_from_zero():
    x = torch.randn(100, 128) + 1e4
    close(fused([nn.LayerNorm(128), identity(128)], x), nn.functional.layer_norm(x.double(), (128,)), 1e-6)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_activations_are_exact_to_rounding(act):
    x = torch.cat([torch.linspace(-12, 12, 100_000), torch.tensor([0, 1e-20, -90, 90, -1e10, 1e10])])[:, None]
    x, exact = x.requires_grad_(), x.detach().double().requires_grad_()
    out, expected = fused([None, identity(1), act, identity(1)], x), act(exact)
    close(out, expected, 3e-7)
    close(*(torch.autograd.grad(result.sum(), given)[0] for result, given in [(out, x), (expected, exact)]), 3e-7)


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_nan_stays_in_its_row(act):
    x = torch.randn(40, 6)
    x[32, 2] = torch.nan
    out = fused([None, nn.Linear(6, 6), act, nn.Linear(6, 6)], x)
    assert out[32].isnan().all() and out.isnan().sum() == 6


def test_dropout_and_row_factors():
    x, factors = torch.randn(700, 4, requires_grad=True), torch.rand(700, 1) + 1
    linear, residual = nn.Linear(4, 10), torch.randn(700, 10, requires_grad=True)
    (out,) = projections.fused(x, linear, residual, factors, dropout=0.2)
    keep = out != residual
    assert keep.float().mean().item() == pytest.approx(0.8, abs=0.02)
    same_with_gradients(
        out, residual + linear(x) * keep / 0.8 * factors, [x, residual, *linear.parameters()], tolerance=1e-4
    )


def test_the_plain_gradient_drops_the_same_cells():
    x, first, second = torch.randn(70, 6, requires_grad=True), nn.Linear(6, 50), nn.Linear(50, 6)
    parts = {"activation": nn.SiLU(), "hidden_dropout": nn.Dropout(0.3), "dropout": nn.Dropout(0.4)}
    (out,) = projections.fused(x, first, x, out_linear=second, **parts)
    plain = torch.autograd.grad(out.sum(), [x, first.weight], create_graph=True)
    for ours, theirs in zip(torch.autograd.grad(out.sum(), [x, first.weight]), plain, strict=True):
        close(ours, theirs)


def test_second_derivatives():
    modules = randomised(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6)))
    x = torch.randn(40, 6, requires_grad=True)
    slopes = [
        torch.autograd.grad(out.square().sum(), x, create_graph=True)[0] for out in (fused(modules, x), modules(x))
    ]
    same_with_gradients(*slopes, [x, *modules.parameters()], tolerance=1e-4)


def test_parts_of_the_wrong_shape_or_type_raise_as_in_torch():
    x = fused([None, nn.Linear(6, 6)], torch.randn(40, 6))
    short_bias, bool_weight = nn.Linear(6, 6), nn.Linear(6, 6)
    short_bias.bias = nn.Parameter(torch.zeros(5))
    bool_weight.weight = nn.Parameter(torch.ones(6, 6, dtype=torch.bool), requires_grad=False)
    linears = nn.Linear(5, 6), nn.Linear(6, 6).double(), short_bias, bool_weight
    for modules in [nn.LayerNorm(7), nn.Linear(6, 6)], *([nn.Identity(), linear] for linear in linears):
        with pytest.raises(RuntimeError):
            fusion.call(nn.Sequential(*modules), x)


def test_a_wide_forward_keeps_the_hidden_layer_for_torchs_products():
    modules = nn.Sequential(nn.LayerNorm(300), nn.Linear(300, 70), nn.GELU(), nn.Linear(70, 300))
    compare(modules, torch.randn(523, 300, requires_grad=True), adds_input=True)
