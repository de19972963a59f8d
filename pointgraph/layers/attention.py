"""Multi-head self-attention."""

from typing import Any

import torch
from torch import Tensor, nn

from pointgraph.checks import check_count
from pointgraph.functional import check_scale
from pointgraph.layers.chain import Part, apply_chain, linear_weight
from pointgraph.layers.context import Context, read_context
from pointgraph.layers.edge_features import add_edge_values, edge_queries
from pointgraph.layers.heads import Weights, attend_tokens, head_size, split_heads
from pointgraph.layers.point_layer import PointLayer
from pointgraph.layers.positions import Encoding, RelativeEncoding, RotaryEncoding, make_encoding
from pointgraph.layers.resolvers import make_dropout, reset
from pointgraph.ops.attention.request import Request
from pointgraph.patterns import Neighborhood
from pointgraph.patterns.neighborhoods import check_neighborhood, is_local
from pointgraph.tokens import read_tokens


class Attention(PointLayer):
    """Multi-head self-attention over dense, ragged or `Data` input.

    Args:
        dim: Channels; divisible by `num_heads`.
        num_heads: Number of heads.
        qkv_bias: Give the fused `qkv` linear a bias.
        qk_scale: Multiplies the logits. The default is `head_dim ** -0.5`.
        attn_dropout: Dropout on the attention weights.
        proj_dropout: Dropout on the output.
        neighborhood: `KNN`, `Radius`, `Window` or `Global`. Without one, the mask decides, then `data.edge_index`,
            then the whole cloud.
        pos_encoding: `"rope"`, `"relative"`, or a `RotaryEncoding` or `RelativeEncoding`. It needs `pos`.
        edge_dim: Columns of `edge_attr`, which then enters keys and values as in PyG's `TransformerConv`.

    Shape:
        `(B, N, dim)`, `(N, dim)` or `Data`, returned in the same form.

    Example:
        >>> Attention(32, num_heads=4)(torch.randn(10, 32), batch=torch.arange(10) % 2).shape
        torch.Size([10, 32])
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        qk_scale: float | None = None,
        attn_dropout: float = 0.0,
        proj_dropout: float = 0.0,
        *,
        neighborhood: Neighborhood | None = None,
        pos_encoding: str | Encoding | None = None,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        size = head_size("dim", dim, num_heads)
        self.dim, self.num_heads = dim, num_heads
        self.scale = size**-0.5 if qk_scale is None else check_scale("qk_scale", qk_scale)
        self.neighborhood = check_neighborhood(neighborhood)
        self.edge_dim = None if edge_dim is None else check_count("edge_dim", edge_dim)
        if edge_dim is not None and is_local(neighborhood):
            raise ValueError(
                f"`edge_dim` cannot be combined with the neighborhood {neighborhood}, whose edges have no `edge_attr`; "
                "pass the graph as `edge_index` instead"
            )
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.attn_drop = make_dropout("attn_dropout", attn_dropout)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = make_dropout("proj_dropout", proj_dropout)
        self.pos_encoding = make_encoding(pos_encoding, dim, size)
        self.lin_edge = None if edge_dim is None else nn.Linear(edge_dim, dim, bias=False)

    def reset_parameters(self) -> None:
        """Initialise the layer afresh."""
        reset(*self.children())

    def _read(
        self, x: Any, mask: Any, batch: Any, edge_index: Any, edge_attr: Any, pos: Any, key_padding_mask: Any,
        **conv: bool,
    ) -> Context:  # fmt: skip
        tokens = read_tokens(x, self.dim, batch, key_padding_mask, like=self.proj)
        settings = {"heads": self.num_heads, "neighborhood": self.neighborhood, "edge_dim": self.edge_dim}
        return read_context(x, tokens, mask, edge_index, edge_attr, pos, **settings, **conv)  # type: ignore[arg-type]

    def _apply_rows(
        self, x: Tensor, context: Context, need_weights: bool, before: Part = None, after: Part = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Weights | None]:  # fmt: skip
        """`residual + after(attention(before(x)))`: a block's own steps are fused with the two linears."""
        query, key, value = (split_heads(rows, self.num_heads) for rows in apply_chain(x, before, self.qkv, pieces=3))
        edge_attr, key_weight, value_weight = self._edge_terms(context, query.dtype)
        # Taken before rotation, which would tie it to the origin.
        edge_query = None if key_weight is None else edge_queries(query, key_weight)
        if isinstance(self.pos_encoding, RotaryEncoding):
            query, key = self.pos_encoding(query, key, context)
        dropout_p = self.attn_drop.p if self.attn_drop.training else 0.0
        request = Request(
            query, key, value, context.pattern, self.scale, dropout_p, None, None, edge_query, edge_attr, need_weights
        )
        out, edge_out, weights = attend_tokens(request, context.tokens)
        if edge_out is not None and value_weight is not None:
            out = add_edge_values(out, edge_out, value_weight)
        return apply_chain(out.flatten(1), self.proj, self.proj_drop, after, residual=residual)[0], weights

    def _edge_terms(self, context: Context, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        """All edge features side by side, with their weights for keys and for values."""
        terms = []
        if self.lin_edge is not None and context.edge_attr is not None:
            weight = linear_weight(self.lin_edge, features := context.edge_attr.to(dtype))
            terms.append((features, weight, weight))
        if isinstance(encoding := self.pos_encoding, RelativeEncoding):
            terms.append((encoding(context, dtype), encoding.key_weight, encoding.value_weight))
        if len(terms) < 2:
            return terms[0] if terms else (None, None, None)
        return tuple(torch.cat(parts, dim=1) for parts in zip(*terms, strict=True))

    def extra_repr(self) -> str:
        neighborhood = "" if self.neighborhood is None else f", neighborhood={self.neighborhood}"
        return f"{self.dim}, num_heads={self.num_heads}{neighborhood}"
