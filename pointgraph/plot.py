"""Pictures of clouds and of attention, seen along one axis. They need the `plot` extra."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from torch import Tensor

from pointgraph.geometry.points import check_points
from pointgraph.runtime.checks import check_count, describe

__all__ = ["attention", "cloud"]

_VIEWS = {"top": [0, 1, 2], "front": [0, 2, 1], "side": [1, 2, 0]}
_BACKGROUND = "0.8"


def _project(pos: Tensor, view: str, ax: Axes | None) -> tuple[np.ndarray, Axes]:
    """Columns (right, up, towards the viewer), and axes to draw them on."""
    if view not in _VIEWS:
        raise ValueError(f"`view` must be one of {tuple(_VIEWS)}, got {view!r}")
    points = check_points("pos", pos).detach().cpu().double()
    points = torch.nn.functional.pad(points[:, :3], (0, max(3 - points.shape[1], 0)))[:, _VIEWS[view]]
    ax = ax or plt.subplots(figsize=(6, 6), layout="constrained")[1]
    ax.set_aspect("equal")
    ax.set_axis_off()
    return points.numpy() * [1, 1, -1 if view == "front" else 1], ax


def _marker_area(count: int) -> float:
    return float(np.clip(130_000 / max(count, 1), 0.5, 20))


def cloud(
    pos: Tensor,
    values: Tensor | None = None,
    *,
    names: Sequence[str] | None = None,
    colors: Sequence[Any] | None = None,
    view: str = "top",
    ax: Axes | None = None,
) -> Axes:
    """Draw a cloud, nearer points over farther ones.

    Args:
        pos: `(N, D)` coordinates.
        values: `(N,)` integer labels (negative ones are grey) or floats. The default colours by depth.
        names: The labels' names, for a legend.
        colors: The labels' colours.
        view: `"top"`, `"front"` or `"side"`.
        ax: Axes to draw on, in place of a new figure.
    """
    points, ax = _project(pos, view, ax)
    values = torch.from_numpy(points[:, 2]) if values is None else values
    if not isinstance(values, Tensor) or values.shape != (len(points),):
        raise ValueError(f"`values` must have shape ({len(points)},), one for each point, got {describe(values)}")
    order = points[:, 2].argsort()
    style: dict[str, Any] = {"s": _marker_area(len(points)), "linewidths": 0, "rasterized": True}
    if values.is_floating_point():
        dots = ax.scatter(points[order, 0], points[order, 1], c=values.double().numpy(force=True)[order], **style)
        ax.figure.colorbar(dots, ax=ax, shrink=0.7)
        return ax
    labels = values.long().numpy(force=True)[order]
    palette = to_rgba_array([*(colors or plt.get_cmap("tab10")(range(10))), _BACKGROUND])
    ax.scatter(
        points[order, 0], points[order, 1], c=palette[np.where(labels < 0, -1, labels % (len(palette) - 1))], **style
    )
    if names:
        keys = [Line2D([], [], color=palette[i % (len(palette) - 1)], marker="o", ls="") for i in range(len(names))]
        ax.legend(keys, names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=len(names), frameon=False)
    return ax


def attention(
    pos: Tensor,
    weights: Tensor | tuple[Tensor, Tensor],
    point: int,
    *,
    head: int | None = None,
    zoom: bool = True,
    view: str = "top",
    ax: Axes | None = None,
) -> Axes:
    """Draw the points that one point attends to, coloured by weight.

    Args:
        pos: `(N, D)` coordinates.
        weights: What a layer returns: `(edge_index, (E, h))` for a graph or windows, or `(1, h, N, N)` for one cloud.
        point: The row of the query.
        head: The head to show. The default is the mean of all.
        zoom: Show only the query's surroundings.
        view: As in `cloud`.
        ax: As in `cloud`.
    """
    points, ax = _project(pos, view, ax)
    if check_count("point", point, 0) >= len(points):
        raise IndexError(f"`point` is {point}, but there are only {len(points)} points")
    if isinstance(weights, Tensor):
        if weights.dim() != 4 or (weights.shape[0], *weights.shape[2:]) != (1, len(points), len(points)):
            raise ValueError(f"dense `weights` must be one cloud's, (1, h, N, N), got {tuple(weights.shape)}")
        keys, by_head = points, weights[0, :, point].t()
    else:
        edge_index, by_edge = weights
        own = edge_index[1] == point
        keys, by_head = points[edge_index[0, own].numpy(force=True)], by_edge[own]
    shares = (by_head.mean(1) if head is None else by_head[:, head]).double().numpy(force=True)
    centre, keys = points[point, :2], keys[:, :2]
    reach = 2 * np.abs(keys - centre).max(initial=0) if zoom else 0
    shown = points[np.abs(points[:, :2] - centre).max(1) <= reach] if reach else points
    area = _marker_area(4 * len(shown))
    ax.scatter(shown[:, 0], shown[:, 1], s=area, c=_BACKGROUND, linewidths=0, rasterized=True)
    if len(keys) <= 64:
        ax.add_collection(LineCollection([(centre, key) for key in keys], colors="0.5", linewidths=0.5, zorder=1))
    dots = ax.scatter(keys[:, 0], keys[:, 1], s=2 * area, c=shares, vmin=0, linewidths=0, zorder=2)
    ax.scatter(centre[0], centre[1], s=160, marker="*", c="crimson", edgecolors="white", linewidths=0.5, zorder=3)
    ax.figure.colorbar(dots, ax=ax, shrink=0.7, label="attention weight")
    return ax
