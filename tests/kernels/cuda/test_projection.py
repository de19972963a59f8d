import copy

import pytest
import torch
from torch import nn

from tests import cases, reference
from tests.projections import fused
from tests.reference import close, gradients, randomised

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]
TOLERANCES = {"float32": 1e-5, "half": 2e-3, "autocast": 2e-3}


@pytest.fixture(autouse=True)
def reaches_the_kernel(monkeypatch):
    from pointgraph.kernels.cuda import projection

    calls, forward = [], projection.forward
    monkeypatch.setattr(projection, "forward", lambda *given: calls.append(1) or forward(*given))
    yield
    assert calls


def compare(mode, modules, run, expect, *tensors):
    """`run(modules, *tensors)` against `expect` on float64 copies, with every gradient."""
    dtype = torch.float16 if mode == "half" else torch.float32
    modules, tensors = randomised(modules).to(dtype), [tensor.to(dtype).requires_grad_() for tensor in tensors]
    exact = copy.deepcopy(modules).double()
    with torch.autocast(tensors[0].device.type, torch.float16, enabled=mode == "autocast"):
        out = run(modules, *tensors)
    expected, upstream = expect(exact, *[tensor.double() for tensor in tensors]), torch.rand(out.shape)
    ours, theirs = ([*tensors, *(p for p in each.parameters() if p.requires_grad)] for each in (modules, exact))
    grads = (
        torch.autograd.grad(out, ours, upstream.to(out.dtype)),
        torch.autograd.grad(expected, theirs, upstream.double()),
    )
    for actual, wanted in [(out, expected), *zip(*grads, strict=True)]:
        assert (actual.double() - wanted).norm() <= TOLERANCES[mode] * wanted.double().norm()


def mlp(modules, x, adds_input=True):
    norm, first, act, second = modules
    return fused(x, first, x if adds_input else None, norm=norm, activation=act, out_linear=second)[0]


@pytest.mark.parametrize(
    ("mode", "width", "hidden"),
    [("float32", 13, 37), ("float32", 48, 96), ("half", 48, 192), ("autocast", 96, 384), ("autocast", 128, 64)],
)
def test_mlps_of_any_width(mode, width, hidden):
    modules = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
    compare(mode, modules, mlp, lambda exact, x: x + exact(x), torch.randn(70, width))


@pytest.mark.parametrize("mode", TOLERANCES)
def test_rms_norm(mode):
    modules = nn.Sequential(nn.RMSNorm(13), nn.Linear(13, 37), nn.GELU(), nn.Linear(37, 13))
    compare(mode, modules, mlp, lambda exact, x: x + exact(x), torch.randn(70, 13) + 1)


@pytest.mark.parametrize("act", [nn.GELU("tanh"), nn.SiLU(), nn.ReLU(), nn.Identity()], ids=str)
def test_activations_without_a_norm_or_biases(act):
    modules = nn.Sequential(nn.Identity(), nn.Linear(7, 40, bias=False), act, nn.Linear(40, 3, bias=False))
    compare("float32", modules, lambda given, x: mlp(given, x, False), lambda exact, x: exact(x), 3 * torch.randn(9, 7))


@pytest.mark.parametrize("mode", TOLERANCES)
@pytest.mark.parametrize(
    ("width", "options"), [(48, {}), (5, {"bias": False}), (64, {"elementwise_affine": False, "eps": 0.0})]
)
def test_a_linear_in_three_pieces(mode, width, options):
    def run(modules, x):
        return torch.cat(fused(x, modules[1], norm=modules[0], pieces=3), dim=1)

    modules = nn.Sequential(nn.LayerNorm(width, **options), nn.Linear(width, 3 * width))
    compare(mode, modules, run, lambda exact, x: exact(x), torch.randn(width, 70).t())


@pytest.mark.parametrize("mode", TOLERANCES)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_linear_with_a_residual_and_row_factors(mode, frozen):
    linear, factors = nn.Linear(20, 72), torch.rand(70, 1)
    linear.weight.requires_grad_(not frozen)
    compare(
        mode,
        linear,
        lambda given, x, residual: fused(x, given, residual, factors)[0],
        lambda exact, x, residual: residual + factors * exact(x),
        torch.randn(70, 20),
        torch.randn(70, 72),
    )


def test_dropout_is_that_of_the_plain_definition():
    x, modules = torch.randn(200, 20, requires_grad=True), nn.Sequential(nn.Linear(20, 70), nn.Linear(70, 20))
    hidden = {"activation": nn.SiLU(), "hidden_dropout": nn.Dropout(0.3), "out_linear": modules[1]}
    inputs = [x, *modules.parameters()]
    for (out,) in (fused(x, modules[0], dropout=nn.Dropout(0.4), **parts) for parts in (hidden, {})):
        assert (out == 0).float().mean().item() == pytest.approx(0.4, abs=0.03)
        plain = torch.autograd.grad(out.square().sum(), inputs, create_graph=True, materialize_grads=True)
        for ours, theirs in zip(
            torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True), plain, strict=True
        ):
            close(ours, theirs, 1e-4)


def test_no_rows():
    linear, x = nn.Linear(4, 6), torch.empty(0, 4, requires_grad=True)
    assert not any(grad.any() for grad in gradients(fused(x, linear)[0], [x, *linear.parameters()]))


@pytest.mark.parametrize("name", ["block-edges", "block-ragged"])
def test_a_block_and_its_one_product_for_qkv(name, monkeypatch):
    from pointgraph.kernels.cuda import projection

    wholes, joined, case = [], projection.joined, cases.make(name)
    monkeypatch.setattr(projection, "joined", lambda pieces: wholes.append(joined(pieces)) or wholes[-1])
    edge_index = case.keywords.get("edge_index", reference.all_pairs(case.keywords["batch"]))
    expected = reference.block(randomised(case.module), case.x, edge_index)
    reference.same_with_gradients(case(), expected, [case.x, *case.module.parameters()], tolerance=1e-4)
    assert wholes[-1].shape == (len(case.x), 3 * reference.DIM)
