"""The call signature that `Attention` and `TransformerBlock` share."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor, nn

from pointgraph.layers.context import Context
from pointgraph.layers.heads import Weights
from pointgraph.patterns.masks import Mask
from pointgraph.tokens import Input


class PointLayer(nn.Module, ABC):
    """A layer over points, whose `pos` is coordinates."""

    @overload
    def forward(
        self, x: Input, mask: Mask = ..., batch: Tensor | None = ..., *, edge_index: Mask = ...,
        edge_attr: Tensor | None = ..., pos: Tensor | None = ..., key_padding_mask: Tensor | None = ...,
        return_attention_weights: Literal[False] = ...,
    ) -> Input: ...  # fmt: skip

    @overload
    def forward(
        self, x: Input, mask: Mask = ..., batch: Tensor | None = ..., *, edge_index: Mask = ...,
        edge_attr: Tensor | None = ..., pos: Tensor | None = ..., key_padding_mask: Tensor | None = ...,
        return_attention_weights: Literal[True],
    ) -> tuple[Input, Weights]: ...  # fmt: skip

    def forward(
        self,
        x: Any,
        mask: Mask = None,
        batch: Tensor | None = None,
        *,
        edge_index: Mask = None,
        edge_attr: Tensor | None = None,
        pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Any:
        """Apply the layer. Explicit arguments override a `Data` object's attributes.

        Args:
            x: `(B, N, C)`, `(N, C)`, `Data` or `Batch`.
            mask: A float or bool (`True` means ignore) tensor that broadcasts to `(B, h, N, N)`, an `edge_index`, or
                a prepared pattern.
            batch: `(N,)` cloud ids, in any order.
            edge_index: A graph, in place of `mask`. Row 1 attends to row 0.
            edge_attr: `(E, edge_dim)` features of those edges.
            pos: Coordinates, `(B, N, D)` or `(N, D)`.
            key_padding_mask: `(B, N)` or `(N,)`; `True` marks padding.
            return_attention_weights: Also return each head's weights, before dropout.

        Returns:
            The new tokens in the form of `x`, or `(tokens, weights)`.
        """
        if isinstance(mask, Context):
            context = mask
        else:
            context = self._read(x, mask, batch, edge_index, edge_attr, pos, key_padding_mask)
        rows, weights = self._apply_rows(context.tokens.rows(x), context, return_attention_weights)
        out = context.tokens.restore(rows, x)
        return (out, weights) if return_attention_weights else out

    if TYPE_CHECKING:
        __call__ = forward

    @abstractmethod
    def _read(
        self, x: Any, mask: Any, batch: Any, edge_index: Any, edge_attr: Any, pos: Any, key_padding_mask: Any
    ) -> Context:
        """Check the arguments and prepare the pattern."""

    @abstractmethod
    def _apply_rows(self, x: Tensor, context: Context, need_weights: bool) -> tuple[Tensor, Weights | None]:
        """The layer on `(N, C)` rows."""
