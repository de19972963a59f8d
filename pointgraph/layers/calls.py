"""Calling a layer. The result has the input's form, and comes with weights only if they are asked for."""

from collections.abc import Mapping
from typing import Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from torch import Tensor, nn

from pointgraph.inputs import sharing
from pointgraph.inputs.tokens import Input, Points
from pointgraph.layers.fusion import are_stock
from pointgraph.ops.attention.multihead import Weights
from pointgraph.patterns.masks import Mask
from pointgraph.runtime.modes import has_global_hook

Returned = TypeVar("Returned", covariant=True)
"""The weights of a layer, or a stack's list of them."""


def is_user_code(layer: nn.Module) -> bool:
    """Whether calling `layer` starts or ends in code that is not ours."""
    return not type(layer).__module__.startswith("pointgraph.") or not are_stock([layer]) or has_global_hook()


def call_layer(
    layer: nn.Module,
    x: Input,
    keywords: Mapping[str, object],
    need_weights: bool,
    prepared: sharing.Prepared | None = None,
) -> tuple[Input, Weights | None]:
    """Call what may be the user's own code with only the arguments that were given, the mask or memory by position."""
    prepared = prepared or sharing.current()
    given = {name: value for name, value in keywords.items() if value is not None}
    second = given.pop("memory" if "memory" in keywords else "mask", None)
    if need_weights:
        return prepared.call(layer, is_user_code(layer), x, second, **given, return_attention_weights=True)
    return prepared.call(layer, is_user_code(layer), x, second, **given), None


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
