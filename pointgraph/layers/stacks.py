"""The encoder and decoder stacks."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, TypeVar, Unpack

import torch
from torch import Tensor, nn

from pointgraph.inputs import sharing
from pointgraph.inputs.tokens import Input, Points, features
from pointgraph.layers.block import TransformerBlock
from pointgraph.layers.calls import Call, DecoderKeywords, call_layer
from pointgraph.layers.context import Arguments, Context
from pointgraph.layers.decoder_layer import TransformerDecoderLayer
from pointgraph.layers.encoder_layer import TransformerEncoderLayer
from pointgraph.layers.resolvers import Spec, make_norm, reset
from pointgraph.ops.attention.multihead import Weights
from pointgraph.patterns import Window
from pointgraph.patterns.masks import Mask
from pointgraph.patterns.neighborhoods import check_neighborhood
from pointgraph.runtime.checks import check_count, describe

Layer = TypeVar("Layer", TransformerEncoderLayer, TransformerDecoderLayer)


def alternate_shifts(layers: Iterable[nn.Module]) -> None:
    """Flip every second layer's `Window`, so that information crosses the cuts."""
    for layer in list(layers)[1::2]:
        if isinstance(window := layer.neighborhood, Window):
            layer.neighborhood = check_neighborhood(replace(window, shift=not window.shift))  # type: ignore[assignment]


def _from_torch(template: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer, kind: type[Layer]) -> Layer:
    """Our `kind` of layer, with the settings, device and dtype of a `torch.nn` one."""
    if type(template).forward not in (nn.TransformerEncoderLayer.forward, nn.TransformerDecoderLayer.forward):
        raise TypeError(f"{type(template).__name__} overrides `forward`, which a stack cannot carry over")
    attention, weight = template.self_attn, template.linear1.weight
    layer = kind(
        attention.embed_dim,
        attention.num_heads,
        template.linear1.out_features,
        attention.dropout,
        act=template.activation,
        norm_first=template.norm_first,
        batch_first=attention.batch_first,
        bias=template.linear1.bias is not None,
    )
    for name, module in template.named_children():
        if name.startswith(("norm", "dropout")):
            setattr(layer, name, copy.deepcopy(module))
    return layer.to(weight.device, weight.dtype)


def _refuse_change(*_: object, **__: object) -> NoReturn:
    raise TypeError("a stack's layers can only be replaced one by one, as in `stack.layers[0] = layer`")


class _Layers(list[nn.Module]):
    """A stack's layers. Assigning to an item replaces that layer, and any other change would be lost."""

    def __init__(self, layers: list[nn.Module], stack: nn.Module) -> None:
        super().__init__(layers)
        self._stack = stack

    def __setitem__(self, index: int, layer: nn.Module) -> None:  # type: ignore[override]
        if not isinstance(index, int):
            _refuse_change()
        self._stack.add_module(str(range(len(self))[index]), layer)
        super().__setitem__(index, layer)

    def __reduce__(self) -> tuple[type, tuple[list[nn.Module]]]:
        return list, (self[:],)

    append = extend = insert = pop = remove = clear = reverse = sort = _refuse_change
    __delitem__ = __iadd__ = __imul__ = _refuse_change


class Stack(nn.Module):
    """Fresh layers with a template's settings, registered as `"0"`, `"1"`, ..., and a final `norm`."""

    def __init__(self, template: nn.Module, dim: int, num_layers: int, norm: Spec) -> None:
        super().__init__()
        self.num_layers = check_count("num_layers", num_layers)
        self._batch_first = getattr(template, "batch_first", True)
        for index in range(num_layers):
            layer = copy.deepcopy(template).train()
            reset(layer)
            self.add_module(str(index), layer)
        self.norm = norm if norm is None or isinstance(norm, nn.Module) else make_norm(norm, dim, None)

    @property
    def layers(self) -> list[nn.Module]:
        """The layers, in order."""
        layers = [getattr(self, str(index)) for index in range(self.num_layers)]
        return layers if torch.compiler.is_compiling() else _Layers(layers, self)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "layers":
            _refuse_change()
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        """Initialise every layer, and the norm, afresh."""
        reset(*self.children())

    def _run(
        self, x: Input, keywords: Mapping[str, object], need_weights: bool
    ) -> Iterator[tuple[Input, Weights | None]]:
        """Each layer's result, in turn."""
        prepared = sharing.current()
        for layer in self.layers:
            x, weights = call_layer(layer, x, keywords, need_weights, prepared)
            yield x, weights

    def _normed(self, x: Input, batch: Tensor | None, padding: Tensor | None, mask: Mask) -> Input:
        if self.norm is None:
            return x
        given = Arguments(mask, batch, key_padding_mask=padding)
        context = Context(x, given, None, False, batch_first=self._batch_first)
        return context.tokens.restore(context.norm(self.norm, context.rows), x)

    def extra_repr(self) -> str:
        norm = "None" if self.norm is None else type(self.norm).__name__
        return f"layer={type(self.layers[0]).__name__}, num_layers={self.num_layers}, norm={norm}"


class TransformerEncoder(Stack):
    """A stack of layers that prepares its pattern once. With a `Window`, the layers alternate `shift`.

    Args:
        encoder_layer: A template, left untouched: a `TransformerEncoderLayer`, a `TransformerBlock` or a
            `torch.nn.TransformerEncoderLayer`. Each layer has its settings and a fresh initialisation.
        num_layers: Number of layers.
        norm: A final norm: a module, used as given, or a name or class.

    Attributes:
        layers: The layers, as a list. Assigning to an item replaces that layer.

    Example:
        >>> from pointgraph import KNN
        >>> encoder = TransformerEncoder(TransformerBlock(32, 4, neighborhood=KNN(8)), num_layers=3)
        >>> encoder(torch.randn(100, 32), pos=torch.rand(100, 3)).shape
        torch.Size([100, 32])
    """

    def __init__(self, encoder_layer: nn.Module, num_layers: int, norm: Spec = None) -> None:
        if isinstance(encoder_layer, nn.TransformerEncoderLayer):
            encoder_layer = _from_torch(encoder_layer, TransformerEncoderLayer)
        if not isinstance(encoder_layer, (TransformerEncoderLayer, TransformerBlock)):
            kinds = "a TransformerEncoderLayer, ours or torch's, or a TransformerBlock"
            raise TypeError(f"`encoder_layer` must be {kinds}, got {describe(encoder_layer)}")
        self._of_blocks = isinstance(encoder_layer, TransformerBlock)
        dim = encoder_layer.dim if isinstance(encoder_layer, TransformerBlock) else encoder_layer.embed_dim
        super().__init__(encoder_layer, dim, num_layers, norm)
        alternate_shifts(self.layers)

    def forward(
        self,
        src: Input,
        mask: Mask = None,
        src_key_padding_mask: Tensor | None = None,
        *,
        batch: Tensor | None = None,
        edge_index: Mask = None,
        pos: Tensor | None = None,
        edge_attr: Tensor | None = None,
        bias: Tensor | None = None,
        edge_shift: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, list[Weights | None]]:
        """Apply the layers in turn. The arguments mean what they mean to the template; weights come as a list."""
        if edge_attr is not None and not self._of_blocks:
            raise ValueError("got `edge_attr`, but only a TransformerBlock with `edge_dim` or `conv` takes it")
        padding = {"key_padding_mask" if self._of_blocks else "src_key_padding_mask": src_key_padding_mask}
        keywords = Arguments(mask, batch, edge_index, edge_attr, pos, None, bias, edge_shift)._asdict() | padding
        out, all_weights = src, []
        for out, weights in self._run(src, keywords, return_attention_weights):  # noqa: B007
            all_weights.append(weights)
        out = self._normed(out, batch, src_key_padding_mask, edge_index if mask is None else mask)
        return (out, all_weights) if return_attention_weights else out

    if TYPE_CHECKING:
        __call__: Call[list[Weights]]


class TransformerDecoder(Stack):
    """A stack of decoder layers that prepares its patterns once.

    Args:
        decoder_layer: A template, left untouched: a `TransformerDecoderLayer`, ours or `torch.nn`'s.
        num_layers: Number of layers.
        norm: A final norm: a module, used as given, or a name or class.
        return_intermediate: Return every layer's normed output, stacked on a new first axis. That is a tensor even
            for `Data` queries.

    Attributes:
        layers: The layers, as a list. Assigning to an item replaces that layer.

    Example:
        >>> decoder = TransformerDecoder(TransformerDecoderLayer(32, 4, 64, 0.0), 3, return_intermediate=True)
        >>> decoder(torch.randn(5, 2, 32), torch.randn(20, 2, 32)).shape
        torch.Size([3, 5, 2, 32])
    """

    def __init__(
        self, decoder_layer: nn.Module, num_layers: int, norm: Spec = None, *, return_intermediate: bool = False
    ) -> None:
        if isinstance(decoder_layer, nn.TransformerDecoderLayer):
            decoder_layer = _from_torch(decoder_layer, TransformerDecoderLayer)
        if not isinstance(decoder_layer, TransformerDecoderLayer):
            raise TypeError(f"`decoder_layer` must be a TransformerDecoderLayer, got {describe(decoder_layer)}")
        super().__init__(decoder_layer, decoder_layer.embed_dim, num_layers, norm)
        self.return_intermediate = return_intermediate

    def forward(
        self, tgt: Input, memory: Points, *, return_attention_weights: bool = False, **keywords: Unpack[DecoderKeywords]
    ) -> Points | tuple[Points, list[Weights | None]]:
        """Apply the layers in turn, with the keywords of `TransformerDecoderLayer`. Weights come as a list."""
        for_norm = keywords.get("tgt_batch"), keywords.get("tgt_key_padding_mask"), keywords.get("tgt_mask")
        out, outputs, all_weights = tgt, [], []
        for out, weights in self._run(tgt, {"memory": memory, **keywords}, return_attention_weights):
            all_weights.append(weights)
            if self.return_intermediate:
                outputs.append(features(self._normed(out, *for_norm)))
        result = torch.stack(outputs) if self.return_intermediate else self._normed(out, *for_norm)
        return (result, all_weights) if return_attention_weights else result

    if TYPE_CHECKING:
        __call__: Call[list[Weights]]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, return_intermediate={self.return_intermediate}"
