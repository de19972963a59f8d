"""Cutting a cloud into boxes with context, in memory that does not grow with it.

Unlike `tiling.tiles`, it sorts no rows and holds no index of them: each box is read from the cloud, a chunk at a time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.geometry.points import widest
from pointgraph.geometry.voxels import voxelize
from pointgraph.runtime.checks import check_finite

CONTEXT = 0.25
"""The points of context around a box, as a share of its own."""
POINTS_PER_VOXEL = 4
"""A box may hold this many points for each voxel that it may hold."""
_CHUNK, _SAMPLE = 2**16, 2**16


class Box(NamedTuple):
    """The points of rows `first` to `stop` that have `low <= pos < high`."""

    low: Tensor
    high: Tensor
    first: int
    stop: int


class Tile(NamedTuple):
    rows: Tensor
    """In rising order."""
    is_core: Tensor
    """Whether each is in the box, and not context."""


class ChunkedCloud:
    """A cloud of at least one point, with each chunk's bounds, which spare a box most of a scan in file order."""

    def __init__(self, pos: Tensor) -> None:
        self.pos, self.chunks = pos, pos.split(_CHUNK)
        bounds = [torch.stack(chunk.t().contiguous().aminmax(dim=1)) for chunk in self.chunks]
        self.lows, self.highs = widest(torch.stack(bounds)).unbind(1)
        if not (self.lows.isfinite().all() and self.highs.isfinite().all()):
            check_finite("pos", pos)

    def tiles(self, max_voxels: int, voxel_size: float) -> Iterator[Tile]:
        """Boxes of at most `max_voxels` voxels, each with the nearest points around it. Each point is in one box."""
        edge = torch.full_like(self.lows[0], math.inf)
        pending, max_points = [Box(-edge, edge, 0, len(self.pos))], POINTS_PER_VOXEL * max_voxels
        while pending:
            rows, count = self._read(box := pending.pop(), max_points)
            parts = math.ceil(count / max_points)
            if parts > 1:
                sample = rows[:: max(len(rows) // _SAMPLE, 1)]
            elif count > max_voxels:
                sample = rows[voxelize(self.pos.index_select(0, rows), voxel_size).first]
                parts = math.ceil(len(sample) / max_voxels)
            if parts > 1:
                pending += _cut(box, widest(self.pos.index_select(0, sample)), parts)
            elif count:
                yield self._with_context(box, rows)

    def _columns(self, chunk: int) -> Tensor:
        return widest(self.chunks[chunk].t())

    def _is_inside(self, box: Box, columns: Tensor, rows: Tensor) -> Tensor:
        is_inside = ((columns >= box.low[:, None]) & (columns < box.high[:, None])).all(0)
        return is_inside & (rows >= box.first) & (rows < box.stop)

    def _rows(self, chunk: int) -> Tensor:
        return torch.arange(chunk * _CHUNK, chunk * _CHUNK + len(self.chunks[chunk]), device=self.pos.device)

    def _read(self, box: Box, limit: int) -> tuple[Tensor, int]:
        """The rows in `box`, thinned evenly if there are over `limit`, and how many there are."""
        found, count, step = [self._rows(0)[:0]], 0, 1
        for chunk in ((self.lows < box.high) & (self.highs >= box.low)).all(1).nonzero()[:, 0].tolist():
            rows = self._rows(chunk)
            rows = rows[self._is_inside(box, self._columns(chunk), rows)]
            found.append(rows[-count % step :: step].clone())
            count += len(rows)
            while count > limit * step:
                found, step = [torch.cat(found)[::2].clone()], 2 * step
        return torch.cat(found), count

    def _with_context(self, box: Box, core: Tensor) -> Tile:
        low, high = widest(self.pos.index_select(0, core).t()).aminmax(dim=1)
        wanted, reach = int(CONTEXT * len(core)), float((high - low).max())
        context, distances = core[:0], low[:0]
        gaps, chunks = torch.maximum(low - self.highs, self.lows - high).amax(1).sort(stable=True)
        for gap, chunk in zip(gaps.tolist(), chunks.tolist(), strict=True):
            if gap > reach or not wanted:
                break
            columns, rows = self._columns(chunk), self._rows(chunk)
            distance = torch.maximum(low[:, None] - columns, columns - high[:, None]).amax(0)
            near = ((distance <= reach) & ~self._is_inside(box, columns, rows)).nonzero()[:, 0]
            context, distances = torch.cat([context, rows[near]]), torch.cat([distances, distance[near]])
            if len(context) > wanted:
                distances, nearest = distances.topk(wanted, largest=False, sorted=False)
                context, reach = context[nearest], float(distances.max())
        rows, order = torch.cat([core, context]).sort()
        return Tile(rows, order < len(core))


def _cut(box: Box, sample: Tensor, parts: int) -> list[Box]:
    """`box` in `parts` that hold about as much of the `sample` each. Every cut is across the longest side."""
    if parts == 1:
        return [box]
    low, high = sample.t().contiguous().aminmax(dim=1)
    if low.equal(high):  # No wall parts the points of one spot, so the rows do.
        middle = (box.first + box.stop) // 2
        return [box._replace(first=middle), box._replace(stop=middle)]
    axis, before = int((high - low).argmax()), parts // 2
    values = sample[:, axis]
    wall = values.kthvalue(len(values) * before // parts + 1).values.clamp(min=values[values > low[axis]].min())
    lower, upper = box._replace(high=box.high.clone()), box._replace(low=box.low.clone())
    lower.high[axis] = upper.low[axis] = wall
    return _cut(upper, sample[values >= wall], parts - before) + _cut(lower, sample[values < wall], before)
