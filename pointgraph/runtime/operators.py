"""Making a function that reads values, such as a search, known to torch's tracers."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

from pointgraph.runtime.modes import is_transformed, is_watched

Arguments = ParamSpec("Arguments")
ORDINARY_TENSORS = Tensor, torch.nn.Parameter


def index_operator(
    fake: Callable[..., list[Tensor]], syncs: bool = True
) -> Callable[[Callable[Arguments, list[Tensor]]], Callable[Arguments, list[Tensor]]]:
    """Decorator for a function that reads values and returns indices, which have no gradient.

    `fake` gives the results' shapes. The function itself always sees real tensors, so it may check them. One that
    `syncs` with the host is kept out of the CUDA graphs that `mode="reduce-overhead"` captures.
    """

    def define(function: Callable[Arguments, list[Tensor]]) -> Callable[Arguments, list[Tensor]]:
        @functools.wraps(function)
        def without_aliases(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> list[Tensor]:
            return on_their_own(function(*arguments, **keywords))

        def refuse_vmap(*_: object, **__: object) -> None:
            raise ValueError("a search cannot run under `vmap` of its points; pass the clouds together with `batch`")

        name, tags = f"pointgraph::{function.__name__}", [torch.Tag.cudagraph_unsafe] if syncs else []
        registered = torch.library.custom_op(name, without_aliases, mutates_args=(), tags=tags)
        registered.register_fake(fake)
        registered.register_vmap(refuse_vmap)

        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> list[Tensor]:
            first = arguments[0]
            is_direct = not is_watched() and not is_transformed() and type(first) in ORDINARY_TENSORS
            return (function if is_direct else registered)(*arguments, **keywords)

        return call

    return define


def unknown_size(minimum: int = 0) -> int:
    """For a fake: a size that depends on values."""
    return torch.library.get_ctx().new_dynamic_size(min=minimum)  # type: ignore[return-value]


def on_their_own(tensors: list[Tensor]) -> list[Tensor]:
    """An operator's results must be laid out as its fake's are, and share no memory."""
    results: list[Tensor] = []
    for tensor in tensors:
        is_shared = any(torch._C._is_alias_of(tensor, other) for other in results)  # type: ignore[attr-defined]
        needs_copy = is_shared or tensor.storage_offset() != 0 or not tensor.is_contiguous()
        results.append(tensor.clone(memory_format=torch.contiguous_format) if needs_copy else tensor)
    return results
