"""The DETR-style encoder layer."""

from typing import TYPE_CHECKING

from torch import Tensor

from pointgraph.inputs.tokens import Input
from pointgraph.layers import fusion
from pointgraph.layers.calls import Call
from pointgraph.layers.context import Arguments, Context
from pointgraph.layers.detr_layer import DetrLayer, with_pos
from pointgraph.layers.resolvers import Options, Spec, make_activation
from pointgraph.ops.attention.multihead import Weights
from pointgraph.patterns import Neighborhood
from pointgraph.patterns.masks import Mask
from pointgraph.patterns.neighborhoods import check_neighborhood


class TransformerEncoderLayer(DetrLayer):
    """Self-attention, then a feed-forward, each in a residual. `pos` is added to queries and keys.

    Args:
        embed_dim: Channels; divisible by `num_heads`.
        num_heads: Number of heads.
        mlp_dim: Width of the feed-forward.
        dropout: Dropout on the weights, in the feed-forward and on each branch.
        act: A name that PyG knows, a class, an instance (copied), a function, or `None`.
        act_kwargs: Arguments for `act`.
        norm_first: Normalise each sub-block's input; otherwise each residual sum.
        batch_first: Dense input is `(B, S, C)` instead of `(S, B, C)`.
        layer_norm_eps: The norms' epsilon.
        bias: Give the linears and norms a bias.
        neighborhood: `KNN`, `Radius`, `Window` or `Global`. It reads `data.pos`; with plain tensors, pass a prepared
            pattern as the mask instead.

    Shape:
        `(S, B, embed_dim)`, `(N, embed_dim)` or `Data`, returned in the same form.

    Example:
        >>> TransformerEncoderLayer(32, 4, 64, 0.0)(torch.randn(10, 2, 32), pos=torch.randn(10, 2, 32)).shape
        torch.Size([10, 2, 32])
    """

    _attentions = ("self_attn",)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        mlp_dim: int,
        dropout: float,
        *,
        act: Spec = "relu",
        act_kwargs: Options = None,
        norm_first: bool = True,
        batch_first: bool = False,
        layer_norm_eps: float = 1e-5,
        bias: bool = True,
        neighborhood: Neighborhood | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, mlp_dim, dropout, layer_norm_eps, bias)
        self.norm_first, self.batch_first = norm_first, batch_first
        self.activation = make_activation(act, act_kwargs)
        self.neighborhood = check_neighborhood(neighborhood)

    def forward(
        self,
        src: Input,
        src_mask: Mask = None,
        src_key_padding_mask: Tensor | None = None,
        pos: Tensor | None = None,
        *,
        batch: Tensor | None = None,
        edge_index: Mask = None,
        bias: Tensor | None = None,
        edge_shift: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the layer.

        Args:
            src: Dense tokens, `(N, C)`, `Data` or `Batch`.
            src_mask: A float or bool tensor (`(S, S)`, `(B * h, S, S)` or 4-D), an `edge_index` or a prepared pattern.
            src_key_padding_mask: `(B, S)` or `(N,)`; `True` marks padding.
            pos: An embedding shaped like the tokens. `data.pos` is never taken for it.
            batch: `(N,)` cloud ids, in any order.
            edge_index: A graph, in place of `src_mask`.
            bias: As in `Attention`.
            edge_shift: As in `Attention`. Only a graph's `cutoff` reads it.
            return_attention_weights: Also return each head's weights, before dropout.

        Returns:
            The new tokens in the form of `src`, or `(tokens, weights)`.
        """
        given = Arguments(src_mask, batch, edge_index, None, None, src_key_padding_mask, bias, edge_shift)
        names, like, need_weights = ("src", "batch", "src_key_padding_mask"), self.linear1, return_attention_weights
        context = Context(
            src, given, self.embed_dim, need_weights, batch_first=self.batch_first, names=names, like=like
        )
        context.read_pattern(self.num_heads, self.neighborhood, name="src_mask")
        x, pos = context.rows, context.tokens.embedding("pos", pos, self.embed_dim)

        def inputs_of(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            query = with_pos(x, pos)
            return query, query, x

        if plan := fusion.plan_for(self, x):
            return context.result(*self._fused(plan, x, (None if pos is None else inputs_of, context)))
        if self.norm_first:
            attended, weights = self.self_attn(*inputs_of(self.norm1(x)), context)
            x = x + self.dropout1(attended)
            x = x + self.dropout2(self._feed_forward(self.norm2(x)))
        else:
            attended, weights = self.self_attn(*inputs_of(x), context)
            x = self.norm1(x + self.dropout1(attended))
            x = self.norm2(x + self.dropout2(self._feed_forward(x)))
        return context.result(x, weights)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.neighborhood is None else f", neighborhood={self.neighborhood}")
