"""The DETR-style decoder layer."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Input, Points, Tokens, read_tokens
from pointgraph.layers.calls import Call
from pointgraph.layers.context import Arguments, Context, read_context
from pointgraph.layers.detr_layer import DetrLayer, with_pos
from pointgraph.layers.multihead import MultiheadAttention
from pointgraph.layers.resolvers import Options, Spec, make_activation
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.attention.request import check_cutoff
from pointgraph.patterns import Pattern
from pointgraph.patterns.masks import Mask, read_mask
from pointgraph.runtime.checks import require


class TransformerDecoderLayer(DetrLayer):
    """Self-attention over the queries, cross-attention onto the memory, then a feed-forward.

    Queries and memory may each be dense or ragged. Column `b` of dense queries reads cloud `b`. Arguments not listed
    are those of `TransformerEncoderLayer`.

    Args:
        pos_in_value: Make each value equal its key's input, positions included.

    Shape:
        `(T, B, embed_dim)`, `(N, embed_dim)` or `Data` queries, returned in the same form.

    Example:
        >>> layer = TransformerDecoderLayer(32, 4, 64, 0.0)
        >>> layer(torch.randn(5, 2, 32), torch.randn(100, 32), memory_batch=torch.arange(100) % 2).shape
        torch.Size([5, 2, 32])
    """

    multihead_attn: MultiheadAttention
    norm3: nn.Module
    dropout3: nn.Module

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
        pos_in_value: bool = False,
        batch_first: bool = False,
        layer_norm_eps: float = 1e-5,
        bias: bool = True,
    ) -> None:
        super().__init__(embed_dim, num_heads, norm_first, batch_first)
        self._add_modules(["self_attn", "multihead_attn"], mlp_dim, dropout, layer_norm_eps, bias)
        self.activation = make_activation(act, act_kwargs)
        self.pos_in_value = pos_in_value

    def forward(
        self,
        tgt: Input,
        memory: Points,
        *,
        pos: Tensor | None = None,
        query_pos: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_batch: Tensor | None = None,
        memory_batch: Tensor | None = None,
        batch_size: int | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the layer.

        Args:
            tgt: The queries: dense, `(N, C)`, `Data` or `Batch`.
            memory: Likewise, with as many clouds. Its `edge_index` is ignored.
            pos: An embedding shaped like the memory, added to cross-attention's keys.
            query_pos: An embedding shaped like the queries, added to them in both attentions.
            memory_key_padding_mask: `(B, S)` or `(N,)`; `True` marks padding.
            tgt_key_padding_mask: Likewise, for the queries.
            tgt_mask: Any mask, for self-attention.
            memory_mask: Any mask, for cross-attention. In an `edge_index`, row 0 is the memory and row 1 the queries.
            tgt_batch: Cloud ids of `(N, C)` queries.
            memory_batch: Cloud ids of `(N, C)` memory.
            batch_size: Number of clouds, if the last ones are empty.
            return_attention_weights: Also return cross-attention's weights, before dropout.

        Returns:
            The new queries in the form of `tgt`, or `(queries, weights)`.
        """

        def read_side(name: str, x: Points, batch: Tensor | None, padding: Tensor | None) -> Tokens:
            names = name, f"{name}_batch", f"{name}_key_padding_mask"
            return read_tokens(
                x,
                self.embed_dim,
                batch,
                padding,
                batch_first=self.batch_first,
                batch_size=batch_size,
                names=names,
                like=self.linear1,
            )

        queries = read_side("tgt", tgt, tgt_batch, tgt_key_padding_mask)
        keys = read_side("memory", memory, memory_batch, memory_key_padding_mask)
        given = Arguments(tgt_mask) if isinstance(tgt, Tensor) else Arguments(tgt_mask).with_attributes(tgt, None, None)
        cross = shared(_read_memory_mask, queries, keys, memory_mask, batch_size, self.num_heads)
        own = read_context(queries, given, self.num_heads, mask_name="tgt_mask")
        x, query_pos = queries.rows(tgt), queries.embedding("query_pos", query_pos, self.embed_dim)
        value, need_weights = keys.rows(memory), return_attention_weights
        key = with_pos(value, keys.embedding("pos", pos, self.embed_dim))

        def own_inputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            query = with_pos(x, query_pos)
            return query, query, query if self.pos_in_value else x

        def cross_inputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return with_pos(x, query_pos), key, key if self.pos_in_value else value

        first, second = self.self_attn, self.multihead_attn
        if plan := self._plan(x, [(first, self.dropout1), (second, self.dropout2)], self.norm3, self.dropout3):
            modes, (own_proj, proj, mlp) = plan
            x, _ = self._fused_attention(x, self.norm1, first, own_inputs, own_proj, own, modes, False)
            x, weights = self._fused_attention(x, self.norm2, second, cross_inputs, proj, cross, modes, need_weights)
            x = self._fused_feed_forward(x, self.norm3, mlp, modes)
        elif self.norm_first:
            x = x + self.dropout1(first(*own_inputs(self.norm1(x)), own, False)[0])
            attended, weights = second(*cross_inputs(self.norm2(x)), cross, need_weights)
            x = x + self.dropout2(attended)
            x = x + self.dropout3(self._feed_forward(self.norm3(x)))
        else:
            x = self.norm1(x + self.dropout1(first(*own_inputs(x), own, False)[0]))
            attended, weights = second(*cross_inputs(x), cross, need_weights)
            x = self.norm2(x + self.dropout2(attended))
            x = self.norm3(x + self.dropout3(self._feed_forward(x)))
        return (queries.restore(x, tgt), weights) if need_weights else queries.restore(x, tgt)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pos_in_value={self.pos_in_value}"


def _read_memory_mask(queries: Tokens, keys: Tokens, mask: Mask, batch_size: int | None, num_heads: int) -> Context:
    _check_same_count(queries.clouds, keys.clouds, batch_size, may_wait=not isinstance(mask, Pattern))
    pattern = read_mask("memory_mask", mask, queries.clouds, keys.clouds, num_heads, stacked_heads=True)
    check_cutoff(pattern)
    return Context(queries, keys, pattern, Arguments())


def _check_same_count(queries: Clouds, keys: Clouds, batch_size: int | None, may_wait: bool) -> None:
    counts = [side.count_if_known(may_wait) for side in (queries, keys)]
    known = [count for count in (*counts, batch_size) if count is not None]
    if any(count != known[0] for count in known):
        raise ValueError(
            f"`tgt` holds {counts[0]} clouds and `memory` {counts[1]}, with `batch_size={batch_size}`, but they must "
            "agree; pass `tgt_batch` and `memory_batch` with (N, C) tensors, and `batch_size` if clouds are empty"
        )
    if None in counts:
        message = "`tgt` and `memory` must hold the same number of clouds"
        require(queries.count_on_device() == keys.count_on_device(), message)
