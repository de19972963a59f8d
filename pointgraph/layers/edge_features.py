"""Edge features that enter keys and values linearly, without a tensor of size edges x channels.

With a head's weights W, `q . (W e) = (W' q) . e` and `sum(a W e) = W sum(a e)`: both products move from the edges to
the points.
"""

import torch
from torch import Tensor

from pointgraph.layers.chain import Affine, apply_chain


def _by_head(weight: Tensor, heads: int) -> Tensor:
    """`(h * d, F)` as a block diagonal `(h * d, h * F)`: one matrix product is faster than h strided ones."""
    selector = torch.eye(heads, dtype=weight.dtype, device=weight.device)[:, None, :, None]
    return (weight.unflatten(0, (heads, -1))[:, :, None] * selector).flatten(2).flatten(0, 1)


def edge_queries(query: Tensor, weight: Tensor) -> Tensor:
    """`(N, h, F)`: what each head's query asks of an edge's features, given the `(h * d, F)` key weights."""
    heads = query.shape[1]
    (asked,) = apply_chain(query.flatten(1), Affine(_by_head(weight, heads).t(), None))
    return asked.unflatten(1, (heads, weight.shape[1]))


def add_edge_values(out: Tensor, edge_out: Tensor, weight: Tensor) -> Tensor:
    """`(N, h, d)` `out`, plus the mixed edge features mapped through the `(h * d, F)` value weights."""
    mapping = Affine(_by_head(weight, out.shape[1]), None)
    return apply_chain(edge_out.flatten(1), mapping, residual=out.flatten(1))[0].view(out.shape)
