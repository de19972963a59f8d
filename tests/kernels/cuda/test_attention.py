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


def awkward_graph():
    target = torch.repeat_interleave(torch.tensor([0, 1, 300, 4, 5, 0]))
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
    edge_attr, matrix = torch.randn(310, features, requires_grad=True), torch.randn(2, 8, features) / 3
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
