"""What the DETR encoder and decoder layers share."""

from torch import Tensor, nn

from pointgraph.layers import fusion
from pointgraph.layers.context import Context
from pointgraph.layers.multihead import MultiheadAttention
from pointgraph.layers.position_terms import fading
from pointgraph.layers.resolvers import make_dropout, reset
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.projection import Residual
from pointgraph.runtime.checks import check_count


class DetrLayer(nn.Module):
    """Residual attention and feed-forward sub-blocks, with the parameter names of `torch.nn`'s layers."""

    activation: fusion.Part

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

    def _attention_block(
        self,
        number: int,
        x: Tensor,
        query_pos: Tensor | None,
        context: Context,
        *,
        need_weights: bool = False,
        pos_in_value: bool = False,
        memory: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Weights | None]:
        """Self-attention, or with the `memory`'s keys and values cross-attention, as sub-block `number`."""
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        attention = getattr(self, "self_attn" if memory is None else "multihead_attn")
        normed = norm(x) if self.norm_first else x
        query = normed if query_pos is None else normed + query_pos.to(normed.dtype)
        key, value = memory or (query, query if pos_in_value else normed)
        arguments = query, key, value, context.pattern, context.tokens.key_bias, need_weights
        bias, fade = context.bias, fading(context, x.dtype) if memory is None else None
        per_edge = () if bias is None and fade is None else (bias, fade)
        if fusion.is_stock(attention, MultiheadAttention):
            out, weights = attention.mix(*arguments, *per_edge)
            (x,) = fusion.project(out, attention.out_proj, dropout=dropout, residual=Residual(x))
        else:
            out, weights = attention(*arguments, *per_edge)
            x = x + dropout(out)
        return x if self.norm_first else norm(x), weights

    def _feed_forward_block(self, number: int, x: Tensor) -> Tensor:
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        mlp = self.linear1, self.activation, self.dropout, self.linear2, dropout
        x = fusion.feed_forward(x, mlp, norm=norm if self.norm_first else None, residual=Residual(x))
        return x if self.norm_first else norm(x)

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}, batch_first={self.batch_first}"
