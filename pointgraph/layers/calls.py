"""Calling a layer. The result has the input's form, and comes with weights only if they are asked for."""

from collections.abc import Mapping
from typing import Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from torch import Tensor, nn
from torch_geometric.data import Batch

from pointgraph.inputs.tokens import Input, Points, attribute
from pointgraph.layers.context import Arguments, Context, Needs, sort_masks
from pointgraph.ops.attention.multihead import Weights
from pointgraph.patterns.masks import Mask, is_dense_mask, read_mask
from pointgraph.patterns.neighborhoods import is_local

Returned = TypeVar("Returned", covariant=True)
"""The weights of a layer, or a stack's list of them."""


def call_layer(
    layer: nn.Module, x: Input, keywords: Mapping[str, object], need_weights: bool
) -> tuple[Input, Weights | None]:
    """Call what may be the user's own code with only the arguments that were given, the mask or memory by position."""
    given = {name: value for name, value in keywords.items() if value is not None}
    second = given.pop("memory" if "memory" in keywords else "mask", None)
    return (
        layer(x, second, **given, return_attention_weights=True) if need_weights else (layer(x, second, **given), None)
    )


def for_called_attention(
    x: Points, arguments: Arguments, needs: Needs, context: Context, need_weights: bool
) -> Arguments:
    """A block's arguments, with those that came as attributes and without those that only `conv` takes."""
    mask, edge_index, edge_attr, pos, bias, edge_shift = arguments
    prepared_or_dense = sort_masks(mask, edge_index, "mask")[0]
    if prepared_or_dense is None and needs.neighborhood is None:
        edge_index = edge_index if mask is not None else attribute(x, "edge_index", edge_index)
    elif needs.has_conv:
        mask, edge_index = prepared_or_dense, None
    has_padded_layout = is_dense_mask(mask) or (need_weights and mask is None and edge_index is None)
    if isinstance(x, Batch) and has_padded_layout and not is_local(needs.neighborhood):
        # Ids alone could not tell of empty clouds at the end.
        mask = read_mask("mask", mask, context.tokens.clouds, context.tokens.clouds, needs.heads)
    edge_attr = context.edge_attr if needs.has_conv or needs.edge_dim is not None else edge_attr
    return Arguments(mask, edge_index, edge_attr, attribute(x, "pos", pos), bias, edge_shift)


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


class _Keywords(DecoderKeywords, total=False):
    mask: Mask
    src_mask: Mask
    edge_index: Mask
    edge_attr: Tensor | None
    bias: Tensor | None
    edge_shift: Tensor | None
    batch: Tensor | None
    key_padding_mask: Tensor | None
    src_key_padding_mask: Tensor | None
    memory: Points


class Call(Protocol[Returned]):
    """A layer's `__call__`, for type checkers."""

    @overload
    def __call__(
        self,
        x: Input,
        *given: Points | Mask,
        return_attention_weights: Literal[False] = ...,
        **keywords: Unpack[_Keywords],
    ) -> Input: ...
    @overload
    def __call__(
        self, x: Input, *given: Points | Mask, return_attention_weights: Literal[True], **keywords: Unpack[_Keywords]
    ) -> tuple[Input, Returned]: ...
