"""The patches of Point Transformer V3."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pointgraph.geometry.curves import MAX_CELL, check_order, curve_rows
from pointgraph.geometry.points import cloud_extremes
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import Tokens
from pointgraph.patterns.groups import Groups, patches_along
from pointgraph.patterns.neighborhoods import Neighborhood
from pointgraph.runtime.checks import check_count, require


@dataclass(frozen=True)
class CurvePatches(Neighborhood):
    """Point Transformer V3's pattern: each voxel attends to its run of `size` voxels along a curve.

    Unlike `Window`, it takes `(N, 3)` cells as `pos`, whole numbers from 0 up, and follows the authors' curves. A
    cloud's last run attends to the cloud's last `size` voxels, so no patch is short unless its cloud is.

    Args:
        size: Voxels in a patch.
        order: The curve: `"z"`, `"z-trans"`, `"hilbert"` or `"hilbert-trans"`.

    Example:
        >>> CurvePatches(4)(torch.randint(100, (10, 3)))
        Groups(queries=10, keys=10, groups=3)
    """

    size: int
    order: str = "z"

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_order(self.order)

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Groups:
        if tokens.padding is not None:
            raise ValueError(f"{self} takes no `key_padding_mask`; pass the real voxels as (N, C), with `batch`")
        pos, clouds, _ = self.real_points(tokens, pos)
        cells = read_cells("pos", pos)
        return self.of_cells(cells, clouds, highest_cells(cells, clouds) + 1)

    def of_cells(self, cells: Tensor, clouds: Clouds, highest: Tensor) -> Groups:
        """The patches of checked `cells`, along a curve whose cube holds the cell `highest`."""
        (order,) = curve_rows(cells, *clouds.layout, highest, curve=self.order)
        return patches_along(order, clouds, self.size)


torch.serialization.add_safe_globals([CurvePatches])


def read_cells(name: str, cells: Tensor) -> Tensor:
    """`cells` as int64, once they are known to be `(N, 3)` whole numbers that a curve can reach."""
    if cells.dim() != 2 or cells.shape[1] != 3:
        raise ValueError(f"`{name}` must have shape (N, 3), got {tuple(cells.shape)}")
    whole = cells.long()
    require(
        ((whole == cells) & (whole >= 0) & (whole <= MAX_CELL)).all(),
        f"`{name}` must hold cells, which are whole numbers from 0 to {MAX_CELL:,}; take "
        "`(pos / voxel_size).floor().long()` and subtract each cloud's lowest",
    )
    return whole


def highest_cells(cells: Tensor, clouds: Clouds) -> Tensor:
    """The highest cell on any axis of each row's cloud: `(N,)`, or `(1,)` for one cloud."""
    if not cells.shape[0]:
        return cells.new_zeros(0)
    return cloud_extremes(cells.amax(1, keepdim=True), clouds, "amax").flatten()
