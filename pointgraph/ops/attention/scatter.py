"""Graph attention in plain tensor operations: any device, any derivative, and exportable."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from pointgraph.kernels.operands import GraphAttention
from pointgraph.ops.attention.request import Request, Result, dropout_factors
from pointgraph.patterns import Graph
from pointgraph.runtime.modes import Modes


def run(request: Request, modes: Modes) -> Result | str:
    if not isinstance(graph := request.pattern, Graph):
        return "it takes graphs"
    on_weights = dropout_factors(request, graph.num_edges).mul if request.dropout_p else request.on_weights
    return along_edges(request, graph.edge_index, on_weights)


def segment_softmax(logits: Tensor, index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The softmax of `(E, h)` logits within each segment, and each segment's log-sum-exp.

    PyG's `softmax` gives NaN for a segment that is all `-inf`; here its weights are zero.
    """
    lowest = logits.new_full((count, logits.shape[1]), torch.finfo(logits.dtype).min)
    top = lowest.scatter_reduce(0, index[:, None].expand_as(logits), logits.detach(), "amax")
    weights = (logits - top.index_select(0, index)).exp()
    total = scatter(weights, index, 0, count)
    empty = total == 0
    total = total.masked_fill(empty, 1)
    return weights / total.index_select(0, index), (top + total.log()).masked_fill(empty, -torch.inf)


def along_edges(
    given: Request | GraphAttention, edge_index: Tensor, on_weights: Callable[[Tensor], Tensor] | None
) -> Result:
    """The definition that the kernels follow."""
    query, key, value, bias = given.query, given.key, given.value, given.bias
    edge_query, edge_attr, scale = given.edge_query, given.edge_attr, given.scale
    source, target, count = edge_index[0], edge_index[1], query.shape[0]
    precise = torch.promote_types(query.dtype, torch.float32)
    logits = (query.to(precise).index_select(0, target) * key.to(precise).index_select(0, source)).sum(-1)
    if edge_query is not None and edge_attr is not None:
        logits = logits + (edge_query.to(precise).index_select(0, target) * edge_attr[:, None]).sum(-1)
    weights, _ = segment_softmax(logits * scale if bias is None else logits * scale + bias, target, count)
    kept = (weights if on_weights is None else on_weights(weights))[:, :, None]
    out = scatter(kept * value.index_select(0, source), target, 0, count).to(query.dtype)
    edge_out = None if edge_attr is None else scatter(kept * edge_attr[:, None], target, 0, count).to(query.dtype)
    return Result(out, edge_out, weights)
