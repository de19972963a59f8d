"""Multi-head attention on projected rows: the body of every layer.

Edge features enter keys and values linearly, so they need no tensor of size edges x channels. With a head's weights W,
`q . (W e) = (W' q) . e` and `sum(a W e) = W sum(a e)`: both products move from the edges to the points.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointgraph.kernels.operands import Linears
from pointgraph.ops.attention.dispatch import attend
from pointgraph.ops.attention.request import Request, read_bias
from pointgraph.ops.positions import Fade
from pointgraph.ops.projection import project
from pointgraph.patterns import Graph, Pattern
from pointgraph.patterns.groups import Groups
from pointgraph.runtime.modes import Modes, is_traced

_LEAST_FOR_KERNEL = 2**22
"""Below this many elements, torch's matmul beats our kernel on a CPU. Above, its result costs more in page faults."""

Weights = Tensor | tuple[Tensor, Tensor]
"""`(B, h, T, S)` for whole clouds; `(edge_index, (E, h))` for graphs and windows."""


class EdgeTerms(NamedTuple):
    """`(E, F)` features, and the `(C, F)` matrices that add them to keys and to values."""

    features: Tensor
    key_weight: Tensor
    value_weight: Tensor


class HeadOptions(NamedTuple):
    """What a layer adds to plain attention."""

    heads: int
    scale: float
    dropout: float | Callable[[Tensor], Tensor] = 0.0
    """A rate, or the module to call on the weights."""
    edges: EdgeTerms | None = None
    rotate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """It takes queries and keys as heads."""


class LogitTerms(NamedTuple):
    """What a call adds to the logits: of each edge, of each key, and at a smooth cutoff."""

    bias: Tensor | None = None
    key_bias: Tensor | None = None
    fade: Fade | None = None


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    options: HeadOptions,
    modes: Modes,
    terms: LogitTerms,
    need_weights: bool,
) -> tuple[Tensor, Weights | None]:
    """`(T, C)` for `(T, C)` queries and `(S, C)` keys and values."""
    (heads, scale, dropout, edges, rotate), (bias, key_bias, fade) = options, terms
    count, size = query.shape[0], query.shape[1] // heads
    edge_query = edge_attr = None
    if edges is not None:  # Before rotation, which would tie the term to the origin.
        if not query.is_cpu and (spare := -edges.features.shape[1] % 8):  # A GPU's threads read whole vectors.
            edges = EdgeTerms(*[pad(tensor, (0, spare)) for tensor in edges])
        edge_attr, to_edges = edges.features, _by_head(edges.key_weight, heads)
        is_plain = query.dtype is torch.float32 and modes.autocast_dtype is None
        # A tracer would fix the size. Other watchers must not matter, since a checkpoint may repeat this without them.
        is_plain = is_plain and not (modes.is_watched and is_traced())
        is_small = is_plain and query.is_cpu and query.numel() < _LEAST_FOR_KERNEL
        edge_query = query @ to_edges if is_small else project(query, Linears(to_edges.t()), modes)[0]
        edge_query = edge_query.view(count, heads, edge_attr.shape[1])
    query = query.view(count, heads, size)
    key, value = key.view(key.shape[0], heads, size), value.view(value.shape[0], heads, size)
    if rotate is not None:
        query, key = rotate(query, key)
    if need_weights and isinstance(pattern, Groups) and pattern.windows is not None:
        pattern = pattern.as_graph(bytes_per_edge=64 + 8 * heads)  # N x N would defeat windows.
    request = Request(
        query,
        key,
        value,
        pattern,
        scale=float(scale),
        dropout_p=0.0 if callable(dropout) else float(dropout),
        key_bias=key_bias,
        edge_query=edge_query,
        edge_attr=edge_attr,
        need_weights=need_weights,
        on_weights=dropout if callable(dropout) else None,
    )
    if bias is not None:
        request = request._replace(bias=read_bias(bias, request))
    if fade is not None:
        faded = fade.bias.expand(-1, heads)
        request = request._replace(bias=faded if request.bias is None else request.bias + faded)
    out, edge_out, weights = attend(request, modes)
    out = out.reshape(count, heads * size)
    if edges is not None and edge_out is not None:
        sums, to_values = edge_out.flatten(1), _by_head(edges.value_weight, heads)
        out = out.addmm(sums, to_values.t()) if is_small else project(sums, Linears(to_values), modes, out)[0]
    if fade is not None:
        out = out * fade.presence.to(out.dtype)
    if not need_weights or weights is None:
        return out, None
    if fade is not None and isinstance(pattern, Graph):
        weights = weights * fade.presence[pattern.edge_index[1]]
    weights = weights.to(query.dtype)
    return out, (pattern.edge_index, weights) if isinstance(pattern, Graph) else weights


def _by_head(weight: Tensor, heads: int) -> Tensor:
    """`(h * d, F)` as a block diagonal `(h * d, h * F)`: one matrix product is faster than h strided ones."""
    channels, features = weight.shape
    blocks = weight.reshape(heads, channels // heads, features).permute(1, 2, 0)
    return torch.diag_embed(blocks, dim1=0, dim2=2).reshape(channels, heads * features)
