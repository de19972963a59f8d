"""What the DETR encoder and decoder layers share: their attention, their modules and their fused sub-blocks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pointgraph.kernels import read_modes
from pointgraph.kernels.operands import Linears
from pointgraph.layers import fusion
from pointgraph.layers.attention import attend_in
from pointgraph.layers.context import Context
from pointgraph.layers.resolvers import Part, reset
from pointgraph.ops.attention.multihead import HeadOptions, Weights
from pointgraph.runtime.checks import check_count, check_probability, head_size
from pointgraph.runtime.modes import Modes

_InProjection = tuple[Tensor, Tensor, Tensor | None, int]
"""An input, a weight, a bias, and how many of query, key and value they make."""
AttentionInputs = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""Gives an attention's query, key and value for a sub-block's input."""


def with_pos(x: Tensor, pos: Tensor | None) -> Tensor:
    """`x` plus a positional embedding, if there is one."""
    return x if pos is None else x + pos.to(x.dtype)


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

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> tuple[Tensor, Weights | None]:
        projected: list[Tensor] = []
        for x, weight, bias, pieces in self.in_projections(query, key, value):
            projected += F.linear(x, weight, bias).chunk(pieces, dim=1)
        out, weights = self.attend(projected[0], projected[1], projected[2], context, read_modes(query))
        return self.out_proj(out), weights

    def in_projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[_InProjection]:
        """One matmul for each run of inputs that are the same tensor."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if query is key and key is value:
            return [(query, weight, bias, 3)]
        runs = [(query, 2), (value, 1)] if query is key else [(query, 1), (key, 2)]
        runs = runs if query is key or key is value else [(query, 1), (key, 1), (value, 1)]
        sizes = [count * self.embed_dim for _, count in runs]
        parts = zip(runs, weight.split(sizes), [None] * len(runs) if bias is None else bias.split(sizes), strict=True)
        return [(x, weight, bias, count) for (x, count), weight, bias in parts]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, modes: Modes
    ) -> tuple[Tensor, Weights | None]:
        """Attention on projected rows."""
        options = HeadOptions(self.num_heads, self.scale, self.dropout if self.training else 0.0)
        return attend_in(context, query, key, value, options, modes)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"


class DetrLayer(nn.Module):
    """Residual attention and feed-forward sub-blocks, with the parameter names of `torch.nn`'s layers."""

    self_attn: MultiheadAttention
    activation: Part
    norm1: Part
    norm2: Part
    dropout1: Part
    dropout2: Part
    norm_first: bool
    batch_first: bool
    _attentions: tuple[str, ...]
    """Their names, in the order of the sub-blocks."""

    def __init__(self, embed_dim: int, num_heads: int, mlp_dim: int, dropout: float, eps: float, bias: bool) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = embed_dim, num_heads
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(embed_dim, self.num_heads, dropout, bias))
        self.linear1 = nn.Linear(embed_dim, check_count("mlp_dim", mlp_dim), bias=bias)
        self.dropout = nn.Dropout(dropout)
        self.linear2 = nn.Linear(mlp_dim, embed_dim, bias=bias)
        for number in range(1, 2 + len(self._attentions)):
            self.add_module(f"norm{number}", nn.LayerNorm(embed_dim, eps, bias=bias))
            self.add_module(f"dropout{number}", nn.Dropout(dropout))

    def reset_parameters(self) -> None:
        """Initialise the layer afresh."""
        reset(*self.children())

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _fused_parts(self) -> list[fusion.Parts]:
        """Each attention's input and output, then the feed-forward."""
        parts, count = [], len(self._attentions)
        norms = [getattr(self, f"norm{number}") if self.norm_first else None for number in range(1, count + 2)]
        for number, name in enumerate(self._attentions, 1):
            if type(attention := getattr(self, name)) is not MultiheadAttention:
                return []
            inputs = Linears(attention.in_proj_weight, attention.in_proj_bias)
            parts.append(fusion.Parts(inputs, norms[number - 1], skipped=(attention,), pieces=3))
            parts.append(fusion.Parts(attention.out_proj, None, getattr(self, f"dropout{number}")))
        dropout, hidden = getattr(self, f"dropout{count + 1}"), (self.activation, self.dropout, self.linear2)
        return [*parts, fusion.Parts(self.linear1, norms[-1], dropout, None, *hidden)]

    def _fused(
        self, plan: fusion.Plan, x: Tensor, *steps: tuple[AttentionInputs | None, Context]
    ) -> tuple[Tensor, Weights | None]:
        """The sub-blocks. In a step without `AttentionInputs`, query, key and value are all the sub-block's input."""
        for index, (inputs_of, context) in enumerate(steps):
            attention, inputs, chains = getattr(self, self._attentions[index]), [x], plan.chains[2 * index :]
            if inputs_of is not None:
                normed = getattr(self, f"norm{index + 1}")(x) if self.norm_first else x
                rows, weights, biases, pieces = zip(*attention.in_projections(*inputs_of(normed)), strict=True)
                inputs, chains = [*rows], [*map(fusion.Chain, map(Linears, weights, biases), pieces), chains[1]]
            x, found = fusion.attention_branch(attention.attend, inputs, fusion.Plan(plan.modes, chains), context, x)
            x = x if self.norm_first else fusion.call_norm(getattr(self, f"norm{index + 1}"), x)
        x = fusion.mlp_branch(x, plan.chains[-1], plan.modes, None, x, None)
        return x if self.norm_first else fusion.call_norm(getattr(self, f"norm{len(steps) + 1}"), x), found

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}, batch_first={self.batch_first}"
