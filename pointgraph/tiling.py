"""Running a model on a scan too large for one call."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product

import torch
from torch import Tensor
from tqdm import tqdm

from pointgraph.geometry.points import check_points
from pointgraph.geometry.voxels import voxelize
from pointgraph.runtime.checks import check_count, check_length, describe

__all__ = ["map_squares", "map_tiles", "squares", "tiles"]


def tiles(pos: Tensor, max_points: int, overlap: float) -> Iterator[tuple[Tensor, int]]:
    """Cut a cloud into boxes that overlap, whatever its density.

    Args:
        pos: `(N, D)` coordinates. Pass only the columns to cut along: `pos[:, :2]` for terrain.
        max_points: Most points in a tile. Up to half of them are context.
        overlap: Width of the context around a tile's core, in the units of `pos`. Where that would be too many
            points, the nearest are kept.

    Yields:
        `(rows, core)`: a tile's rows, of which the first `core` are its own. Each point is in exactly one core.
    """
    pos, overlap = check_points("pos", pos).detach(), check_length("overlap", overlap)
    max_core = check_count("max_points", max_points, 2) // 2
    everything = torch.arange(len(pos), device=pos.device)
    pending = [(everything, everything[:0])] if len(pos) else []
    while pending:
        core, context = pending.pop()
        points = pos.index_select(0, core)
        low, high = points.aminmax(dim=0)
        around = pos.index_select(0, context)
        distance = torch.maximum(low - around, around - high).amax(1)
        context, distance = context[distance <= overlap], distance[distance <= overlap]
        if len(core) <= max_core or len(core) + len(context) <= max_points:
            nearest = distance.argsort(stable=True)[: max_points - len(core)]
            yield torch.cat([core, context[nearest]]), len(core)
            continue
        parts = math.ceil(len(core) / max_core)
        order = points[:, (high - low).argmax()].argsort(stable=True)
        first, second = core[order].tensor_split([len(core) * (parts // 2) // parts])
        pending += [(second, torch.cat([first, context])), (first, torch.cat([second, context]))]


def squares(pos: Tensor, side: float, overlap: float = 0.0) -> Iterator[tuple[Tensor, int]]:
    """Cut a cloud along a fixed grid. Unlike `tiles`, this bounds a piece's extent, and no point moves the cuts.

    Args:
        pos: As in `tiles`.
        side: Side of a square. One has its corner at zero.
        overlap: Width of the context around a square, at most `side`.

    Yields:
        `(rows, core)` for each square that holds a point, as in `tiles`.
    """
    pos, side = check_points("pos", pos).detach(), check_length("side", side)
    if not 0 <= overlap <= side:
        raise ValueError(f"`overlap` must be between 0 and `side` ({side}), got {overlap}")
    if not len(pos):
        return
    cells = (pos / side).floor_()
    voxels = voxelize(cells, 1.0)
    members = voxels.order.split(voxels.ptr.diff().tolist())
    rows_of = {tuple(cell): rows for cell, rows in zip(cells[voxels.first].long().tolist(), members, strict=True)}
    for cell, core in rows_of.items():
        centre, pieces = (pos.new_tensor(cell) + 0.5) * side, [core]
        for other in product(*((place - 1, place, place + 1) for place in cell)):
            if overlap and other != cell and other in rows_of:
                rows = rows_of[other]
                pieces.append(rows[(pos[rows] - centre).abs().amax(1) <= side / 2 + overlap])
        yield torch.cat(pieces), len(core)


def map_tiles(
    function: Callable[[Tensor], Tensor], pos: Tensor, max_points: int, overlap: float, *, progress: bool = False
) -> Tensor:
    """Apply `function` tile by tile, without gradients, and keep each point's result from its own tile.

    Args:
        function: Maps a tile's `(n,)` rows to `(n, ...)` results.
        pos: As in `tiles`, with at least one point.
        max_points: As in `tiles`. It bounds the memory that `function` takes.
        overlap: As in `tiles`. The model's receptive field is a good choice.
        progress: Show a progress bar.

    Returns:
        `(N, ...)` results in the order of `pos`.

    Example:
        >>> pos = torch.rand(1000, 2)
        >>> map_tiles(lambda rows: pos[rows].sum(1), pos, max_points=200, overlap=0.1).equal(pos.sum(1))
        True
    """
    return _map(function, pos, tiles(pos, max_points, overlap), progress)


def map_squares(
    function: Callable[[Tensor], Tensor], pos: Tensor, side: float, overlap: float, *, progress: bool = False
) -> Tensor:
    """`map_tiles` on the pieces of `squares`, for work whose cost grows with the area, such as a raster."""
    return _map(function, pos, squares(pos, side, overlap), progress)


def _map(
    function: Callable[[Tensor], Tensor], pos: Tensor, pieces: Iterable[tuple[Tensor, int]], progress: bool
) -> Tensor:
    out = None
    with torch.no_grad(), tqdm(total=len(pos), unit="point", unit_scale=True, disable=not progress) as bar:
        for rows, core in pieces:
            result = function(rows)
            if not isinstance(result, Tensor) or result.shape[:1] != rows.shape:
                raise ValueError(f"`function` must return a row for each of {len(rows)} points, got {describe(result)}")
            if out is None:
                out = torch.empty(len(pos), *result.shape[1:], dtype=result.dtype, device=pos.device)
            out[rows[:core]] = result[:core].to(pos.device)
            bar.update(core)
    if out is None:
        raise ValueError("`pos` holds no points")
    return out
