"""What the DETR encoder and decoder layers share."""

from collections.abc import Callable

from torch import Tensor, nn

from pointgraph.kernels.operands import Linears
from pointgraph.layers import fusion
from pointgraph.layers.context import Context
from pointgraph.layers.multihead import MultiheadAttention
from pointgraph.layers.resolvers import Part, make_dropout, reset
from pointgraph.ops.attention.multihead import Weights
from pointgraph.runtime.checks import check_count
from pointgraph.runtime.modes import Modes

AttentionInputs = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""Gives an attention's query, key and value for a sub-block's input."""


def with_pos(x: Tensor, pos: Tensor | None) -> Tensor:
    """`x` plus a positional embedding, if there is one."""
    return x if pos is None else x + pos.to(x.dtype)


class DetrLayer(nn.Module):
    """Residual attention and feed-forward sub-blocks, with the parameter names of `torch.nn`'s layers."""

    self_attn: MultiheadAttention
    activation: Part
    norm1: nn.Module
    norm2: nn.Module
    dropout1: nn.Module
    dropout2: nn.Module

    def __init__(self, embed_dim: int, num_heads: int, norm_first: bool, batch_first: bool) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.norm_first, self.batch_first = norm_first, batch_first

    def _add_modules(self, attentions: list[str], mlp_dim: int, dropout: float, eps: float, bias: bool) -> None:
        embed_dim = self.embed_dim
        for name in attentions:
            self.add_module(name, MultiheadAttention(embed_dim, self.num_heads, dropout, bias))
        self.linear1 = nn.Linear(embed_dim, check_count("mlp_dim", mlp_dim), bias=bias)
        self.dropout = make_dropout("dropout", dropout)
        self.linear2 = nn.Linear(mlp_dim, embed_dim, bias=bias)
        for number in range(1, 2 + len(attentions)):
            self.add_module(f"norm{number}", nn.LayerNorm(embed_dim, eps, bias=bias))
            self.add_module(f"dropout{number}", nn.Dropout(dropout))

    def reset_parameters(self) -> None:
        """Initialise the layer afresh."""
        reset(*self.children())

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _plan(
        self, x: Tensor, attentions: list[tuple[MultiheadAttention, Part]], norm: Part, dropout: Part
    ) -> fusion.Plan | None:
        """The chains of each attention's output with its dropout, and of the feed-forward with these."""
        parts, skipped = [], []
        for attention, own_dropout in attentions:
            if type(attention) is not MultiheadAttention:
                return None
            parts.append(fusion.Parts(attention.out_proj, None, own_dropout))
            skipped.append(attention)
        first_norm = norm if self.norm_first else None
        mlp = fusion.Parts(self.linear1, first_norm, dropout, None, self.activation, self.dropout, self.linear2)
        return fusion.plan_for(x, *parts, mlp, skipped=skipped)

    def _fused_attention(
        self,
        x: Tensor,
        norm: Part,
        attention: MultiheadAttention,
        inputs_of: AttentionInputs,
        output: fusion.Chain,
        context: Context,
        modes: Modes,
        need_weights: bool,
    ) -> tuple[Tensor, Weights | None]:
        projections = attention.in_projections(*inputs_of(norm(x) if self.norm_first else x))
        inputs = [(rows, None, fusion.Chain(Linears(weight, bias)), count) for rows, weight, bias, count in projections]
        x, weights = fusion.attention_branch(attention, inputs, output, context, modes, need_weights, x)
        return x if self.norm_first else norm(x), weights

    def _fused_feed_forward(self, x: Tensor, norm: Part, mlp: fusion.Chain, modes: Modes) -> Tensor:
        x = fusion.mlp_branch(x, None, mlp, modes, x)
        return x if self.norm_first else norm(x)

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}, batch_first={self.batch_first}"
