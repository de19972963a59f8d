"""Graph attention in plain tensor operations: any device, any derivative, and exportable."""

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from pointgraph.ops.attention.request import Request, Result, dropout_factors
from pointgraph.patterns import Graph


def refusal(request: Request) -> str | None:
    """Why this back end cannot serve `request`, if it cannot."""
    return None if isinstance(request.pattern, Graph) else "it takes graphs"


def run(request: Request) -> Result:
    assert isinstance(request.pattern, Graph)
    keep = dropout_factors(request, request.pattern.num_edges)
    tensors = request.query, request.key, request.value, request.bias, request.edge_query, request.edge_attr
    return attend(*tensors, keep, request.pattern.edge_index, request.scale)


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


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, edge_query: Tensor | None, edge_attr: Tensor | None,
    keep: Tensor | None, edge_index: Tensor, scale: float,
) -> Result:  # fmt: skip
    """The definition that the fused kernels follow."""
    source, target, count = edge_index[0], edge_index[1], query.shape[0]
    precise = torch.promote_types(query.dtype, torch.float32)
    logits = (query.to(precise).index_select(0, target) * key.to(precise).index_select(0, source)).sum(-1)
    if edge_query is not None and edge_attr is not None:
        logits = logits + (edge_query.to(precise).index_select(0, target) * edge_attr[:, None]).sum(-1)
    weights, _ = segment_softmax(logits * scale if bias is None else logits * scale + bias, target, count)
    kept = (weights if keep is None else weights * keep)[:, :, None]
    out = scatter(kept * value.index_select(0, source), target, 0, count).to(query.dtype)
    edge_out = None if edge_attr is None else scatter(kept * edge_attr[:, None], target, 0, count).to(query.dtype)
    return Result(out, edge_out, weights)
