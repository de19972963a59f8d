"""The DETR-style decoder layer."""

from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from torch import Tensor
from torch_geometric.data import Batch, Data

from pointgraph.checks import require
from pointgraph.clouds import Clouds
from pointgraph.layers.context import Context, read_context
from pointgraph.layers.detr_layer import DetrLayer
from pointgraph.layers.heads import Weights
from pointgraph.layers.resolvers import Options, Spec
from pointgraph.patterns import Pattern
from pointgraph.patterns.masks import Mask, read_mask
from pointgraph.tokens import Input, Tokens, read_tokens


class DecoderKeywords(TypedDict, total=False):
    pos: Tensor | None
    query_pos: Tensor | None
    memory_key_padding_mask: Tensor | None
    tgt_key_padding_mask: Tensor | None
    tgt_mask: Mask
    memory_mask: Mask
    tgt_batch: Tensor | None
    memory_batch: Tensor | None
    batch_size: int | None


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
        super().__init__(
            embed_dim, num_heads, mlp_dim, dropout, act, act_kwargs, norm_first, batch_first, layer_norm_eps, bias, True
        )
        self.pos_in_value = pos_in_value

    @overload
    def forward(
        self, tgt: Input, memory: Tensor | Data | Batch, *, return_attention_weights: Literal[False] = ...,
        **keywords: Unpack[DecoderKeywords],
    ) -> Input: ...  # fmt: skip

    @overload
    def forward(
        self, tgt: Input, memory: Tensor | Data | Batch, *, return_attention_weights: Literal[True],
        **keywords: Unpack[DecoderKeywords],
    ) -> tuple[Input, Weights]: ...  # fmt: skip

    def forward(
        self,
        tgt: Any,
        memory: Tensor | Data | Batch,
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
    ) -> Any:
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
        if isinstance(tgt_mask, Context) and isinstance(memory_mask, Context):
            own, cross = tgt_mask, memory_mask
        else:
            own, cross = self._read(
                tgt, memory, memory_key_padding_mask, tgt_key_padding_mask, tgt_mask, memory_mask, tgt_batch,
                memory_batch, batch_size,
            )  # fmt: skip
        query_pos = own.tokens.embedding("query_pos", query_pos, self.embed_dim)
        pos, value = cross.tokens.embedding("pos", pos, self.embed_dim), cross.tokens.rows(memory)
        key = value if pos is None else value + pos.to(value.dtype)
        x, _ = self._attention_block(1, own.tokens.rows(tgt), query_pos, own, False, self.pos_in_value)
        x, weights = self._attention_block(
            2, x, query_pos, cross, return_attention_weights, memory=(key, key if self.pos_in_value else value)
        )
        out = own.tokens.restore(self._feed_forward_block(3, x), tgt)
        return (out, weights) if return_attention_weights else out

    if TYPE_CHECKING:
        __call__ = forward

    def _read(
        self, tgt: Any, memory: Any, memory_key_padding_mask: Any = None, tgt_key_padding_mask: Any = None,
        tgt_mask: Any = None, memory_mask: Any = None, tgt_batch: Any = None, memory_batch: Any = None,
        batch_size: int | None = None,
    ) -> tuple[Context, Context]:  # fmt: skip
        """The contexts of self-attention and of cross-attention."""

        def read(name: str, x: Any, batch: Any, padding: Any) -> Tokens:
            return read_tokens(
                x, self.embed_dim, batch, padding, batch_first=self.batch_first, batch_size=batch_size,
                names=(name, f"{name}_batch", f"{name}_key_padding_mask"), like=self.linear1,
            )  # fmt: skip

        queries = read("tgt", tgt, tgt_batch, tgt_key_padding_mask)
        keys = read("memory", memory, memory_batch, memory_key_padding_mask)
        _check_same_count(queries.clouds, keys.clouds, batch_size, may_wait=not isinstance(memory_mask, Pattern))
        own = read_context(
            tgt, queries, tgt_mask, None, None, None, heads=self.num_heads, neighborhood=None, mask_name="tgt_mask",
            stacked_heads=True,
        )  # fmt: skip
        return own, Context(
            keys, read_mask("memory_mask", memory_mask, queries.clouds, keys.clouds, self.num_heads, True)
        )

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
