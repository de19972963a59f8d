"""Multi-head self-attention."""

from functools import partial
from typing import TYPE_CHECKING

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.inputs.tokens import Input
from pointgraph.layers import fusion
from pointgraph.layers.calls import Call
from pointgraph.layers.context import Arguments, Context
from pointgraph.layers.position_terms import encoded_edges, fading, norm_and_rotate, rotate_heads
from pointgraph.layers.positions import Encoding, GraphEncoding, RotaryEncoding, make_encoding
from pointgraph.layers.resolvers import Part, inner_module, reset
from pointgraph.ops.attention.multihead import EdgeTerms, HeadOptions, LogitTerms, Weights, multi_head_attention
from pointgraph.patterns import Neighborhood
from pointgraph.patterns.masks import Mask
from pointgraph.patterns.neighborhoods import check_neighborhood, is_local
from pointgraph.runtime.checks import check_count, check_probability, check_scale, head_size
from pointgraph.runtime.modes import Modes, has_global_hook, is_traced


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
        self.attn_drop = nn.Dropout(check_probability("attn_dropout", attn_dropout))
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(check_probability("proj_dropout", proj_dropout))
        self.pos_encoding = make_encoding(pos_encoding, dim, size)
        self.lin_edge = None if self.edge_dim is None else nn.Linear(self.edge_dim, dim, bias=False)
        self.q_norm, self.k_norm = (nn.LayerNorm(size) if qk_norm else None for _ in range(2))

    def reset_parameters(self) -> None:
        """Initialise the layer afresh."""
        reset(*self.children())

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, modes: Modes | None = None
    ) -> tuple[Tensor, Weights | None]:
        """Attention on projected `(N, C)` rows. A fused branch passes its `modes`, and has found the parts stock."""
        modes = modes or kernels.read_modes(query)._replace(may_fuse=False)
        encoding, rotate, edges = self.pos_encoding, None, None
        is_rotary = encoding is not None and not isinstance(encoding, GraphEncoding)
        is_rotary = is_rotary and inner_module(encoding, RotaryEncoding) is not None
        # Edge terms are taken from the queries between their norm and their rotation, so they keep the two apart.
        norms = (self.q_norm, self.k_norm) if is_rotary and self.lin_edge is None else (None, None)
        if self.q_norm is not None and norms[0] is None:
            query = self._norm_heads(self.q_norm, query, modes)
        if self.k_norm is not None and norms[1] is None:
            key = self._norm_heads(self.k_norm, key, modes)
        if encoding is not None and is_rotary:
            rotate = partial(rotate_heads, encoding, norms, context, modes)
        elif encoding is not None:
            edges = encoded_edges(encoding, context, modes, query.dtype)
        if self.lin_edge is not None and context.given.edge_attr is not None:
            own = edge_terms(self.lin_edge, context.given.edge_attr.to(query.dtype))
            edges = own if edges is None else EdgeTerms(*[torch.cat(pair, 1) for pair in zip(own, edges, strict=True)])

        # Calling the dropout would mean storing the weights, so a global hook or a mode alone does not cause that.
        dropout = self.attn_drop
        is_stock = type(dropout) in (nn.Dropout, nn.Identity) and (modes.may_fuse or fusion.are_stock([dropout]))
        rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        options = HeadOptions(self.num_heads, self.scale, rate if is_stock else dropout, edges, rotate)
        return attend_in(context, query, key, value, options, modes)

    def _output_parts(self, scale: Part | None) -> fusion.Parts:
        skipped = self.attn_drop, self.pos_encoding, self.q_norm, self.k_norm
        return fusion.Parts(self.proj, None, self.proj_drop, scale, skipped=skipped)

    def _norm_heads(self, norm: nn.Module, rows: Tensor, modes: Modes) -> Tensor:
        heads = rows.reshape(rows.shape[0], self.num_heads, self.dim // self.num_heads)
        return norm_and_rotate(heads, norm, None, modes).flatten(1)

    def extra_repr(self) -> str:
        neighborhood = "" if self.neighborhood is None else f", neighborhood={self.neighborhood}"
        return f"{self.dim}, num_heads={self.num_heads}{neighborhood}"


def attend_in(
    context: Context, query: Tensor, key: Tensor, value: Tensor, options: HeadOptions, modes: Modes
) -> tuple[Tensor, Weights | None]:
    """Multi-head attention along the call's pattern, with its bias, key padding and cutoff."""
    pattern, given, keys = context.pattern, context.given, (context.sources or context).tokens
    fade = None if pattern.cutoff is None else fading(context, pattern.cutoff, query.dtype)
    terms = LogitTerms(given.bias, keys.key_bias, fade)
    return multi_head_attention(query, key, value, pattern, options, modes, terms, context.need_weights)


def edge_terms(linear: nn.Linear, features: Tensor) -> EdgeTerms:
    """`linear(features)`, to be added to keys and values. It is only called if it has to be."""
    may_skip = not has_global_hook() if is_traced() else kernels.read_modes(features).may_fuse
    if may_skip and type(linear) in (nn.Linear, pyg.Linear) and fusion.are_stock([linear]):
        weight, bias = linear.weight, linear.bias
        if is_traced() or type(weight) in (Tensor, nn.Parameter):
            if bias is not None:
                features, weight = F.pad(features, (0, 1), value=1.0), torch.cat([weight, bias[:, None]], dim=1)
            return EdgeTerms(features, weight, weight)
    mapped = linear(features).to(features.dtype)
    identity = torch.eye(mapped.shape[1], dtype=mapped.dtype, device=mapped.device)
    return EdgeTerms(mapped, identity, identity)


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
        given = Arguments(mask, batch, edge_index, edge_attr, pos, key_padding_mask, bias, edge_shift)
        context = Context(x, given, self.dim, return_attention_weights, like=self.proj)
        context.read_pattern(self.num_heads, self.neighborhood, self.edge_dim)

        if plan := fusion.plan_for(self, context.rows):
            return context.result(*fusion.attention_branch(self.attend, [context.rows], plan, context))
        query, key, value = self.qkv(context.rows).chunk(3, dim=1)
        out, weights = self.attend(query, key, value, context)
        return context.result(self.proj_drop(self.proj(out)), weights)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def _fused_parts(self, norm: Part | None = None, scale: Part | None = None) -> list[fusion.Parts]:
        return [fusion.Parts(self.qkv, norm, pieces=3), self._output_parts(scale)]
