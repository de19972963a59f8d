"""What each operation is given, and what its kernels give back. An absent result is `None`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pointgraph.kernels.memory import empty
from pointgraph.runtime.checks import check_edge_count

Results = Sequence[Tensor | None]
Gradients = Mapping[str, Tensor | None]
"""By the operand's name."""
_MASK_GRADIENT_CELLS = 2**22  # Worked out at a time, before they are summed to the mask's own shape.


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

    def cpu(self) -> "Layout":
        """The same on the host."""
        return Layout(self.ptr.cpu(), None if self.order is None else self.order.cpu())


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
    most_sources: int | None
    """A bound on the edges into one target, if one is known."""
    scale: float
    need_weights: bool
    trains: bool

    def allocate(self, with_weights: bool | None = None) -> list[Tensor | None]:
        """The output, each query's weighted sum of `edge_attr`, and the `(E, h)` weights, which backward needs."""
        query, weights_shape = self.query, (self.edges.shape[1], self.query.shape[1])
        with_weights = self.need_weights or self.trains if with_weights is None else with_weights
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
    key_starts: Tensor | None = None
    """`(B,)`, without a mask: where each group's keys start, if it may borrow the last ones of the group before.

    A group that lends borrows none.
    """

    def allocate(self) -> list[Tensor | None]:
        """The output, and `(N, 2 h)`: each softmax's largest logit and reciprocal sum."""
        query, (count, heads, _) = self.query, self.query.shape
        return [empty(query.shape, query), empty((count, 2 * heads), query, precise_dtype(query))]

    def run_backward(self, run: Callable[["GroupAttention", Tensor | None], None], wanted: list[str]) -> Tensor | None:
        """The mask's gradient, if it is `wanted`: `run` then takes a few groups at a time, and fills in their cells."""
        mask, groups = self.mask, self.query_ptr.shape[0] - 1
        if mask is None or "mask" not in wanted:
            run(self, None)
            return None
        longest = mask.shape[2] if mask.shape[2] > 1 or not groups else int(self.query_ptr.diff().max())
        grad, shape = (
            mask.new_zeros(mask.shape, dtype=precise_dtype(self.query)),
            (self.query.shape[1], longest, mask.shape[3]),
        )
        step = _MASK_GRADIENT_CELLS // max(math.prod(shape), 1) + 1
        for first in range(0, groups, step):
            bounds, own = slice(first, first + step + 1), slice(first, first + step) if len(mask) > 1 else slice(None)
            part = self._replace(query_ptr=self.query_ptr[bounds], key_ptr=self.key_ptr[bounds], mask=mask[own])
            run(part, cells := grad.new_zeros(len(part.query_ptr) - 1, *shape))
            grad[own] += cells.sum_to_size(grad[own].shape)
        return grad


class Linears(NamedTuple):
    """The parameters and settings of `dropout(linear(norm(x)))`. With `out_weight`, an MLP stands for the linear."""

    weight: Tensor
    bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    norm_eps: float | None = None
    """`None` for no norm."""
    centres: bool = True
    """Whether the norm subtracts each row's mean, as a layer norm does and an RMS norm does not."""
    activation: str = "identity"
    hidden_dropout_p: float = 0.0
    out_weight: Tensor | None = None
    out_bias: Tensor | None = None
    dropout_p: float = 0.0


class Projection(NamedTuple):
    """`residual + row_scale * linears(x)`. The fields from `weight` to `dropout_p` are those of `Linears`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    norm_eps: float | None
    centres: bool
    activation: str
    hidden_dropout_p: float
    out_weight: Tensor | None
    out_bias: Tensor | None
    dropout_p: float
    residual: Tensor | None
    adds_input: bool
    """Whether `x` itself is the residual."""
    row_scale: Tensor | None
    """`(N, 1)` float32, for stochastic depth."""
    cast: torch.dtype | None
    """The type of the matmuls, under autocast."""
    width: int
    pieces: int
    """The result's `width` columns come as this many tensors."""
    trains: bool
    seeds: Tensor | None = None
    """For dropout: one for each row, then one for each column. `hidden_seeds` are alike."""
    hidden_seeds: Tensor | None = None

    def allocate(self, with_hidden: bool = False) -> list[Tensor | None]:
        """An MLP's hidden layer before its activation, then the pieces of the result."""
        x, dtype = self.x, self.cast and self.result_dtype()
        results = [empty((x.shape[0], self.weight.shape[0]), x, self.cast) if with_hidden else None]
        for _ in range(self.pieces):
            results.append(empty((x.shape[0], self.width // self.pieces), x, dtype))
        return results

    def result_dtype(self) -> torch.dtype:
        """That of the matmuls, or of the residual if that is wider."""
        dtype, residual = self.cast or self.x.dtype, self.x if self.adds_input else self.residual
        return dtype if residual is None else torch.promote_types(dtype, residual.dtype)

    def grad_pieces(self, grad_results: Results) -> list[Tensor]:
        """The gradient of each piece: zeros for one that nothing has read."""
        pieces = cast(list[Tensor], [*filter(torch.is_tensor, grad_results[1:])])
        if len(pieces) == self.pieces:
            return pieces
        return [torch.zeros_like(pieces[0]) if grad is None else grad for grad in grad_results[1:]]


class Epilogue(NamedTuple):
    """What follows a matmul, a convolution or pooling, in this order. Any step may be absent.

    `residual + row_scale * rotate(activation(scale * norm(x + bias) + shift))` works on the last axis of `x`, which is
    `(N, C)`, or `(N, h, d)` for heads.
    """

    x: Tensor
    dtype: torch.dtype
    """The result's."""
    bias: Tensor | None = None
    eps: float | None = None
    """`None` for no norm. It and `centres` are as in `Linears`."""
    centres: bool = True
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str = "identity"
    table: Tensor | None = None
    """As in `Rotation`."""
    row_scale: Tensor | None = None
    residual: Tensor | None = None

    def allocate(self) -> Results:
        """The result."""
        return [empty(self.x.shape, self.x, self.dtype)]


class Rotation(NamedTuple):
    """Turn the pairs of channels of `(N, h, d)` `x` by a `(N, 1 or h, d)` table of cosines and sines, interleaved."""

    x: Tensor
    table: Tensor

    def allocate(self) -> Results:
        """The turned `x`."""
        return [empty(self.x.shape, self.x)]

    def turn_back(self, forward: Callable[["Rotation", Results, float], None], grad_results: Results) -> Gradients:
        """The gradient of `x`, from a kernel's `forward` that takes a direction."""
        (grad_out,) = grad_results
        assert grad_out is not None
        forward(opposite := Rotation(grad_out, self.table), grads := opposite.allocate(), -1.0)
        return {"x": grads[0]}


class Turns(NamedTuple):
    """`(N, P, 2)` cosines and sines. Pair `p` makes `rates[p]` whole turns for each unit of axis `p % D`."""

    pos: Tensor
    rates: Tensor
    dtype: torch.dtype


class Offsets(NamedTuple):
    """`(E, 2 D + 2)` for checked edges: the unit vector along (offset / `length_scale`, 1), then its squares."""

    pos: Tensor
    edges: Tensor
    length_scale: float
    dtype: torch.dtype

    def allocate(self) -> list[Tensor | None]:
        """The features."""
        return [empty((self.edges.shape[1], 2 * self.pos.shape[1] + 2), self.pos, self.dtype)]


class Segments(NamedTuple):
    """The `"sum"`, `"mean"` or `"max"` of each segment's rows, or zeros if it has none.

    `ptr` and `order` are the `Layout` of the rows' `segment`.
    """

    values: Tensor
    segment: Tensor
    ptr: Tensor
    order: Tensor | None
    reduce: str

    def allocate(self) -> Results:
        """The result; then the first row that holds each maximum, NaN counting highest."""
        shape = self.ptr.shape[0] - 1, self.values.shape[1]
        return [empty(shape, self.values), empty(shape, self.values, torch.int32) if self.reduce == "max" else None]

    def spread(self, grad: Tensor) -> Tensor:
        """The gradient of the values, from that of their sums or means."""
        grad = grad / self.ptr.diff().clamp(min=1)[:, None] if self.reduce == "mean" else grad
        return grad.index_select(0, self.segment)


class Unpooling(NamedTuple):
    """`values[segment]`, where `ptr` and `order` are the `Layout` of `segment`."""

    values: Tensor
    segment: Tensor
    ptr: Tensor
    order: Tensor | None


class Convolution(NamedTuple):
    """`bias` plus, for each tap `t` whose `table[t]` is not -1, `x[table[t]] @ weight[:, t].T`. All have one type."""

    x: Tensor
    table: Tensor
    """`(size ** 3, N)` int32. If row `j` is under tap `t` of `i`, then `i` is under tap `-1 - t` of `j`."""
    weight: Tensor
    """`(out, size ** 3, in)`."""
    bias: Tensor | None
    size: int
    schedule: Sequence[Tensor] = ()
    """What a kernel's `make_schedule` gave for `table`, if that has been called."""

    def allocate(self) -> list[Tensor | None]:
        """The output."""
        return [empty((self.x.shape[0], self.weight.shape[0]), self.x)]


class Curve(NamedTuple):
    """A code is read off `table` in `steps` lookups, each of which takes `levels` bits of every axis's cell."""

    table: Tensor
    levels: int
    steps: int
    swaps_axes: bool
    wall_offset: float


class Search(NamedTuple):
    """Each query's `cap` nearest float64 points within the squared distance `limit`, in the same cloud."""

    points: Tensor
    layout: Layout
    queries: Tensor | None
    """`None` if each point looks for the others, after itself if `loop`."""
    query_layout: Layout
    cap: int
    limit: float
    loop: bool
    query_side: int
    read: Callable[[Tensor], int]
    """Reads a scalar. The first call also checks the coordinates, in the same wait."""

    def check_size(self, count: int) -> None:
        """Refuse a result of `count` edges if it is too large."""
        check_edge_count(count, 20, self.points.device, "ask for fewer neighbours")

    def new_edges(self, count: int) -> Tensor:
        """An `edge_index` to fill."""
        self.check_size(count)
        return empty((2, count), self.layout.ptr)


class Sampling(NamedTuple):
    """`counts[b]` of the float64 points of each cloud `b`, from its `starts[b]`-th on. Ties go to the lowest row."""

    points: Tensor
    layout: Layout
    starts: Tensor
    counts: Tensor
    total: int
    longest: int
    """Points in the largest cloud."""
