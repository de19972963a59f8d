"""A model's voxels, taps and patches."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.geometry.curves import MAX_CELL
from pointgraph.geometry.points import check_and_measure, widest
from pointgraph.geometry.taps import Taps
from pointgraph.geometry.voxels import check_resolution, find_cells, voxelize
from pointgraph.inputs.clouds import Clouds
from pointgraph.models.hierarchy import Level
from pointgraph.models.ptv3.variants import VARIANTS
from pointgraph.patterns.serialized import CurvePatches, highest_cells
from pointgraph.runtime.checks import check_finite

STEM_SIZE = 5


class LevelPlan(NamedTuple):
    """What the stages of one level need."""

    stride: int
    """How many cells of the finer level go along one of this level's."""
    patch_size: int
    attention_depth: int
    """Most blocks that attend in one stage."""
    convolves: bool


class Grid(NamedTuple):
    """The settings that decide a model's geometry."""

    variant: str
    voxel_size: float
    origin: tuple[float, ...] | None
    orders: tuple[str, ...]
    levels: tuple[LevelPlan, ...]


@torch.compiler.disable
def build_levels(
    grid: Grid, pos: Tensor, clouds: Clouds, cells: Tensor | None, *, may_shuffle: bool, is_kept: bool
) -> list[Level]:
    """The levels of points, which lie in the checked `cells` if those are given.

    Unless it `may_shuffle`, unused orders are left out. Unless it `is_kept` for other calls, the stem gets cells in
    place of its taps, which are the largest part and are needed only once.
    """
    variant, batch = VARIANTS[grid.variant], None if clouds.is_single else clouds.batch
    if pos.shape[1] != 3:
        raise ValueError(f"`pos` must have shape (N, 3), got {tuple(pos.shape)}")
    if has_cells := cells is not None:
        check_finite("pos", pos)
    found = voxelize(cells := _find_cells(grid, pos, clouds) if cells is None else cells, 1, batch)
    voxels = None if has_cells and len(found.first) == len(cells) else found  # The caller's voxels keep their order.
    if voxels is not None:  # Each voxel keeps a real point, as in the authors' sampling.
        cells, pos = cells[voxels.first], pos[voxels.first]

    levels, highest = [], None
    for index, plan in enumerate(grid.levels):
        if index:
            voxels = voxelize(cells, plan.stride, batch, origin=0)
            cells, pos = cells[voxels.first] // plan.stride, voxels.centroids(pos)
        if batch is not None and voxels is not None:
            batch = voxels.batch
        clouds = Clouds(batch, len(cells), cells.device)
        if highest is not None and voxels is not None and variant.inherits_cube:
            highest = highest.expand_as(voxels.index)[voxels.first] // plan.stride
        else:
            highest = highest_cells(cells, clouds) + variant.spare_cells

        level = Level(voxels, pos, batch)
        if index == 0 and variant.has_conv_stem:
            level.parts["stem"] = Taps(cells, batch, STEM_SIZE) if is_kept else cells
        if plan.convolves:
            level.parts["taps"] = Taps(cells, batch)
        if plan.attention_depth:
            for order in grid.orders if may_shuffle else grid.orders[: plan.attention_depth]:
                level.parts[order] = CurvePatches(plan.patch_size, order).of_cells(cells, clouds, highest)
            if variant.rotates_by_cells:
                level.parts["cells"] = cells.float()
        levels.append(level)
    return levels


def _find_cells(grid: Grid, pos: Tensor, clouds: Clouds) -> Tensor:
    """Each point's cell, counted from the lowest of its cloud."""
    if not len(pos):
        return pos.long()
    cells = find_cells(wide := widest(pos.detach()), grid.voxel_size, clouds, grid.origin)
    largest, (highest,) = check_and_measure({"pos": wide}, cells.max())
    if not highest <= MAX_CELL:
        raise ValueError(
            f"`voxel_size` {grid.voxel_size} makes a cloud {highest + 1:,.0f} voxels long, past the limit of "
            f"{MAX_CELL + 1:,}; use larger voxels or drop outliers"
        )
    check_resolution(pos, largest, grid.voxel_size, clouds)
    return cells.long()
