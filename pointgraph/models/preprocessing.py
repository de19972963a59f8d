"""From a scan's attributes to a pretrained model's input."""

import copy
import warnings
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pointgraph.geometry.normals import estimate_normals
from pointgraph.geometry.points import check_points, widest, widest_float
from pointgraph.geometry.segments import reduce_segments
from pointgraph.inputs.clouds import Clouds
from pointgraph.runtime.checks import check_length, describe

_CENTERS = ("floor", "xy", None)
_HIGHEST_INTENSITY = {"byte": 255.0, "unit": 1.0, "tanh": torch.inf}


@dataclass(frozen=True)
class Preprocessing:
    """How a model's `x` and `pos` are made from a scan. Call it on a `Data` or a `Batch`, as a transform.

    Args:
        features: The attributes that lie side by side in `x`. `"pos"`, `"color"` (0 to 255) and `"intensity"` are
            treated as below, `"normal"` is estimated if it is missing, and any other is taken as it is.
        scale: Multiplies the coordinates.
        center: `"xy"` centres each cloud's bounding box in x and y, and `"floor"` also puts its lowest z at 0.
        color_range: What 0 and 255 become.
        intensity: `"byte"` divides by 255, `"unit"` takes values from 0 to 1 as they are, and `"tanh"` squashes any.
        max_distance: First of all, pull farther points in to this distance from the origin.
        z_range: Then clamp heights to this range.

    Example:
        >>> scan = Data(pos=torch.rand(100, 3), intensity=torch.randint(256, (100,)))
        >>> Preprocessing(("pos", "normal", "intensity"), center="floor")(scan).x.shape
        torch.Size([100, 7])
    """

    features: tuple[str, ...]
    scale: float = 1.0
    center: Literal["floor", "xy"] | None = None
    color_range: tuple[float, float] = (0.0, 1.0)
    intensity: Literal["byte", "unit", "tanh"] = "byte"
    max_distance: float | None = None
    z_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.features, str) or not self.features:
            raise ValueError(f"`features` must be a sequence of attribute names, got {self.features!r}")
        if self.center not in _CENTERS:
            raise ValueError(f"`center` must be one of {_CENTERS}, got {self.center!r}")
        if self.intensity not in _HIGHEST_INTENSITY:
            raise ValueError(f"`intensity` must be one of {tuple(_HIGHEST_INTENSITY)}, got {self.intensity!r}")
        check_length("scale", self.scale)
        if self.max_distance is not None:
            check_length("max_distance", self.max_distance)

    def __call__(self, data: Data, dtype: torch.dtype = torch.float32) -> Data:
        """A shallow copy of `data` with a new `pos`, and an `x` of this `dtype`. Every point keeps its row."""
        if not isinstance(data, Data):
            raise TypeError(f"`data` must be a Data or a Batch, got {describe(data)}")
        if isinstance(data, Batch):  # It must record where each cloud's `x` lies.
            return Batch.from_data_list([self(cloud, dtype) for cloud in data.to_data_list()])
        out, given = copy.copy(data), check_points("pos", _attribute(data, "pos", columns=3))
        out.pos = self._place(widest(given), data.batch).to(given.dtype)
        if "normal" in self.features and "normal" not in data:
            out.normal = estimate_normals(given, batch=data.batch)
        out.x = torch.cat([self._feature(out, name).to(dtype) for name in self.features], dim=1)
        return out

    def _place(self, pos: Tensor, batch: Tensor | None) -> Tensor:
        if self.max_distance is not None:
            pos = pos * (self.max_distance / pos.norm(dim=1, keepdim=True)).clamp(max=1)
        if self.z_range is not None:
            pos = torch.cat([pos[:, :2], pos[:, 2:].clamp(*self.z_range)], dim=1)
        if self.center is not None and len(pos):
            low, high = _bounds(pos, Clouds(batch, len(pos), pos.device))
            floor = low[:, 2:] if self.center == "floor" else torch.zeros_like(low[:, 2:])
            pos = pos - torch.cat([(low[:, :2] + high[:, :2]) / 2, floor], dim=1)
        return pos * self.scale

    def _feature(self, data: Data, name: str) -> Tensor:
        if name == "color":
            color, (low, high) = _check_range(name, _attribute(data, name, columns=3), 255), self.color_range
            if len(color) and color.max() <= 1 and color.frac().any():
                warnings.warn("`data.color` lies between 0 and 1, but is read as 0 to 255", stacklevel=2)
            return low + color * ((high - low) / 255)
        if name == "intensity":
            highest = _HIGHEST_INTENSITY[self.intensity]
            intensity = _check_range(name, _attribute(data, name, columns=1), highest)
            return intensity.tanh() if self.intensity == "tanh" else intensity / highest
        return _attribute(data, name, columns=3 if name == "normal" else None)


def _bounds(pos: Tensor, clouds: Clouds) -> tuple[Tensor, Tensor]:
    """The lowest and highest corner of each point's cloud: `(N, 3)`, or `(1, 3)` for a single cloud."""
    if clouds.is_single:
        return pos.amin(0, keepdim=True), pos.amax(0, keepdim=True)
    low, high = (sign * reduce_segments(sign * pos, clouds.batch, clouds.count, "max") for sign in (-1, 1))
    return low[clouds.batch], high[clouds.batch]


def _attribute(data: Data, name: str, columns: int | None) -> Tensor:
    """`data[name]` as a matrix of floats."""
    if name not in data:
        advice = "; for a scan without colours, pass zeros" if name == "color" else ""
        raise ValueError(f"this model's input needs `data.{name}`, but the data has {sorted(data.keys())}{advice}")
    if not isinstance(value := data[name], Tensor):
        raise TypeError(f"`data.{name}` must be a tensor, got {describe(value)}")
    rows = value[:, None] if value.dim() == 1 else value
    if rows.dim() != 2 or len(rows) != len(data.pos) or columns not in (None, rows.shape[1]):
        raise ValueError(f"`data.{name}` must have shape (N, {columns or 'C'}) for N points, got {describe(value)}")
    return rows if rows.is_floating_point() else rows.to(widest_float(rows.device))


def _check_range(name: str, values: Tensor, highest: float) -> Tensor:
    if len(values) and not 0 <= values.min() <= values.max() <= highest:
        raise ValueError(
            f"`data.{name}` must lie between 0 and {highest:g}, got {values.min():g} to {values.max():g}; "
            "rescale it, as LAS files hold 16 bits"
        )
    return values
