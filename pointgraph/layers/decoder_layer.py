"""The DETR-style decoder layer."""

from typing import TYPE_CHECKING

from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import Input, Points, Tokens, read_tokens
from pointgraph.layers.calls import Call
from pointgraph.layers.context import Arguments, Cache, Context, Needs, read_context
from pointgraph.layers.detr_layer import DetrLayer
from pointgraph.layers.resolvers import Options, Spec, make_activation
from pointgraph.ops.attention.multihead import Weights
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
        _cache: Cache | None = None,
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
            _cache: Only stacks pass it.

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

        def read() -> tuple[Context, Context]:
            queries = read_side("tgt", tgt, tgt_batch, tgt_key_padding_mask)
            keys = read_side("memory", memory, memory_batch, memory_key_padding_mask)
            _check_same_count(queries.clouds, keys.clouds, batch_size, may_wait=not isinstance(memory_mask, Pattern))
            own = read_context(tgt, queries, Arguments(tgt_mask), Needs(self.num_heads, mask_name="tgt_mask"))
            return own, Context(
                keys, read_mask("memory_mask", memory_mask, queries.clouds, keys.clouds, self.num_heads, True)
            )

        own, cross = (_cache or Cache()).get((self.num_heads, self.batch_first), read)
        query_pos = own.tokens.embedding("query_pos", query_pos, self.embed_dim)
        pos, value = cross.tokens.embedding("pos", pos, self.embed_dim), cross.tokens.rows(memory)
        key = value if pos is None else value + pos.to(value.dtype)
        x, _ = self._attention_block(1, own.tokens.rows(tgt), query_pos, own, pos_in_value=self.pos_in_value)
        keys_and_values = key, key if self.pos_in_value else value
        x, weights = self._attention_block(
            2, x, query_pos, cross, need_weights=return_attention_weights, memory=keys_and_values
        )
        out = own.tokens.restore(self._feed_forward_block(3, x), tgt)
        return (out, weights) if return_attention_weights else out

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pos_in_value={self.pos_in_value}"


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
