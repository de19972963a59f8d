"""Reading coordinates."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._pytree import tree_map_only

from pointgraph.checks import MAX_INDEX, check_finite, describe
from pointgraph.clouds import Clouds

Function = TypeVar("Function", bound=Callable[..., Any])
_MAX_COORDINATE = 1e150  # Squared distances must stay finite in float64.


def widest_float(device: torch.device) -> torch.dtype:
    """float64, on every device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def on_values(function: Function) -> Function:
    """For a search that hands coordinates to a kernel: hide it from the compiler and from `torch.func.grad`."""

    @torch.compiler.disable
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return function(*arguments, **keywords)
        arguments, keywords = tree_map_only(Tensor, _unwrapped, (arguments, keywords))
        with temporarily_clear_interpreter_stack():
            return function(*arguments, **keywords)

    return cast(Function, call)


def _unwrapped(tensor: Tensor) -> Tensor:
    plain = torch.func.debug_unwrap(tensor)
    if plain.shape != tensor.shape:
        raise ValueError("a search cannot run under `vmap` of its points; pass the clouds together with `batch`")
    return plain


def check_points(name: str, pos: object, may_wait: bool = True) -> Tensor:
    """`pos` as `(N, D)`, once it is known to hold finite coordinates. A vector is N points on a line."""
    if not isinstance(pos, Tensor) or pos.is_complex() or pos.dtype == torch.bool or pos.layout != torch.strided:
        raise TypeError(f"`{name}` must be a tensor of coordinates, got {describe(pos)}")
    if pos.dim() == 1:
        pos = pos[:, None]
    if pos.dim() != 2 or pos.shape[1] == 0:
        raise ValueError(f"`{name}` must have shape (N, D), got {tuple(pos.shape)}; pass several clouds with `batch`")
    if pos.shape[0] > MAX_INDEX:
        raise ValueError(f"`{name}` holds {pos.shape[0]:,} points, past the limit of {MAX_INDEX:,}")
    check_finite(name, pos, may_wait)
    return pos


def read_points(
    pos: Tensor, batch: Tensor | None, batch_size: int | None = None, names: tuple[str, str] = ("pos", "batch")
) -> tuple[Tensor, Clouds]:
    """Checked coordinates, detached, contiguous and as precise as the device allows, with their clouds."""
    pos = check_points(names[0], pos).detach()
    if pos.dtype == torch.float64 and len(pos) and max(map(abs, pos.aminmax())) > _MAX_COORDINATE:
        raise ValueError(f"`{names[0]}` holds coordinates past the limit of {_MAX_COORDINATE:g}; rescale them")
    clouds = Clouds(batch, len(pos), pos.device, batch_size, names[1])
    return pos.to(widest_float(pos.device)).contiguous(), clouds


def cloud_extremes(pos: Tensor, clouds: Clouds, reduce: str) -> Tensor:
    """The `"amin"` or `"amax"` of `(N, D)` values over each row's cloud, in a shape that broadcasts to the rows."""
    if clouds.count == 1:
        return torch.stack([getattr(column, reduce)() for column in pos.unbind(1)])
    index = clouds.batch[:, None].expand_as(pos)
    extremes = pos.new_zeros(clouds.count, pos.shape[1]).scatter_reduce_(0, index, pos, reduce, include_self=False)
    return extremes.index_select(0, clouds.batch)
