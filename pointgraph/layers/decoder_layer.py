"""The DETR-style decoder layer."""

from typing import TYPE_CHECKING

from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Form, Input, Points
from pointgraph.layers import fusion
from pointgraph.layers.calls import Call
from pointgraph.layers.context import Arguments, Context
from pointgraph.layers.detr_layer import DetrLayer, MultiheadAttention, with_pos
from pointgraph.layers.resolvers import Options, Part, Spec, make_activation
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
    norm3: Part
    dropout3: Part
    _attentions = "self_attn", "multihead_attn"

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
        super().__init__(embed_dim, num_heads, mlp_dim, dropout, layer_norm_eps, bias)
        self.norm_first, self.batch_first = norm_first, batch_first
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

        def read(name: str, x: Points, given: Arguments) -> Context:
            names = name, f"{name}_batch", f"{name}_key_padding_mask"
            form: Form = {"batch_first": self.batch_first, "batch_size": batch_size, "like": self.linear1}
            return Context(x, given, self.embed_dim, False, names=names, prepared=None, **form)  # type: ignore[misc]

        own = read("tgt", tgt, Arguments(tgt_mask, tgt_batch, key_padding_mask=tgt_key_padding_mask))
        sources = read("memory", memory, Arguments(None, memory_batch, key_padding_mask=memory_key_padding_mask))
        cross = own.onto(sources, return_attention_weights)
        clouds = own.tokens.clouds, sources.tokens.clouds
        cross.pattern = shared(_read_memory_mask, memory_mask, *clouds, batch_size, self.num_heads)
        own.read_pattern(self.num_heads, name="tgt_mask")
        x, query_pos = own.rows, own.tokens.embedding("query_pos", query_pos, self.embed_dim)
        key = with_pos(sources.rows, sources.tokens.embedding("pos", pos, self.embed_dim))

        def own_inputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            query = with_pos(x, query_pos)
            return query, query, query if self.pos_in_value else x

        def cross_inputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return with_pos(x, query_pos), key, key if self.pos_in_value else sources.rows

        if plan := fusion.plan_for(self, x):
            steps = (None if query_pos is None else own_inputs, own), (cross_inputs, cross)
            return cross.result(*self._fused(plan, x, *steps))
        if self.norm_first:
            x = x + self.dropout1(self.self_attn(*own_inputs(self.norm1(x)), own)[0])
            attended, weights = self.multihead_attn(*cross_inputs(self.norm2(x)), cross)
            x = x + self.dropout2(attended)
            x = x + self.dropout3(self._feed_forward(self.norm3(x)))
        else:
            x = self.norm1(x + self.dropout1(self.self_attn(*own_inputs(x), own)[0]))
            attended, weights = self.multihead_attn(*cross_inputs(x), cross)
            x = self.norm2(x + self.dropout2(attended))
            x = self.norm3(x + self.dropout3(self._feed_forward(x)))
        return cross.result(x, weights)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pos_in_value={self.pos_in_value}"


def _read_memory_mask(mask: Mask, queries: Clouds, keys: Clouds, batch_size: int | None, heads: int) -> Pattern:
    counts = [side.count_if_known(may_wait=not isinstance(mask, Pattern)) for side in (queries, keys)]
    known = [count for count in (*counts, batch_size) if count is not None]
    if any(count != known[0] for count in known):
        raise ValueError(
            f"`tgt` holds {counts[0]} clouds and `memory` {counts[1]}, with `batch_size={batch_size}`, but they must "
            "agree; pass `tgt_batch` and `memory_batch` with (N, C) tensors, and `batch_size` if clouds are empty"
        )
    if None in counts:
        message = "`tgt` and `memory` must hold the same number of clouds"
        require(queries.count_on_device() == keys.count_on_device(), message)
    check_cutoff(pattern := read_mask("memory_mask", mask, queries, keys, heads, stacked_heads=True))
    return pattern
