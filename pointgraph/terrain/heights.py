"""Each point's height over the ground."""

import torch
from torch import Tensor

from pointgraph.runtime.checks import check_length, describe
from pointgraph.terrain.cells import Cells, lowest_points, scan_points
from pointgraph.terrain.ground import SQUARE_CELLS, estimate_ground, growing_windows
from pointgraph.terrain.planes import (
    Neighbours,
    ground_slopes,
    link,
    nearest_rows,
    planes_across_gaps,
)
from pointgraph.tiling import squares


def height_above_ground(
    pos: Tensor, cell_size: float = 1.0, max_object_size: float = 40.0, *, is_ground: Tensor | None = None
) -> Tensor:
    """Each point's height over the bare ground. Remove low noise first, or it is taken for the ground.

    The ground is the lowest point of each cell, less what ever wider morphological openings remove and what stands on
    walls, plus what is joined to the rest without a step, however steep. Planes through the nearest such points fill
    the gaps.

    Args:
        pos: `(N, 3)` coordinates.
        cell_size: Side of a cell. Steps of under a quarter of it count as ground, and so may a wide roof that is under
            one and a half times as high.
        max_object_size: Width of the widest building.
        is_ground: `(N,)` true for the ground's points, where they are known. Their height is then zero, and nothing
            else counts as ground.

    Returns:
        `(N,)` float32 heights.

    Example:
        >>> pos = torch.cartesian_prod(torch.arange(9), torch.arange(9), torch.tensor([300]))
        >>> pos[40, 2] += 5
        >>> height_above_ground(pos)[39:42].tolist()
        [0.0, 5.0, 0.0]
    """
    points, cell_size = scan_points(pos), check_length("cell_size", cell_size)
    widest = check_length("max_object_size", max_object_size) / cell_size
    if not len(points):
        return torch.empty(0, device=pos.device)
    points = points if cell_size == 1 else points / cell_size  # From here on, lengths are in cells.
    if is_ground is None:
        heights = _over_estimated_ground(points, widest)
    else:
        heights = _over_known_ground(points, _check_mask(is_ground, len(points)))
    return (heights * cell_size).float().to(pos.device)


@torch.inference_mode()  # A small scan spends much of its time in dispatch.
def _over_estimated_ground(points: Tensor, widest: float) -> Tensor:
    windows = growing_windows(widest + 2)  # A window must be wider than the cells that a roof touches.
    cells = lowest_points(points, 1.0)
    lowest = cells.lowest
    planes = torch.empty_like(lowest)
    for rows, core in squares(lowest[:, :2], max(SQUARE_CELLS, windows[-1]), overlap=windows[-1]):
        part = lowest.index_select(0, rows)
        planes[rows[:core]] = _planes(part, core, *estimate_ground(part, windows))
    return _over_planes_of_cells(points, cells, planes)


def _planes(lowest: Tensor, count: int, is_ground: Tensor, around: Neighbours) -> Tensor:
    """As from `fit_planes`, for the first `count` points. The plane of a point on the ground passes through it."""
    planes, gaps = lowest.new_zeros(count, 3), (~is_ground[:count]).nonzero()[:, 0]
    planes[:, 1:] = ground_slopes(around, is_ground)[:count]
    planes[gaps] = planes_across_gaps(lowest.index_select(0, is_ground.nonzero()[:, 0]), lowest[gaps])
    return planes


def _over_planes_of_cells(points: Tensor, cells: Cells, planes: Tensor) -> Tensor:
    """`(N,)` from the planes at the cells' lowest points. It goes a column at a time, which stays in the cache."""
    heights = points[:, 2] - (cells.lowest[:, 2] - planes[:, 0]).take(cells.of_point)
    for axis in range(2):
        backwards = cells.lowest[:, axis].contiguous().take(cells.of_point).sub_(points[:, axis])
        heights.addcmul_(backwards, planes[:, 1 + axis].contiguous().take(cells.of_point))
    return heights


def _over_known_ground(points: Tensor, is_ground: Tensor) -> Tensor:
    heights = torch.zeros_like(points[:, 0])
    if is_ground.all():
        return heights
    ground, others = points[is_ground], points[~is_ground]
    ground_cell, lowest_ground = lowest_points(ground, 1.0)
    cells = lowest_points(others, 1.0)
    over_gaps = _over_planes_of_cells(others, cells, planes_across_gaps(lowest_ground, cells.lowest))

    # Close to the ground, its nearest point tells best on which side of a step a point is.
    slopes = ground_slopes(link(lowest_ground), torch.ones_like(lowest_ground[:, 0], dtype=torch.bool))
    nearest = nearest_rows(ground, others, 1)[:, 0]
    offsets = others - ground[nearest]
    over_nearest = offsets[:, 2] - (slopes[ground_cell[nearest]] * offsets[:, :2]).sum(1)
    heights[~is_ground] = over_nearest.where(offsets[:, :2].norm(dim=1) <= 1, over_gaps)
    return heights


def _check_mask(is_ground: Tensor, count: int) -> Tensor:
    if not isinstance(is_ground, Tensor) or is_ground.dtype != torch.bool or is_ground.shape != (count,):
        raise ValueError(f"`is_ground` must be a bool tensor of shape ({count},), got {describe(is_ground)}")
    if not is_ground.any():
        raise ValueError("`is_ground` marks no point; leave it out to estimate the ground")
    return is_ground.cpu()
