"""The epilogue kernel, and the wide linears and MLPs that run on it, against torch's own modules in float64."""

import copy

import pytest
import torch
from torch import nn

import pointgraph as pg
from pointgraph.layers import fusion
from pointgraph.layers.epilogues import LayerScale
from tests.accelerator import as_accelerator
from tests.kernels.cuda.test_projection import TOLERANCES, compare, mlp
from tests.projections import fused
from tests.reference import close, gradients, ragged, randomised, same_with_gradients

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]
each_mode = pytest.mark.parametrize("mode", TOLERANCES)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    from pointgraph.kernels.cuda import epilogue

    calls, launch = [], epilogue._launch
    monkeypatch.setattr(epilogue, "_launch", lambda *given: calls.append(1) or launch(*given))
    yield calls
    assert calls


@each_mode
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, lambda _: nn.Identity()])
def test_a_wide_mlp(mode, norm):
    modules = nn.Sequential(norm(140), nn.Linear(140, 300), nn.GELU(), nn.Linear(300, 140))
    compare(mode, modules, mlp, lambda exact, x: x + exact(x), torch.randn(37, 140))


@each_mode
@pytest.mark.parametrize("bias", [False, True])
def test_a_wide_linear_in_three_pieces(mode, bias):
    def run(modules, x):
        first, second, third = fused(x, modules[1], norm=modules[0], pieces=3)
        return torch.cat([first * 2, second, third], dim=1)

    modules = nn.Sequential(nn.LayerNorm(130), nn.Linear(130, 3 * 20, bias=bias))
    factors = torch.tensor([2.0] * 20 + [1.0] * 40)
    compare(mode, modules, run, lambda exact, x: exact(x) * factors, torch.randn(130, 37).t())


@each_mode
@pytest.mark.parametrize("frozen", [False, True])
def test_a_wide_linear_with_a_residual_and_row_factors(mode, frozen):
    linear, factors = nn.Linear(130, 7), torch.rand(37, 1)
    linear.weight.requires_grad_(not frozen)
    compare(
        mode,
        linear,
        lambda given, x, residual: fused(x, given, residual, factors)[0],
        lambda exact, x, residual: residual + factors * exact(x),
        torch.randn(37, 130),
        torch.randn(37, 7),
    )


def test_wide_dropout_is_that_of_the_plain_definition():
    x, first, second = torch.randn(70, 80, requires_grad=True), nn.Linear(80, 300), nn.Linear(300, 80)
    parts = {"activation": nn.SiLU(), "hidden_dropout": nn.Dropout(0.3), "dropout": nn.Dropout(0.4)}
    (out,), inputs = fused(x, first, out_linear=second, **parts), [x, *first.parameters(), *second.parameters()]
    assert (out == 0).float().mean().item() == pytest.approx(0.4, abs=0.03)
    plain = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
    for ours, theirs in zip(torch.autograd.grad(out.square().sum(), inputs), plain, strict=True):
        close(ours, theirs, 1e-4)


def test_wide_layers_take_no_rows():
    modules = nn.Sequential(nn.LayerNorm(70), nn.Linear(70, 9), nn.GELU(), nn.Linear(9, 70))
    x = torch.empty(0, 70, requires_grad=True)
    assert not any(grad.any() for grad in gradients(mlp(modules, x), [x, *modules.parameters()]))


@each_mode
@pytest.mark.parametrize("after", [nn.LayerNorm, nn.RMSNorm, lambda width: LayerScale(width, 0.5)])
def test_a_norm_or_scale_after_a_linear_takes_its_bias_and_the_residual(mode, after):
    compare(
        mode,
        nn.Sequential(nn.Linear(9, 20), after(20)),
        lambda given, x, residual: fusion.call(given[0], x, residual, given[1]),
        lambda exact, x, residual: residual + exact(x),
        torch.randn(37, 9),
        torch.randn(37, 20),
    )


@each_mode
@pytest.mark.parametrize("width", [1, 48, 600])
def test_a_norm_with_its_activation(mode, width):
    modules = nn.Sequential(nn.RMSNorm(width, 0.5) if width == 1 else nn.LayerNorm(width), nn.GELU())
    run = lambda given, x: fusion.call_norm(given[0], x, given[1])  # noqa: E731
    compare(mode, modules, run, lambda exact, x: exact(x), torch.randn(37, width) + 3)


@pytest.mark.parametrize(("size", "encoding"), [(8, "rope"), (4, "rope"), (6, None)])
def test_qk_norm_and_the_rotation_take_one_launch_each_way(size, encoding, launches):
    layer, (x, pos, batch) = randomised(pg.Attention(2 * size, 2, pos_encoding=encoding, qk_norm=True)), ragged([9, 5])
    x, exact = x[:, : 2 * size].requires_grad_(), copy.deepcopy(layer).double()
    out = layer(x, batch=batch, pos=pos)
    with pg.disable_kernels():
        expected = exact(x.double(), batch=batch, pos=pos)
    same_with_gradients(out, expected, [x, *layer.parameters()], [x, *exact.parameters()], tolerance=1e-4)
    assert len(launches) == 4


@pytest.mark.parametrize("variant", ["ptv3", "sonata"])
def test_a_small_model_has_the_gradients_of_its_plain_definition(variant):
    options = {"variant": variant, "layer_scale": 0.5, "shuffle_orders": False, "drop_path": 0.0}
    model, (x, pos, batch) = pg.PointTransformerV3(4, 3, 0.2, (16, 80), 1, (16,), **options), ragged([14, 9], dim=4)
    with as_accelerator():
        out = model(x, pos, batch)
    with pg.disable_kernels():
        same_with_gradients(out, model(x, pos, batch), list(model.parameters()), tolerance=1e-3)
