"""What each operation is given, and what its kernels give back. An absent result is `None`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.kernels.memory import empty

Results = Sequence[Tensor | None]
Gradients = Mapping[str, Tensor | None]
"""By the operand's name."""


def precise_dtype(tensor: Tensor) -> torch.dtype:
    """The type of logits, weights and sums."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def dropout_scale(p: float) -> float:
    """What multiplies the values that dropout keeps."""
    return 1 / (1 - p) if p < 1 else 0.0


class Layout(NamedTuple):
    """Rows after a stable sort by cloud."""

    ptr: Tensor
    """`(B + 1,)` int64: cloud `b` fills places `ptr[b]` to `ptr[b + 1]`."""
    order: Tensor | None
    """`(N,)` int64: the row at each place, or `None` if the rows are sorted already."""

    def rows_at(self, places: Tensor) -> Tensor:
        """The caller's rows at `places`."""
        return places if self.order is None else self.order[places]

    def sort(self, values: Tensor) -> Tensor:
        """`values`, one for each row, moved to their places."""
        return values if self.order is None else values.index_select(0, self.order)


class GraphAttention(NamedTuple):
    """Attention of `(N, h, d)` heads along checked int32 edges. The tensors are those of a `Request`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    edge_query: Tensor | None
    edge_attr: Tensor | None
    dropout_factors: Tensor | None
    """`(E, h)` multipliers of the weights."""
    edges: Tensor
    by_target: Sequence[Tensor]
    """An `Adjacency`, like `by_source`, which is empty unless the call `trains`."""
    by_source: Sequence[Tensor]
    scale: float
    need_weights: bool
    trains: bool

    def allocate(self, with_weights: bool) -> list[Tensor | None]:
        """The output, each query's weighted sum of `edge_attr`, and the `(E, h)` weights."""
        query, weights_shape = self.query, (self.edges.shape[1], self.query.shape[1])
        edge_out = None if self.edge_query is None else empty(self.edge_query.shape, query)
        weights = empty(weights_shape, query, precise_dtype(query)) if with_weights else None
        return [empty(query.shape, query), edge_out, weights]


class GroupAttention(NamedTuple):
    """Attention of `(N, h, d)` heads within groups, each side being the `ptr` and `order` of a `Layout`."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_bias: Tensor | None
    mask: Tensor | None
    """Broadcasts to `(B, h, T, S)` in the padded layout."""
    query_ptr: Tensor
    query_order: Tensor | None
    key_ptr: Tensor
    key_order: Tensor | None
    query_seeds: Tensor | None
    """`(N, h)` for dropout, like `key_seeds`."""
    key_seeds: Tensor | None
    scale: float
    dropout_p: float

    def allocate(self) -> list[Tensor | None]:
        """The output, and `(N, 2 h)`: each softmax's largest logit and reciprocal sum."""
        query, (count, heads, _) = self.query, self.query.shape
        return [empty(query.shape, query), empty((count, 2 * heads), query, precise_dtype(query))]


class Projection(NamedTuple):
    """`residual + row_scale * dropout(linear(norm(x)))`. With `out_weight`, an MLP stands for the linear."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    norm_eps: float | None
    """`None` for no layer norm."""
    residual: Tensor | None
    adds_input: bool
    """Whether `x` itself is the residual."""
    row_scale: Tensor | None
    dropout_p: float
    cast: torch.dtype | None
    """The type of the products, under autocast."""
    pieces: int = 1
    """The result's columns come as this many tensors."""
    activation: str = "identity"
    hidden_dropout_p: float = 0.0
    out_weight: Tensor | None = None
    out_bias: Tensor | None = None
    seeds: Tensor | None = None
    """For dropout: one for each row, then one for each column. `hidden_seeds` are alike."""
    hidden_seeds: Tensor | None = None
    trains: bool = True

    @property
    def width(self) -> int:
        """Columns of the result."""
        return (self.weight if self.out_weight is None else self.out_weight).shape[0]

    def allocate(self, with_hidden: bool) -> list[Tensor | None]:
        """An MLP's hidden layer before its activation, then the pieces of the result."""
        x, residual = self.x, self.x if self.adds_input else self.residual
        hidden = empty((x.shape[0], self.weight.shape[0]), x, self.cast) if with_hidden else None
        dtype = self.cast if residual is None or self.cast is None else torch.promote_types(self.cast, residual.dtype)
        shape = x.shape[0], self.width // self.pieces
        return [hidden, *[empty(shape, x, dtype) for _ in range(self.pieces)]]

    def grad_pieces(self, grad_results: Results) -> list[Tensor]:
        """The gradient of each piece: zeros for one that nothing has read."""
        some = next(grad for grad in grad_results[1:] if grad is not None)
        return [torch.zeros_like(some) if grad is None else grad for grad in grad_results[1:]]


class Rotation(NamedTuple):
    """Turn the pairs of channels of `(N, h, d)` `x` by a `(N, 1 or h, d)` table of cosines and sines, interleaved."""

    x: Tensor
    table: Tensor


class Offsets(NamedTuple):
    """`(E, 2 D + 2)` for checked edges: the unit vector along (offset / `length_scale`, 1), then its squares."""

    pos: Tensor
    edges: Tensor
    length_scale: float
    dtype: torch.dtype

    def allocate(self) -> list[Tensor | None]:
        """The features."""
        return [empty((self.edges.shape[1], 2 * self.pos.shape[1] + 2), self.pos, self.dtype)]
