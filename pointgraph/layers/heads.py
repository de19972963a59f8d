"""Multi-head attention on projected rows, shared by every layer."""

from torch import Tensor

from pointgraph.checks import check_count
from pointgraph.ops.attention.dispatch import attend
from pointgraph.ops.attention.request import Request
from pointgraph.patterns import Graph, Pattern
from pointgraph.patterns.groups import Groups
from pointgraph.tokens import Tokens

Weights = Tensor | tuple[Tensor, Tensor]
"""`(B, h, T, S)` for whole clouds; `(edge_index, (E, h))` for graphs and windows."""


def head_size(name: str, dim: int, num_heads: int) -> int:
    """Channels in each head."""
    if check_count(name, dim) % check_count("num_heads", num_heads):
        raise ValueError(f"`{name}` must be divisible by `num_heads`, got {dim} and {num_heads}")
    return dim // num_heads


def split_heads(rows: Tensor, heads: int) -> Tensor:
    """`(N, C)` as `(N, h, d)`."""
    count, width = rows.shape
    return rows.reshape(count, heads, width // heads)


def attend_tokens(request: Request, keys: Tokens) -> tuple[Tensor, Tensor | None, Weights | None]:
    """Attend to the `keys` that are not padding. Returns the output, the mixed edge features and the weights."""
    pattern: Pattern = request.pattern
    if request.need_weights and isinstance(pattern, Groups) and pattern.windows is not None:
        pattern = pattern.as_graph(bytes_per_edge=64 + 8 * request.query.shape[1])  # N x N would defeat windows.
        request = request._replace(pattern=pattern)
    out, edge_out, weights = attend(request if keys.key_bias is None else request._replace(key_bias=keys.key_bias))
    if not request.need_weights or weights is None:
        return out, edge_out, None
    weights = weights.to(out.dtype)
    return out, edge_out, (pattern.edge_index, weights) if isinstance(pattern, Graph) else weights
