"""A stack of decoder layers."""

from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from pointgraph.checks import describe
from pointgraph.layers.decoder_layer import DecoderKeywords, TransformerDecoderLayer
from pointgraph.layers.heads import Weights
from pointgraph.layers.resolvers import Spec
from pointgraph.layers.stack import Stack, from_torch
from pointgraph.tokens import Input


class TransformerDecoder(Stack):
    """A stack of decoder layers that prepares its patterns once.

    Args:
        decoder_layer: A template, left untouched: a `TransformerDecoderLayer`, ours or `torch.nn`'s.
        num_layers: Number of layers.
        norm: A final norm: a module, used as given, or a name or class.
        return_intermediate: Return every layer's normed output, stacked on a new first axis. That is a tensor even
            for `Data` queries.

    Attributes:
        layers: The layers, as a list.

    Example:
        >>> decoder = TransformerDecoder(TransformerDecoderLayer(32, 4, 64, 0.0), 3, return_intermediate=True)
        >>> decoder(torch.randn(5, 2, 32), torch.randn(20, 2, 32)).shape
        torch.Size([3, 5, 2, 32])
    """

    def __init__(
        self, decoder_layer: nn.Module, num_layers: int, norm: Spec = None, *, return_intermediate: bool = False
    ) -> None:
        if isinstance(decoder_layer, nn.TransformerDecoderLayer):
            decoder_layer = from_torch(decoder_layer, TransformerDecoderLayer)
        if not isinstance(decoder_layer, TransformerDecoderLayer):
            raise TypeError(f"`decoder_layer` must be a TransformerDecoderLayer, got {describe(decoder_layer)}")
        super().__init__(decoder_layer, decoder_layer.embed_dim, num_layers, norm)
        self.return_intermediate = return_intermediate

    @overload
    def forward(
        self, tgt: Input, memory: Tensor | Data | Batch, *, return_attention_weights: Literal[False] = ...,
        **keywords: Unpack[DecoderKeywords],
    ) -> Input: ...  # fmt: skip

    @overload
    def forward(
        self, tgt: Input, memory: Tensor | Data | Batch, *, return_attention_weights: Literal[True],
        **keywords: Unpack[DecoderKeywords],
    ) -> tuple[Input, list[Weights]]: ...  # fmt: skip

    def forward(
        self, tgt: Any, memory: Tensor | Data | Batch, *, return_attention_weights: bool = False, **keywords: Any
    ) -> Any:
        """Apply the layers in turn, with the keywords of `TransformerDecoderLayer`. Weights come as a list."""
        embeddings = {name: keywords.pop(name, None) for name in ("pos", "query_pos")}
        own, cross = self.layers[0]._read(tgt, memory, **keywords)
        outputs, all_weights = [], []
        for layer in self.layers:
            tgt = layer(
                tgt, memory, tgt_mask=own, memory_mask=cross, return_attention_weights=return_attention_weights,
                **embeddings,
            )  # fmt: skip
            if return_attention_weights:
                tgt, weights = tgt
                all_weights.append(weights)
            if self.return_intermediate:
                outputs.append(self._normed(tgt.x if isinstance(tgt, Data) else tgt, own.tokens))
        out = torch.stack(outputs) if self.return_intermediate else self._normed(tgt, own.tokens)
        return (out, all_weights) if return_attention_weights else out

    if TYPE_CHECKING:
        __call__ = forward

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, return_intermediate={self.return_intermediate}"
