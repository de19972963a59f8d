"""What the DETR encoder and decoder layers share."""

from torch import Tensor, nn

from pointgraph.checks import check_count
from pointgraph.layers.chain import apply_chain
from pointgraph.layers.context import Context
from pointgraph.layers.heads import Weights
from pointgraph.layers.multihead import MultiheadAttention
from pointgraph.layers.resolvers import Options, Spec, make_activation, make_dropout, reset


class DetrLayer(nn.Module):
    """Residual attention and feed-forward sub-blocks, with the parameter names of `torch.nn`'s layers."""

    def __init__(
        self, embed_dim: int, num_heads: int, mlp_dim: int, dropout: float, act: Spec, act_kwargs: Options,
        norm_first: bool, batch_first: bool, layer_norm_eps: float, bias: bool, cross_attends: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.embed_dim, self.num_heads, self.norm_first, self.batch_first = (
            embed_dim,
            num_heads,
            norm_first,
            batch_first,
        )
        self.self_attn = MultiheadAttention(embed_dim, num_heads, dropout, bias)
        if cross_attends:
            self.multihead_attn = MultiheadAttention(embed_dim, num_heads, dropout, bias)
        self.linear1 = nn.Linear(embed_dim, check_count("mlp_dim", mlp_dim), bias=bias)
        self.dropout = make_dropout("dropout", dropout)
        self.linear2 = nn.Linear(mlp_dim, embed_dim, bias=bias)
        for number in range(1, 3 + cross_attends):
            self.add_module(f"norm{number}", nn.LayerNorm(embed_dim, layer_norm_eps, bias=bias))
            self.add_module(f"dropout{number}", nn.Dropout(dropout))
        self.activation = make_activation(act, act_kwargs)

    def reset_parameters(self) -> None:
        """Initialise the layer afresh."""
        reset(*self.children())

    def _attention_block(
        self, number: int, x: Tensor, query_pos: Tensor | None, context: Context, need_weights: bool,
        pos_in_value: bool = False, memory: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Weights | None]:  # fmt: skip
        """Self-attention, or with the `memory`'s keys and values cross-attention, as sub-block `number`."""
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        normed = norm(x) if self.norm_first else x
        query = normed if query_pos is None else normed + query_pos.to(normed.dtype)
        if memory is None:
            out, weights = self.self_attn(query, query, query if pos_in_value else normed, context, need_weights)
        else:
            out, weights = self.multihead_attn(query, *memory, context, need_weights)
        (x,) = apply_chain(out, dropout, residual=x)
        return x if self.norm_first else norm(x), weights

    def _feed_forward_block(self, number: int, x: Tensor) -> Tensor:
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        parts = self.linear1, self.activation, self.dropout, self.linear2, dropout
        (x,) = apply_chain(x, norm if self.norm_first else None, *parts, residual=x)
        return x if self.norm_first else norm(x)

    def extra_repr(self) -> str:
        return f"norm_first={self.norm_first}, batch_first={self.batch_first}"
