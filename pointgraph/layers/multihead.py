"""The attention inside the DETR layers."""

import torch
from torch import Tensor, nn

from pointgraph.checks import check_probability
from pointgraph.layers.chain import Affine, apply_chain
from pointgraph.layers.context import Context
from pointgraph.layers.heads import Weights, attend_tokens, head_size, split_heads
from pointgraph.ops.attention.request import Request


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
        self.out_proj.reset_parameters()
        if self.in_proj_bias is not None:
            nn.init.zeros_(self.in_proj_bias)
            nn.init.zeros_(self.out_proj.bias)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, need_weights: bool = False
    ) -> tuple[Tensor, Weights | None]:
        """`context` holds the pattern and the keys' tokens."""
        query, key, value = (split_heads(rows, self.num_heads) for rows in self._project(query, key, value))
        dropout_p = self.dropout if self.training else 0.0
        request = Request(query, key, value, context.pattern, self.scale, dropout_p, need_weights=need_weights)
        out, _, weights = attend_tokens(request, context.tokens)
        return apply_chain(out.flatten(1), self.out_proj)[0], weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """One product for each run of inputs that are the same tensor."""
        if query is key and key is value:
            return list(apply_chain(query, Affine(self.in_proj_weight, self.in_proj_bias), pieces=3))
        runs = [(query, 2), (value, 1)] if query is key else [(query, 1), (key, 2)]
        runs = runs if query is key or key is value else [(query, 1), (key, 1), (value, 1)]
        sizes = [count * self.embed_dim for _, count in runs]
        biases = [None] * len(runs) if self.in_proj_bias is None else self.in_proj_bias.split(sizes)
        parts = zip(runs, self.in_proj_weight.split(sizes), biases, strict=True)
        return [out for (x, count), weight, bias in parts for out in apply_chain(x, Affine(weight, bias), pieces=count)]

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"
