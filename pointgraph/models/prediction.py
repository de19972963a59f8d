"""Running a backbone on a scan of any size."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch_geometric.data import Data
from tqdm import tqdm

from pointgraph.geometry.boxes import ChunkedCloud
from pointgraph.geometry.points import as_points, widest
from pointgraph.geometry.voxels import check_resolution, find_cells
from pointgraph.inputs.clouds import Clouds
from pointgraph.runtime.checks import check_count, check_float_tensor, describe

if TYPE_CHECKING:
    from pointgraph.models.backbone import Backbone
    from pointgraph.models.ptv3.grid import Grid
    from pointgraph.models.volt import PatchGrid

MAX_VOXELS = 200_000


@torch.no_grad()
def predict(
    model: "Backbone", data: Data, views: int = 1, *, max_voxels: int = MAX_VOXELS, progress: bool = True
) -> Tensor:
    """See `Backbone.predict`."""
    if hasattr(model, "readout"):
        raise TypeError(f"{type(model).__name__} gives one row for each cloud, which no tile can; call `model(data)`")
    views, max_voxels = check_count("views", views), check_count("max_voxels", max_voxels)
    x, pos, normal, clouds = _read(model, data)
    turning = _vector_columns(x, pos, normal) if views > 1 else []
    bar = tqdm(total=len(pos), unit="point", unit_scale=True, disable=not progress, delay=1)
    with _in_eval_mode(model), bar:
        out = None
        for members in _members(clouds):
            scan = _Scan(model, x[members], pos[members], views, turning)
            for rows, is_core in scan.cloud.tiles(max_voxels, model.voxel_size):
                result, core = scan.run(rows).to(pos.device)[is_core], rows[is_core]
                out = result.new_empty(len(pos), *result.shape[1:]) if out is None else out
                out[core + members.start if isinstance(members, slice) else members[core]] = result
                bar.update(len(core))
        device = next(model.parameters()).device
        return model(x.to(device), pos.to(device)).to(pos.device) if out is None else out


def _read(model: "Backbone", data: Data) -> tuple[Tensor, Tensor, Tensor | None, Clouds]:
    if not isinstance(data, Data):
        raise TypeError(f"`data` must be a Data or a Batch, such as `Data(x=x, pos=pos)`, got {describe(data)}")
    if data.x is None and model.preprocessing is not None:
        data = model.preprocess(data)
    if data.pos is None or (data.x is None and model.in_channels):
        missing = "pos" if data.pos is None else "x"
        raise ValueError(f"`data` has no `{missing}`; it needs (N, D) `pos` and (N, {model.in_channels}) `x`")
    pos = as_points("pos", data.pos)
    x = check_float_tensor("x", data.x) if model.in_channels else torch.empty(len(pos), 0, device=pos.device)
    if x.shape != (len(pos), model.in_channels):
        raise ValueError(f"`x` must have shape ({len(pos)}, {model.in_channels}), got {tuple(x.shape)}")
    return x, pos, data.get("normal"), Clouds(data.batch, len(pos), pos.device)


def _members(clouds: Clouds) -> Iterator[slice | Tensor]:
    """The rows of each cloud that has any."""
    ptr, order = clouds.layout
    for first, stop in zip(ptr[:-1].tolist(), ptr[1:].tolist(), strict=True):
        if first < stop:
            yield slice(first, stop) if order is None else order[first:stop]


def _vector_columns(x: Tensor, pos: Tensor, normal: Tensor | None) -> list[int]:
    """Where in `x` a copy of the coordinates or of the normals starts."""
    if pos.shape[1] < 2:
        raise ValueError("`views` turns the scan in its first two coordinates, but `pos` has one")

    def repeats(start: int, vectors: Tensor) -> bool:
        pairs = zip(x[:, start : start + pos.shape[1]].split(2**16), vectors.split(2**16), strict=True)
        return all(own.equal(other.to(own)) for own, other in pairs)

    known, starts, start = [each for each in (pos, normal) if each is not None and each.shape == pos.shape], [], 0
    while start + pos.shape[1] <= x.shape[1]:
        if is_copy := any(repeats(start, vectors) for vectors in known):
            starts.append(start)
        start += pos.shape[1] if is_copy else 1
    return starts


def _turned(values: Tensor, starts: list[int], angle: float) -> Tensor:
    """Turn the two columns from each of `starts` on. It is no matmul, whose precision torch's settings may lower."""
    turned, cos, sin = values.clone(), math.cos(angle), math.sin(angle)
    for start in starts:
        first, second = values[:, start], values[:, start + 1]
        turned[:, start], turned[:, start + 1] = cos * first - sin * second, sin * first + cos * second
    return turned


class _Scan:
    """One cloud, and the lowest corner of each of its views."""

    def __init__(self, model: "Backbone", x: Tensor, pos: Tensor, views: int, turning: list[int]) -> None:
        self.model, self.x, self.cloud, self.turning = model, x, ChunkedCloud(pos), turning
        self.corners = {0.0: self.cloud.lows.amin(0)}
        for angle in (2 * math.pi * view / views for view in range(1, views)):
            lows = [_turned(widest(chunk), [0], angle).amin(0) for chunk in self.cloud.chunks]
            self.corners[angle] = torch.stack(lows).amin(0)

    def run(self, rows: Tensor) -> Tensor:
        """The mean over the views of these rows' results."""
        device = next(self.model.parameters()).device
        x, pos = self.x.index_select(0, rows).to(device), self.cloud.pos.index_select(0, rows).to(device)
        check_resolution(pos, float(pos.abs().max()), self.model.voxel_size, Clouds(None, len(pos), device))
        total = first = self._call(x, pos, self.corners[0.0])
        for angle, corner in list(self.corners.items())[1:]:
            result = self._call(_turned(x, self.turning, angle), _turned(widest(pos), [0], angle), corner)
            total = total.to(torch.promote_types(total.dtype, torch.float32)) + result
        return first if total is first else (total / len(self.corners)).to(first.dtype)

    def _call(self, x: Tensor, pos: Tensor, corner: Tensor) -> Tensor:
        if len(pos) == len(self.cloud.pos):
            return self.model(x, pos)
        if isinstance(grid := self.model.grid, Mapping):
            with _grids_from(self.model, tuple(corner.tolist())):
                return self.model(x, pos)
        return self.model(x, pos, cells=_cells(cast("Grid | PatchGrid", grid), pos, corner))


def _cells(grid: "Grid | PatchGrid", pos: Tensor, corner: Tensor) -> Tensor:
    """A tile's cells in the scan whose lowest `corner` this is, moved towards 0 by whole coarsest voxels."""
    points = torch.cat([widest(corner[None].to(pos.device)), widest(pos)])
    cells = find_cells(points, grid.voxel_size, Clouds(None, len(points), pos.device), grid.origin)[1:].long()
    period = math.prod(level.stride for level in getattr(grid, "levels", [grid]))  # Volt's grid has one stride.
    return cells - cells.amin(0) // period * period


@contextmanager
def _grids_from(model: "Backbone", corner: tuple[float, ...]) -> Iterator[None]:
    """Start at `corner` the grids that would start at each tile's own lowest corner."""
    floating = [vars(each) for each in model.modules() if hasattr(each, "voxel_sizes") and each.origin is None]
    try:
        for attributes in floating:
            attributes["origin"] = corner
        yield
    finally:
        for attributes in floating:
            attributes["origin"] = None


@contextmanager
def _in_eval_mode(model: "Backbone") -> Iterator[None]:
    """Each module gets its own mode back, since a frozen part may be in eval mode while the rest trains."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
