"""Multi-head self-attention."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pointgraph.inputs.tokens import Input, read_tokens
from pointgraph.layers import fusion
from pointgraph.layers.calls import Call
from pointgraph.layers.context import Arguments, Context, Needs, read_context
from pointgraph.layers.position_terms import encoded_edges, fading, is_rotary, rotate_heads
from pointgraph.layers.positions import Encoding, make_encoding
from pointgraph.layers.resolvers import make_dropout, reset
from pointgraph.ops.attention.multihead import EdgeTerms, Weights, multi_head_attention
from pointgraph.ops.projection import NO_RESIDUAL, Residual
from pointgraph.patterns import Neighborhood
from pointgraph.patterns.masks import Mask
from pointgraph.patterns.neighborhoods import check_neighborhood, is_local
from pointgraph.runtime.checks import check_count, check_scale, head_size


class Heads(nn.Module):
    """Everything in an attention layer that follows the projections of queries, keys and values."""

    def __init__(
        self, dim: int, num_heads: int, qk_scale: float | None, neighborhood: Neighborhood | None, edge_dim: int | None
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

    def _add_parts(
        self, attn_dropout: float, proj_dropout: float, pos_encoding: str | Encoding | None, qk_norm: bool
    ) -> None:
        dim, size = self.dim, self.dim // self.num_heads
        self.attn_drop = make_dropout("attn_dropout", attn_dropout)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = make_dropout("proj_dropout", proj_dropout)
        self.pos_encoding = make_encoding(pos_encoding, dim, size)
        self.lin_edge = None if self.edge_dim is None else nn.Linear(self.edge_dim, dim, bias=False)
        self.q_norm, self.k_norm = (nn.LayerNorm(size) if qk_norm else None for _ in range(2))

    def reset_parameters(self) -> None:
        """Initialise the layer afresh."""
        reset(*self.children())

    def _by_head(self, norm: nn.Module | None, rows: Tensor) -> Tensor:
        if norm is None:
            return rows
        return norm(rows.reshape(rows.shape[0], self.num_heads, self.dim // self.num_heads)).flatten(1).to(rows.dtype)

    def _mix(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, need_weights: bool, residual: Residual
    ) -> tuple[Tensor, Weights | None]:
        query, key = self._by_head(self.q_norm, query), self._by_head(self.k_norm, key)
        encoding, rotate = self.pos_encoding, None
        if encoding is not None and is_rotary(encoding):
            rotate = partial(rotate_heads, encoding, context)
        out, weights = multi_head_attention(
            query,
            key,
            value,
            context.pattern,
            heads=self.num_heads,
            scale=self.scale,
            dropout=fusion.weights_dropout(self.attn_drop),
            bias=context.bias,
            key_bias=context.keys.key_bias,
            fade=fading(context, query.dtype),
            edges=self._edge_terms(encoding if rotate is None else None, context, query.dtype),
            rotate=rotate,
            need_weights=need_weights,
        )
        return fusion.project(out, self.proj, dropout=self.proj_drop, residual=residual)[0], weights

    def _edge_terms(self, relative: nn.Module | None, context: Context, dtype: torch.dtype) -> EdgeTerms | None:
        """All edge features, side by side."""
        terms = []
        if self.lin_edge is not None and context.edge_attr is not None:
            terms.append(fusion.edge_terms(self.lin_edge, context.edge_attr.to(dtype)))
        if relative is not None:
            terms.append(encoded_edges(relative, context, dtype))
        if len(terms) < 2:
            return terms[0] if terms else None
        return EdgeTerms(*[torch.cat(parts, dim=1) for parts in zip(*terms, strict=True)])

    def extra_repr(self) -> str:
        neighborhood = "" if self.neighborhood is None else f", neighborhood={self.neighborhood}"
        return f"{self.dim}, num_heads={self.num_heads}{neighborhood}"


class Attention(Heads):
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
        pos_encoding: `"rope"`, `"relative"`, `"distance"`, or an encoding module. It needs `pos`.
        edge_dim: Columns of `edge_attr`, which then enters keys and values as in PyG's `TransformerConv`.
        qk_norm: Apply a layer norm to each head's queries and keys.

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
        qk_norm: bool = False,
    ) -> None:
        super().__init__(dim, num_heads, qk_scale, neighborhood, edge_dim)
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self._add_parts(attn_dropout, proj_dropout, pos_encoding, qk_norm)

    def forward(
        self,
        x: Input,
        mask: Mask = None,
        batch: Tensor | None = None,
        *,
        edge_index: Mask = None,
        edge_attr: Tensor | None = None,
        pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        bias: Tensor | None = None,
        edge_shift: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the layer. Explicit arguments override a `Data` object's attributes.

        Args:
            x: `(B, N, C)`, `(N, C)`, `Data` or `Batch`.
            mask: A float or bool (`True` means ignore) tensor that broadcasts to `(B, h, N, N)`, an `edge_index`, or
                a prepared pattern.
            batch: `(N,)` cloud ids, in any order.
            edge_index: A graph, in place of `mask`. Row 1 attends to row 0.
            edge_attr: `(E, edge_dim)` features of those edges.
            pos: Coordinates, `(B, N, D)` or `(N, D)`.
            key_padding_mask: `(B, N)` or `(N,)`; `True` marks padding.
            bias: `(E, h)`, `(E, 1)` or `(E,)`, added to the logits of your graph's edges.
            edge_shift: `(E, D)`, added to the position of each edge's source, for periodic graphs.
            return_attention_weights: Also return each head's weights, before dropout.

        Returns:
            The new tokens in the form of `x`, or `(tokens, weights)`.
        """
        tokens = read_tokens(x, self.dim, batch, key_padding_mask, like=self.proj)
        needs = Needs(self.num_heads, self.neighborhood, self.edge_dim)
        context = read_context(x, tokens, Arguments(mask, edge_index, edge_attr, pos, bias, edge_shift), needs)
        rows, weights = self.attend(tokens.rows(x), context, return_attention_weights)
        return (tokens.restore(rows, x), weights) if return_attention_weights else tokens.restore(rows, x)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def attend(
        self,
        x: Tensor,
        context: Context,
        need_weights: bool,
        norm: fusion.Part | None = None,
        residual: Residual = NO_RESIDUAL,
    ) -> tuple[Tensor, Weights | None]:
        """`residual.add(attention(norm(x)))` on `(N, C)` rows. A block passes its own parts, to have them fused."""
        query, key, value = fusion.project(x, self.qkv, norm=norm, pieces=3)
        return self._mix(query, key, value, context, need_weights, residual)
