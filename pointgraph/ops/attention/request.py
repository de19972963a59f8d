"""What a back end is asked, and what it answers."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.kernels.operands import precise_dtype
from pointgraph.patterns import Graph, Pattern
from pointgraph.runtime.checks import check_device, check_float_tensor

MAX_HEAD_SIZE = 1024
"""Kernels unroll a head, so compile time grows with it. Edge features have the same limit."""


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
    on_weights: Callable[[Tensor], Tensor] | None = None
    """The caller's own code, in place of dropout."""

    @property
    def precise_dtype(self) -> torch.dtype:
        """The type of logits and weights."""
        return precise_dtype(self.query)

    def widened(self) -> "Request":
        """The same in float32, for a kernel that cannot read its type."""
        request = self._replace(query=self.query.float(), key=self.key.float(), value=self.value.float())
        if self.edge_query is None or self.edge_attr is None:
            return request
        return request._replace(edge_query=self.edge_query.float(), edge_attr=self.edge_attr.float())

    def kernel_refusal(self, kernel: ModuleType | None) -> str | None:
        """What stops `kernel`, if it exists, from serving."""
        if kernel is None:
            return f"kernels are disabled, missing for {self.query.device.type}, or barred by export or torch.func"
        if self.value.shape[2] != self.query.shape[2] or self.on_weights is not None:
            return "values and keys differ in size, or `attn_drop` has to be called"
        if max(self.query.shape[2], 0 if self.edge_attr is None else self.edge_attr.shape[1]) > MAX_HEAD_SIZE:
            return f"heads and edge features are limited to {MAX_HEAD_SIZE} channels"
        return None


class Result(NamedTuple):
    out: Tensor
    edge_out: Tensor | None = None
    """`(N, h, F)` each query's weighted sum of `edge_attr`."""
    weights: Tensor | None = None
    """Before dropout: `(E, h)` for a graph, `(B, h, T, S)` for groups."""


def dropout_factors(request: Request, num_edges: int) -> Tensor:
    """`(E, h)` multipliers for a graph's weights. Back ends share them, so one seed gives one result."""
    ones = request.query.new_ones((num_edges, request.query.shape[1]), dtype=request.precise_dtype)
    return torch.nn.functional.dropout(ones, request.dropout_p)


def read_bias(bias: Tensor, request: Request) -> Tensor:
    """The caller's bias as `(E, h)`."""
    if not isinstance(request.pattern, Graph):
        raise ValueError("`bias` is per edge, so `pattern` must be a graph; for whole clouds, pass a float mask")
    check_device("bias", check_float_tensor("bias", bias), request.query.device)
    shape = request.pattern.num_edges, request.query.shape[1]
    columns = bias[:, None] if bias.dim() == 1 else bias
    if columns.dim() != 2 or columns.shape[0] != shape[0] or columns.shape[1] not in (1, shape[1]):
        raise ValueError(f"`bias` must have shape (edges, heads) = {shape}, got {tuple(bias.shape)}")
    return columns.to(request.precise_dtype).expand(shape)


def check_cutoff(pattern: Pattern) -> None:
    """Refuse a graph that fades, for a call that does not fade it."""
    if isinstance(pattern, Graph) and pattern.cutoff is not None:
        raise ValueError("a smooth cutoff needs coordinates, which this call does not take; use Attention or a block")
