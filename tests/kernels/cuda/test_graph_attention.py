import math

import pytest
import torch

import pointgraph as pg
from pointgraph.functional import attention
from pointgraph.ops.attention.dispatch import attend
from pointgraph.ops.attention.request import Request
from tests import cases, reference
from tests.reference import close, gradients, same_with_gradients

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("triton_kernels")]


@pytest.fixture(autouse=True)
def short_pieces(triton_kernels, monkeypatch):
    """So that a row of 30 edges is a hub."""
    monkeypatch.setattr("pointgraph.kernels.cuda.graph_attention.PIECE", 8)


def awkward_graph():
    target = torch.repeat_interleave(torch.tensor([0, 1, 30, 4, 5, 0]))
    return torch.stack([torch.randint(39, target.shape), target])[:, torch.randperm(len(target))]


@pytest.mark.parametrize(("heads", "size"), [(2, 8), (3, 24), (1, 64), (2, 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12), (torch.float16, 2e-3)])
def test_outputs_and_gradients_on_strided_inputs(heads, size, dtype, tolerance):
    packed = torch.randn(40, 2, heads, size, dtype=dtype, requires_grad=True)
    transposed = torch.randn(size, heads, 6, dtype=dtype, requires_grad=True)
    tensors, edge_index = (transposed.permute(2, 1, 0), *packed.unbind(1)), awkward_graph()
    bias = torch.randn(edge_index.shape[1], heads, dtype=dtype)
    bias = bias.masked_fill((edge_index[1] == 3)[:, None] | (bias > 1), -math.inf).requires_grad_()
    out = attention(*tensors, edge_index, bias=bias, scale=0.3)
    expected, _ = reference.attention(*tensors, edge_index, bias, 0.3)
    same_with_gradients(out, expected, [packed, transposed, bias], tolerance=tolerance)
    with torch.no_grad():
        assert attention(*tensors, edge_index, bias=bias, scale=0.3).equal(out)


@pytest.mark.parametrize("features", [3, 8])
def test_edge_features_and_weights(features):
    edge_index = awkward_graph()
    tensors = [torch.randn(count, 2, 8, requires_grad=True) for count in (6, 40, 40)]
    edge_attr, matrix = torch.randn(40, features, requires_grad=True), torch.randn(2, 8, features) / 3
    edge_query = torch.einsum("nhd,hdf->nhf", tensors[0], matrix)
    request = Request(*tensors, pg.Graph(edge_index, (40, 6)), 8**-0.5, edge_query=edge_query, edge_attr=edge_attr)
    out, edge_out, weights = attend(request._replace(need_weights=True))
    term = torch.einsum("ef,hdf->ehd", edge_attr.double(), matrix.double())
    expected, expected_weights = reference.attention(*tensors, edge_index, edge_keys=term, edge_values=term)
    same_with_gradients(out + torch.einsum("nhf,hdf->nhd", edge_out, matrix), expected, [*tensors, edge_attr])
    same_with_gradients(weights, expected_weights, [*tensors, edge_attr])


@pytest.mark.parametrize("name", ["block-edge_dim", "block-relative", "conv-edges"])
def test_layers_with_dropout_equal_the_scatter_back_end(name):
    case, results = cases.make(name, p=0.3), []
    inputs = [case.x, *(value.requires_grad_() for key, value in case.keywords.items() if key in ("pos", "edge_attr"))]
    for backend in "fused", "scatter":
        torch.manual_seed(1)
        with pg.attention_backend(backend):
            results.append(case())
    same_with_gradients(*results, [*inputs, *case.module.parameters()], tolerance=1e-4)


def test_float16_logits_past_its_range():
    query, key, value = (torch.randn(count, 2, 8).half() for count in (6, 40, 40))
    edge_index = awkward_graph()
    out = attention(query * 300, key * 300, value, edge_index)
    close(out, reference.attention(query * 300, key * 300, value, edge_index)[0], 2e-3)


@pytest.mark.parametrize(("targets", "sources"), [(0, 3), (3, 0), (1, 1)])
def test_no_edges(targets, sources):
    tensors = [torch.randn(count, 2, 8, requires_grad=True) for count in (targets, sources, sources)]
    out = attention(*tensors, torch.empty(2, 0, dtype=torch.long))
    assert not any(tensor.any() for tensor in (out, *gradients(out, tensors)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12), (torch.float16, 4e-3)])
def test_hubs_on_both_sides_are_split(dtype, tolerance, monkeypatch):
    monkeypatch.setattr("pointgraph.kernels.cuda.graph_attention.PIECE", 4)
    degrees = torch.tensor([3, 4, 0, 5, 7, 8, 9, 41, 1, 12, 4])  # Rows start at every place in a piece.
    target = torch.repeat_interleave(degrees)
    edge_index = torch.stack([target[torch.randperm(94)], target])[:, torch.randperm(94)]
    tensors = [torch.randn(11, 2, 8, dtype=dtype, requires_grad=True) for _ in range(3)]
    edge_attr, matrix = torch.randn(94, 3, dtype=dtype, requires_grad=True), torch.randn(2, 8, 3, dtype=dtype) / 3
    precise = torch.promote_types(dtype, torch.float32)
    bias = torch.randn(94, 2, dtype=precise).masked_fill((edge_index[1] == 6)[:, None], -math.inf).requires_grad_()
    edge_query = torch.einsum("nhd,hdf->nhf", tensors[0], matrix)
    request = Request(*tensors, pg.Graph(edge_index, 11), 0.3, bias=bias, edge_query=edge_query, edge_attr=edge_attr)
    out, edge_out, weights = attend(request._replace(need_weights=True))
    term = torch.einsum("ef,hdf->ehd", edge_attr.double(), matrix.double())
    expected, expected_weights = reference.attention(*tensors, edge_index, bias, 0.3, term, term)
    out, inputs = out + torch.einsum("nhf,hdf->nhd", edge_out, matrix), [*tensors, edge_attr, bias]
    same_with_gradients(out, expected, inputs, tolerance=tolerance)
    same_with_gradients(weights, expected_weights, inputs, tolerance=tolerance)


def test_no_thread_walks_a_whole_hub(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("only the interpreter calls helpers through Python, where they can be counted")
    from pointgraph.kernels.cuda import graph_attention, launch

    steps, edge, start = [], graph_attention._edge, launch.launch
    monkeypatch.setattr(graph_attention, "_edge", lambda *given: steps.append(steps.pop() + 1) or edge(*given))
    monkeypatch.setattr(launch, "launch", lambda *given, **options: steps.append(0) or start(*given, **options))
    tensors = [torch.randn(1, 1, 8, requires_grad=True) for _ in range(3)]
    attention(*tensors, torch.zeros(2, 200, dtype=torch.long)).sum().backward()
    assert 0 < max(steps) <= 16


def test_a_mask_of_the_lowest_number_still_gives_weights():
    tensors, edge_index = [torch.randn(count, 2, 8, requires_grad=True) for count in (6, 40, 40)], awkward_graph()
    out = attention(*tensors, edge_index, bias=torch.full((40,), torch.finfo().min))
    same_with_gradients(out, reference.attention(*tensors, edge_index, scale=0)[0], tensors[2:])


@pytest.mark.parametrize("name", ["block-edges", "block-rope", "block-ragged", "conv-edges"])
def test_gradients_that_have_no_memory_or_other_strides(name):
    case = cases.make(name)
    assert not torch.autograd.grad(case().sgn().sum(), case.x)[0].any()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], dim=-1)[..., 0], lambda t: t):
        out = case()
    same_with_gradients(out, case(), [case.x, *case.module.parameters()])


def test_a_hub_of_real_size(monkeypatch):
    monkeypatch.setattr("pointgraph.kernels.cuda.graph_attention.PIECE", 128)
    tensors = [torch.randn(3, 1, 8, requires_grad=True) for _ in range(3)]
    edge_index = torch.randint(3, (2, 400)) * (torch.rand(400) < 0.2)
    same_with_gradients(attention(*tensors, edge_index), reference.attention(*tensors, edge_index)[0], tensors)
