"""A stack of encoder layers or blocks."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor, nn

from pointgraph.checks import describe
from pointgraph.layers.block import TransformerBlock
from pointgraph.layers.context import Context
from pointgraph.layers.encoder_layer import TransformerEncoderLayer
from pointgraph.layers.heads import Weights
from pointgraph.layers.resolvers import Spec
from pointgraph.layers.stack import Stack, from_torch
from pointgraph.patterns import Window
from pointgraph.patterns.masks import Mask
from pointgraph.tokens import Input


def alternate_shifts(layers: list[Any]) -> None:
    """Flip every second layer's `Window`, so that information crosses the cuts."""
    for layer in layers[1::2]:
        if isinstance(window := layer.neighborhood, Window):
            layer.neighborhood = replace(window, shift=not window.shift)


class TransformerEncoder(Stack):
    """A stack of layers that prepares its pattern once. With a `Window`, the layers alternate `shift`.

    Args:
        encoder_layer: A template, left untouched: a `TransformerEncoderLayer`, a `TransformerBlock` or a
            `torch.nn.TransformerEncoderLayer`. Each layer has its settings and a fresh initialisation.
        num_layers: Number of layers.
        norm: A final norm: a module, used as given, or a name or class.

    Attributes:
        layers: The layers, as a list.

    Example:
        >>> from pointgraph import KNN
        >>> encoder = TransformerEncoder(TransformerBlock(32, 4, neighborhood=KNN(8)), num_layers=3)
        >>> encoder(torch.randn(100, 32), pos=torch.rand(100, 3)).shape
        torch.Size([100, 32])
    """

    def __init__(self, encoder_layer: nn.Module, num_layers: int, norm: Spec = None) -> None:
        if isinstance(encoder_layer, nn.TransformerEncoderLayer):
            encoder_layer = from_torch(encoder_layer, TransformerEncoderLayer)
        if not isinstance(encoder_layer, (TransformerEncoderLayer, TransformerBlock)):
            raise TypeError(
                "`encoder_layer` must be a TransformerEncoderLayer, ours or torch's, or a TransformerBlock, got "
                + describe(encoder_layer)
            )
        self._of_blocks = isinstance(encoder_layer, TransformerBlock)
        dim = encoder_layer.attn.dim if isinstance(encoder_layer, TransformerBlock) else encoder_layer.embed_dim
        super().__init__(encoder_layer, dim, num_layers, norm)
        alternate_shifts(self.layers)

    @overload
    def forward(
        self, src: Input, mask: Mask = ..., src_key_padding_mask: Tensor | None = ..., *, batch: Tensor | None = ...,
        edge_index: Mask = ..., pos: Tensor | None = ..., edge_attr: Tensor | None = ...,
        return_attention_weights: Literal[False] = ...,
    ) -> Input: ...  # fmt: skip

    @overload
    def forward(
        self, src: Input, mask: Mask = ..., src_key_padding_mask: Tensor | None = ..., *, batch: Tensor | None = ...,
        edge_index: Mask = ..., pos: Tensor | None = ..., edge_attr: Tensor | None = ...,
        return_attention_weights: Literal[True],
    ) -> tuple[Input, list[Weights]]: ...  # fmt: skip

    def forward(
        self,
        src: Any,
        mask: Mask = None,
        src_key_padding_mask: Tensor | None = None,
        *,
        batch: Tensor | None = None,
        edge_index: Mask = None,
        pos: Tensor | None = None,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Any:
        """Apply the layers in turn. The arguments mean what they mean to the template; weights come as a list."""
        contexts: list[tuple[Any, Context]] = []
        all_weights = []
        x = src
        for layer in self.layers:
            known = [context for neighborhood, context in contexts if neighborhood == layer.neighborhood]
            if known:
                context = known[0]
            elif self._of_blocks:
                context = layer._read(src, mask, batch, edge_index, edge_attr, pos, src_key_padding_mask)
            else:
                context = layer._read(src, mask, batch, edge_index, src_key_padding_mask, edge_attr)
            contexts.append((layer.neighborhood, context))
            x = layer(x, context, pos=pos, return_attention_weights=return_attention_weights)
            if return_attention_weights:
                x, weights = x
                all_weights.append(weights)
        out = self._normed(x, context.tokens)
        return (out, all_weights) if return_attention_weights else out

    if TYPE_CHECKING:
        __call__ = forward
