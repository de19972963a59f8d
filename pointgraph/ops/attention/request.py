"""What a back end is asked, and what it answers."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.patterns import Pattern


class Request(NamedTuple):
    """One attention call, with checked arguments of one dtype."""

    query: Tensor
    key: Tensor
    value: Tensor
    pattern: Pattern
    scale: float
    dropout_p: float = 0.0
    bias: Tensor | None = None
    """`(E, h)` added to a graph's logits."""
    key_bias: Tensor | None = None
    """`(S,)` added to every logit of each key."""
    edge_query: Tensor | None = None
    """`(N, h, F)`: `scale * edge_query[target] . edge_attr` is added to the logits."""
    edge_attr: Tensor | None = None
    """`(E, F)`."""
    need_weights: bool = False

    @property
    def precise_dtype(self) -> torch.dtype:
        """The type of logits and weights."""
        return torch.promote_types(self.query.dtype, torch.float32)


class Result(NamedTuple):
    out: Tensor
    edge_out: Tensor | None = None
    """`(N, h, F)` each query's weighted sum of `edge_attr`."""
    weights: Tensor | None = None
    """Before dropout: `(E, h)` for a graph, `(B, h, T, S)` for groups."""


def dropout_factors(request: Request, num_edges: int) -> Tensor | None:
    """`(E, h)` multipliers for a graph's weights. Back ends share them, so one seed gives one result."""
    if not request.dropout_p:
        return None
    ones = request.query.new_ones((num_edges, request.query.shape[1]), dtype=request.precise_dtype)
    return torch.nn.functional.dropout(ones, request.dropout_p)
