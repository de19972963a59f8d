"""The attention inside the DETR layers."""

import torch
from torch import Tensor, nn

from pointgraph.layers import fusion
from pointgraph.layers.resolvers import reset
from pointgraph.ops.attention.multihead import Weights, multi_head_attention
from pointgraph.ops.positions import Fade
from pointgraph.ops.projection import Affine
from pointgraph.patterns import Pattern
from pointgraph.runtime.checks import check_probability, head_size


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
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pattern: Pattern,
        key_bias: Tensor | None,
        need_weights: bool,
        bias: Tensor | None = None,
        fade: Fade | None = None,
    ) -> tuple[Tensor, Weights | None]:
        """`key_bias` is the key padding mask, as what it adds to the logits."""
        out, weights = self.mix(query, key, value, pattern, key_bias, need_weights, bias, fade)
        return fusion.project(out, self.out_proj)[0], weights

    def mix(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pattern: Pattern,
        key_bias: Tensor | None,
        need_weights: bool,
        bias: Tensor | None = None,
        fade: Fade | None = None,
    ) -> tuple[Tensor, Weights | None]:
        """`forward` without the output projection, which a layer can fuse with its residual."""
        query, key, value = self._project(query, key, value)
        dropout = self.dropout if self.training else 0.0
        return multi_head_attention(
            query,
            key,
            value,
            pattern,
            heads=self.num_heads,
            scale=self.scale,
            dropout=dropout,
            bias=bias,
            key_bias=key_bias,
            fade=fade,
            need_weights=need_weights,
        )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """One product for each run of inputs that are the same tensor."""
        if query is key and key is value:
            return fusion.project(query, Affine(self.in_proj_weight, self.in_proj_bias), pieces=3)
        runs = [(query, 2), (value, 1)] if query is key else [(query, 1), (key, 2)]
        runs = runs if query is key or key is value else [(query, 1), (key, 1), (value, 1)]
        sizes = [count * self.embed_dim for _, count in runs]
        biases = [None] * len(runs) if self.in_proj_bias is None else self.in_proj_bias.split(sizes)
        parts = zip(runs, self.in_proj_weight.split(sizes), biases, strict=True)
        return [
            out for (x, count), weight, bias in parts for out in fusion.project(x, Affine(weight, bias), pieces=count)
        ]

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"
