"""Calling a layer. The result has the input's form, and comes with weights only if they are asked for."""

from collections.abc import Mapping
from typing import Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from torch import Tensor, nn

from pointgraph.ops.attention.multihead import Weights
from pointgraph.patterns.masks import Mask
from pointgraph.tokens import Input, Points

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
