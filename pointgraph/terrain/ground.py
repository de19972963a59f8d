"""Estimating the bare ground under a scan, without labels."""

from torch import Tensor

from pointgraph.terrain.cells import heights_above_openings
from pointgraph.terrain.planes import NEIGHBOURS, Neighbours, link, nearest_rows, neighbours
from pointgraph.terrain.roofs import find_low_roofs
from pointgraph.terrain.slopes import add_slopes
from pointgraph.terrain.surfaces import Surfaces, find_surfaces

SQUARE_CELLS = 512
"""Side of the squares in which rasters are made, so that their size does not depend on a scan's extent."""
_SLOPE = 0.15
_BUMP, _CANOPY = 0.3, 1.5  # In cells.


def growing_windows(widest: float) -> list[int]:
    """Odd numbers of cells, each about half as large again as the last, up to one of at least `widest`."""
    windows = [3]
    while windows[-1] < widest:
        windows.append(2 * round(0.75 * windows[-1]) + 1)
    return windows


def survives_openings(heights: Tensor, cell_size: float, windows: list[int]) -> Tensor:
    """`(V,)` true where no opening takes more off the one before it than it would off a gentle hill."""
    drops = heights.diff(dim=1, prepend=heights.new_zeros(len(heights), 1))
    return (drops <= _SLOPE * cell_size * heights.new_tensor(windows) / 2 + 0.1 * cell_size).all(1)


def walk(around: Neighbours, cell_size: float) -> tuple[Surfaces, Surfaces]:
    """The surfaces that a careful and a bold walker can cross."""
    careful = find_surfaces(around, 0.15 * cell_size, _SLOPE)
    return careful, careful.merged(0.3 * cell_size, 0.5)


def find_ground(survives: Tensor, careful: Surfaces, bold: Surfaces) -> Tensor:
    """`(V,)`. Walks win back the ridges and rims that openings cut, and drop the roofs that they leave on a slope."""
    is_roof = (bold.prominence() > 0.7) & (bold.mean(survives) < 0.5)
    is_ground = (survives | (careful.mean(survives) > 0.5)) & ~is_roof
    return is_ground if is_ground.any() else survives


def estimate_ground(lowest: Tensor, windows: list[int]) -> tuple[Tensor, Neighbours]:
    """`(V,)` true for the ground among the lowest points of cells of side 1, and each point's neighbours."""
    heights, around = heights_above_openings(lowest, 1.0, windows), link(lowest)
    careful, bold = walk(around, 1.0)
    first_guess = find_ground(survives_openings(heights, 1.0, windows), careful, bold)
    is_ground = first_guess & ~find_low_roofs(lowest, first_guess, careful, heights[:, -1])
    is_ground &= ~_find_bumps(around, is_ground)
    if len(lowest) <= NEIGHBOURS or not is_ground.any():
        return first_guess, around
    rest = (~is_ground).nonzero()[:, 0]
    is_ground = add_slopes(is_ground, rest, around.of(rest))
    return _add_wooded_slopes(lowest, is_ground, heights[:, :2].amax(1) < _CANOPY), around


def _find_bumps(around: Neighbours, is_ground: Tensor) -> Tensor:
    """`(V,)` true where most of the ground around lies under a point's plane: it is on a low plant."""
    counts = is_ground.take(around.rows)
    is_lower = around.z < around.rises(around.fit_slopes(counts.float())) - _BUMP
    is_on_edge = ((around.z.abs() < _BUMP / 2) & counts).sum(0) >= 3  # The top of a step tilts the plane.
    return ((is_lower & counts).sum(0) > 0.7 * counts.sum(0).clamp(min=2)) & ~is_on_edge


def _add_wooded_slopes(lowest: Tensor, is_ground: Tensor, is_low: Tensor) -> Tensor:
    """`add_slopes` without the cells in which no pulse came through the canopy, as those make any slope rough."""
    kept, rest = (is_ground | is_low).nonzero()[:, 0], (~is_ground & is_low).nonzero()[:, 0]
    if len(kept) <= NEIGHBOURS:
        return is_ground
    nearest = kept[nearest_rows(lowest[kept], lowest[rest], NEIGHBOURS + 1)[:, 1:]]
    return add_slopes(is_ground, rest, neighbours(lowest, lowest[rest], nearest))
