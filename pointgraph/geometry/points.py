"""Reading coordinates."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.inputs.clouds import Clouds
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.memory import in_memory
from pointgraph.runtime.checks import MAX_INDEX, check_finite, describe

_MAX_COORDINATE = 1e150  # Squared distances must stay finite in float64.


def widest_float(device: torch.device) -> torch.dtype:
    """float64, on every device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def as_points(name: str, pos: object) -> Tensor:
    """`pos` as `(N, D)` floating-point coordinates, with no look at its values. A vector is N points on a line."""
    if not isinstance(pos, Tensor) or pos.is_complex() or pos.dtype == torch.bool or pos.layout != torch.strided:
        raise TypeError(f"`{name}` must be a tensor of coordinates, got {describe(pos)}")
    if pos.dim() == 1:
        pos = pos[:, None]
    if pos.dim() != 2 or pos.shape[1] == 0:
        raise ValueError(f"`{name}` must have shape (N, D), got {tuple(pos.shape)}; pass several clouds with `batch`")
    if not torch.compiler.is_compiling() and type(pos.shape[0]) is int and pos.shape[0] > MAX_INDEX:
        raise ValueError(f"`{name}` holds {pos.shape[0]:,} points, past the limit of {MAX_INDEX:,}")
    return pos if pos.is_floating_point() else pos.to(widest_float(pos.device))  # Integers would round or wrap.


def check_points(name: str, pos: object, may_wait: bool = True) -> Tensor:
    """`as_points`, once they are known to be finite."""
    check_finite(name, points := as_points(name, pos), may_wait)
    return points


def read_points(
    pos: object, batch: Tensor | None, batch_size: int | None = None, names: tuple[str, str] = ("pos", "batch")
) -> tuple[Tensor, Clouds]:
    """Detached coordinates and their clouds. An operator then reads their values, through `check_and_read`."""
    points = as_points(names[0], pos).detach()
    return points, Clouds(batch, points.shape[0], points.device, batch_size, names[1])


def widest(pos: Tensor) -> Tensor:
    """Coordinates, contiguous and as precise as the device allows."""
    return in_memory(pos).to(widest_float(pos.device)).contiguous()


def check_and_read(points: Mapping[str, Tensor], *scalars: Tensor) -> list[float]:
    """Check named coordinates, and read `scalars` in the same wait for the device."""
    return check_and_measure(points, *scalars)[1]


def check_and_measure(points: Mapping[str, Tensor], *scalars: Tensor) -> tuple[float, list[float]]:
    """The magnitude of the largest coordinate, and what `check_and_read` returns."""
    given = {name: pos for name, pos in points.items() if len(pos)}
    numbers = [*[extreme for pos in given.values() for extreme in pos.aminmax()], *scalars]
    values = torch.stack(numbers).tolist() if numbers else []
    for index, (name, pos) in enumerate(given.items()):
        if not -_MAX_COORDINATE <= values[2 * index] <= values[2 * index + 1] <= _MAX_COORDINATE:
            check_finite(name, pos)
            raise ValueError(f"`{name}` holds coordinates past the limit of {_MAX_COORDINATE:g}; rescale them")
    return max(map(abs, values[: 2 * len(given)]), default=0.0), values[2 * len(given) :]


def lowest_corners(pos: Tensor, clouds: Clouds) -> Tensor:
    """`cloud_extremes(pos, clouds, "amin")`, for an operator: on a GPU, a scatter's atomics would queue up."""
    if kernel := kernels.find(kernels.curves, pos):
        try:
            corners = kernel.bounds(pos, clouds.layout)[:, : pos.shape[1]]
            return corners if clouds.count == 1 else corners.index_select(0, clouds.batch)
        except KernelError as error:
            error.warn()
    return cloud_extremes(pos, clouds, "amin")


def cloud_extremes(pos: Tensor, clouds: Clouds, reduce: str) -> Tensor:
    """The `"amin"` or `"amax"` of `(N, D)` values over each row's cloud, in a shape that broadcasts to the rows."""
    if clouds.count == 1:
        return torch.stack([getattr(column.contiguous(), reduce)() for column in pos.unbind(1)])
    index = clouds.batch[:, None].expand_as(pos)
    extremes = pos.new_zeros(clouds.count, pos.shape[1]).scatter_reduce_(0, index, pos, reduce, include_self=False)
    return extremes.index_select(0, clouds.batch)
