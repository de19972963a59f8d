"""What all prepared objects share: they move like tensors, and can be trained on wherever they were made."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def outside_inference_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorator for a function whose tensors are kept for later calls, which may have to save them for backward."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return function(*arguments, **keywords)
        with torch.inference_mode(False), torch.no_grad():
            return function(*arguments, **keywords)

    return call


class Movable:  # Not an `ABC`, whose `isinstance` is several times slower.
    """Indices that move with the methods of a tensor, and so with a `Data` object that holds them."""

    @outside_inference_mode
    def to(self, *arguments: object, **keywords: object) -> Self:
        """The same on another device. It takes the arguments of `Tensor.to`, always blocks, and ignores a dtype."""
        device = torch._C._nn._parse_to(*arguments, **keywords)[0]  # type: ignore[call-overload]
        return self if device is None else self._on_device(torch.empty(0, device=device).device)

    def cpu(self) -> Self:
        """The same on the CPU."""
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None, non_blocking: bool = False) -> Self:
        """The same on a GPU."""
        return self.to("cuda" if device is None else device)

    @abstractmethod
    def _on_device(self, device: torch.device) -> Self: ...
