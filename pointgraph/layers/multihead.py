"""The attention inside the DETR layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pointgraph import kernels
from pointgraph.layers.context import Context
from pointgraph.layers.position_terms import fading
from pointgraph.layers.resolvers import reset
from pointgraph.ops.attention.multihead import Weights, multi_head_attention
from pointgraph.runtime.checks import check_probability, head_size
from pointgraph.runtime.modes import Modes


class MultiheadAttention(nn.Module):
    """Attention on `(N, C)` rows, with the parameters and initialisation of `torch.nn.MultiheadAttention`."""

    def __init__(self, embed_dim: int, num_heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.scale = head_size("embed_dim", embed_dim, num_heads) ** -0.5
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, check_probability("dropout", dropout)
        self.in_proj_weight = nn.Parameter(torch.empty(3 * embed_dim, embed_dim))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * embed_dim)) if bias else None
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the projections afresh."""
        nn.init.xavier_uniform_(self.in_proj_weight)
        reset(self.out_proj)
        if self.in_proj_bias is not None:
            nn.init.zeros_(self.in_proj_bias)
            nn.init.zeros_(self.out_proj.bias)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, need_weights: bool
    ) -> tuple[Tensor, Weights | None]:
        query, key, value = (
            piece
            for x, weight, bias, pieces in self.in_projections(query, key, value)
            for piece in F.linear(x, weight, bias).chunk(pieces, dim=1)
        )
        out, weights = self.attend(query, key, value, context, kernels.read_modes(query), need_weights)
        return self.out_proj(out), weights

    def in_projections(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> list[tuple[Tensor, Tensor, Tensor | None, int]]:
        """One matmul for each run of inputs that are the same tensor: its input, weight, bias and number of results."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if query is key and key is value:
            return [(query, weight, bias, 3)]
        runs = [(query, 2), (value, 1)] if query is key else [(query, 1), (key, 2)]
        runs = runs if query is key or key is value else [(query, 1), (key, 1), (value, 1)]
        sizes = [count * self.embed_dim for _, count in runs]
        parts = zip(runs, weight.split(sizes), [None] * len(runs) if bias is None else bias.split(sizes), strict=True)
        return [(x, weight, bias, count) for (x, count), weight, bias in parts]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, modes: Modes, need_weights: bool
    ) -> tuple[Tensor, Weights | None]:
        """Attention on projected rows."""
        cutoff = context.pattern.cutoff
        return multi_head_attention(
            query,
            key,
            value,
            context.pattern,
            modes,
            heads=self.num_heads,
            scale=self.scale,
            dropout=self.dropout if self.training else 0.0,
            bias=context.given.bias,
            key_bias=context.keys.key_bias,
            fade=None if cutoff is None else fading(context, cutoff, query.dtype),
            need_weights=need_weights,
        )

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"
