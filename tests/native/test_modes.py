"""Every layer and pattern under PyTorch's modes and tools."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import pointgraph as pg
from tests import cases
from tests.reference import DIM, close, gradients, ragged, same_with_gradients

each_case = pytest.mark.parametrize("name", cases.ALL)


def relative_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


@each_case
def test_second_derivatives(name, device):
    case = cases.make(name, size=4, dtype=torch.float64)
    floats = [key for key, value in case.keywords.items() if torch.is_tensor(value) and value.is_floating_point()]
    if name.endswith(("knn", "radius", "window")):
        floats = []  # Their `pos` only picks the neighbours.

    def call(x, *values):
        return case.module(x, **case.keywords | dict(zip(floats, values, strict=True)))

    inputs = case.x, *(case.keywords[key].requires_grad_() for key in floats)
    needs_torchs_math = device.type != "cpu"
    with sdpa_kernel(SDPBackend.MATH) if needs_torchs_math else nullcontext():
        assert all(grad.any() for grad in gradients(call(*inputs), inputs))
        assert torch.autograd.gradcheck(call, inputs, fast_mode=True, nondet_tol=1e-12)
        assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("encoding", ["rope", "relative"])
def test_training_on_forces(encoding):
    block, x = cases.block(pos_encoding=encoding, neighborhood=pg.KNN(4)).double(), torch.randn(9, DIM).double()
    pos, losses = torch.rand(9, 3, dtype=torch.float64, requires_grad=True), []
    for backend in "fused", "scatter":
        with pg.attention_backend(backend):
            losses.append(
                torch.autograd.grad(block(x, pos=pos).square().sum(), pos, create_graph=True)[0].square().sum()
            )
    same_with_gradients(*losses, [pos, *block.parameters()], tolerance=1e-9)


@each_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["autocast", "module"])
def test_half_precision(name, dtype, mode, device):
    case = cases.make(name)
    expected = case()
    (expected_grad,) = gradients(expected, [case.x])
    if mode == "module":
        case.module.to(dtype)
        if "memory" in case.keywords:
            case.keywords["memory"] = case.keywords["memory"].to(dtype)
    with torch.autocast(device.type, dtype, enabled=mode == "autocast"):
        out = case(x=case.x if mode == "autocast" else case.x.to(dtype))
    assert mode == "autocast" or out.dtype == dtype
    assert relative_error(out, expected) < 3 * torch.finfo(dtype).eps
    # Rounding can flip a ReLU or a maximum, which moves a gradient by more than it moves the output.
    assert relative_error(gradients(out, [case.x])[0], expected_grad) < 0.15


@each_case
def test_eval_is_repeatable_in_every_grad_mode(name):
    case = cases.make(name, p=0.3)
    case.module.eval()
    state, expected = torch.get_rng_state(), case()
    for mode in nullcontext, torch.no_grad, torch.inference_mode:
        with mode():
            close(case(), expected, 0 if case.x.is_cpu else 1e-6)
    assert torch.get_rng_state().equal(state)


@each_case
def test_one_seed_gives_the_same_bits(name, device):
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        case = cases.make(name, p=0.2, size=300)
        runs.append([out := case(), *gradients(out, [case.x, *case.module.parameters()])])
    for first, second in zip(*runs, strict=True):
        close(first, second, 0 if device.type == "cpu" else 1e-4)


@each_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_with_dropout(name, reentrant):
    case, grads = cases.make(name, p=0.3), []
    for call in (lambda x: case(x=x)), (lambda x: checkpoint(lambda x: case(x=x), x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        case.x.grad = None
        call(case.x).square().sum().backward()
        grads.append(case.x.grad)
    close(*grads, 1e-6)


@each_case
def test_copies_and_construction_on_the_meta_device(name, device):
    case = cases.make(name)
    with torch.device("meta"):
        deferred = cases.build(name)
    assert all(parameter.is_meta for parameter in deferred.parameters())
    for parameter in deferred.to_empty(device=device).parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    getattr(deferred, "layer", deferred).reset_parameters()
    assert case(deferred).isfinite().all()
    deferred.load_state_dict(case.module.state_dict())
    for module in copy.deepcopy(case.module), pickle.loads(pickle.dumps(case.module)), deferred:
        close(case(module), case(), 1e-6)


@each_case
def test_non_contiguous_inputs_and_int32_indices(name):
    def awkward(value):
        if not torch.is_tensor(value):
            return value
        value = value.int() if value.dtype == torch.int64 else value
        return torch.stack([value, value], dim=-1)[..., 0]

    case = cases.make(name)
    out = case.module(awkward(case.x), **{key: awkward(value) for key, value in case.keywords.items()})
    same_with_gradients(out, case(), [case.x])


@pytest.mark.parametrize("name", [name for name in cases.ALL if name.endswith(("edges", "conv"))])
def test_pygs_edge_index(name):
    case = cases.make(name)
    wrapped = {key: EdgeIndex(value) for key, value in case.keywords.items() if key.endswith(("edge_index", "mask"))}
    same_with_gradients(case.module(case.x, **case.keywords | wrapped), case(), [case.x])


@pytest.mark.parametrize(
    "name",
    ["block-edges", "block-prepared", "block-relative", "block-dense", "block-ragged", "block-knn", "block-window"],
)
def test_torch_func(name):
    case = cases.make(name)
    (expected,) = torch.autograd.grad(case().square().sum(), case.x)
    gradient = torch.func.grad(lambda x: case(x=x).square().sum())
    close(gradient(case.x), expected)
    with sdpa_kernel(SDPBackend.MATH):
        close(torch.func.vmap(gradient)(torch.stack([case.x, -case.x]))[0], expected)


@pytest.mark.parametrize("name", ["block-edges", "block-relative", "block-rope", "block-ragged", "decoder-ragged"])
def test_batched_gradients(name):
    case = cases.make(name)
    out = case()
    upstream = torch.randn(2, *out.shape)
    (batched,) = torch.autograd.grad(out, case.x, upstream, retain_graph=True, is_grads_batched=True)
    close(batched[1], torch.autograd.grad(out, case.x, upstream[1])[0])


@pytest.mark.parametrize("name", ["block-edges", "block-ragged", "conv-edges"])
def test_a_gradient_of_zeros_that_has_no_memory(name):
    case = cases.make(name)
    assert not torch.autograd.grad(case().sgn().sum(), case.x)[0].any()


@pytest.mark.parametrize("name", ["block-edges", "block-ragged"])
def test_settings_that_a_schedule_sets_to_numpy_numbers(name):
    case, outs = cases.make(name), []
    for number in float, np.float64, np.float32:
        attention = case.module.attn
        attention.scale, attention.attn_drop.p, attention.proj_drop.p = number(0.5), number(0.25), number(0.25)
        torch.manual_seed(1)
        outs.append(case())
    for out in outs[1:]:
        same_with_gradients(out, outs[0], [case.x])


@pytest.mark.parametrize("name", ["block-edges", "block-masked", "block-ragged", "block-relative", "block-rope"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("choose", [pg.disable_kernels, partial(pg.attention_backend, "padded")])
@pytest.mark.parametrize("place", ["around the forward", "around the backward", "inside"])
def test_a_checkpoint_repeats_the_choices_of_its_forward(name, reentrant, choose, place):
    case, grads = cases.make(name, p=0.3), []
    if name == "block-relative" and choose is not pg.disable_kernels:
        choose = partial(pg.attention_backend, "scatter")

    def within(here):
        return choose() if here == place else nullcontext()

    def run(x):
        x = case(x=x)
        with within("inside"):
            return case(x=x)

    for call in run, partial(checkpoint, run, use_reentrant=reentrant):
        torch.manual_seed(1)
        case.x.grad = None
        with within("around the forward"):
            loss = call(case.x).square().sum()
        with within("around the backward"):
            loss.backward()
        grads.append(case.x.grad)
    close(*grads, 1e-6)


@pytest.mark.parametrize(
    "watcher", [partial(pg.attention_backend, "scatter"), BaseTorchFunctionMode, torch.profiler.profile]
)
def test_a_models_own_checkpoints_outlive_a_mode(watcher):
    model, (x, pos, _) = pg.PointEncoder(DIM, 3, 0.2, (DIM,), 1, checkpoint=True), ragged([30])
    with watcher():
        out = model(x, pos)
    same_with_gradients(out, model(x, pos), list(model.parameters()))


@pytest.mark.parametrize("learned", ["mask", "key_padding_mask", "pos"])
def test_the_back_end_does_not_depend_on_the_grad_mode(learned):
    layer, x = pg.Attention(DIM, 2, attn_dropout=0.3, pos_encoding="rope"), torch.randn(2, 20, DIM)
    keywords = {"mask": torch.randn(2, 20, 20), "key_padding_mask": torch.randn(2, 20), "pos": torch.rand(2, 20, 3)}
    outs = []
    for trains in False, True:
        torch.manual_seed(1)
        keywords[learned].requires_grad_(trains)
        outs.append(layer(x, **keywords))
    close(*outs, 0)


@each_case
def test_saved_tensors_may_come_back_with_other_strides(name):
    case = cases.make(name)

    def spread(tensor):  # Torch's own norms misread their columns of statistics.
        return tensor if tensor.shape[-1:] == (1,) else torch.stack([tensor, tensor], dim=-1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(spread, lambda tensor: tensor):
        out = case()
    same_with_gradients(out, case(), [case.x, *case.module.parameters()])
