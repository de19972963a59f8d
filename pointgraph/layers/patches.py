"""Farthest-point grouping into patch tokens."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP

from pointgraph.geometry import fps, knn, radius
from pointgraph.geometry.segments import reduce_segments, sorted_layout
from pointgraph.inputs.tokens import KnowsCloudCount, Points
from pointgraph.layers import fusion
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.resolvers import reset
from pointgraph.runtime.checks import check_count, check_finite, check_length


class _Patches(NamedTuple):
    x: Tensor
    """`(P, dim)` tokens."""
    pos: Tensor
    """`(P, D)` centres."""
    batch: Tensor
    """`(P,)` cloud ids."""
    members: Tensor
    """`(2, E)` pairs: the patch in row 0, one of its input points in row 1."""


class Patches(KnowsCloudCount, _Patches):
    """One token for each patch, ordered by cloud. Layers take it as input, like a `Data` object."""


class PatchEmbedding(nn.Module):
    """Turn clouds into patch tokens, as Point-MAE and 3DETR do.

    Farthest-point sampling picks the centres, from a random start in training and from each cloud's first point in
    eval. A token is the maximum, over its centre's nearest points, of an MLP of their offsets and features.

    Args:
        in_channels: Channels of `x`, or 0 to use coordinates alone.
        dim: Channels of a token.
        num_patches: Patches for each cloud. A smaller cloud gives one for each point.
        patch_size: Most points in a patch.
        r: If given, a patch takes only points closer than this, and offsets are measured in it.
        pos_dim: Coordinates of a point.

    Example:
        >>> PatchEmbedding(0, 32, num_patches=8, patch_size=16)(None, torch.rand(100, 3)).x.shape
        torch.Size([8, 32])
    """

    def __init__(
        self, in_channels: int, dim: int, num_patches: int, patch_size: int, r: float | None = None, pos_dim: int = 3
    ) -> None:
        super().__init__()
        self.in_channels, self.pos_dim = check_count("in_channels", in_channels, 0), check_count("pos_dim", pos_dim)
        self.num_patches = check_count("num_patches", num_patches)
        self.patch_size = check_count("patch_size", patch_size)
        self.r = None if r is None else check_length("r", r)
        self.mlp = MLP([in_channels + pos_dim, check_count("dim", dim), dim], act=nn.GELU(), norm=None)

    def reset_parameters(self) -> None:
        """Initialise the MLP afresh."""
        reset(self.mlp)

    def forward(self, x: Points | None, pos: Tensor | None = None, batch: Tensor | None = None) -> Patches:
        """Group a `Data` object, or `(N, C)` features (`None` if there are none) with coordinates and cloud ids."""
        x, pos, clouds = read_point_input(x, pos, batch, self.in_channels)
        check_finite("pos", pos)
        if pos.shape[1] != self.pos_dim:
            raise ValueError(f"`pos` must have `pos_dim` = {self.pos_dim} columns, got {pos.shape[1]}")
        centres = fps(pos, clouds.batch, random_start=self.training, num_samples=self.num_patches)
        centre_pos, centre_batch = pos[centres], clouds.batch[centres]
        if self.r is None:
            members = knn(pos, centre_pos, self.patch_size, clouds.batch, centre_batch)
        else:
            members = radius(pos, centre_pos, self.r, clouds.batch, centre_batch, self.patch_size)
        patch, point = members
        offsets = (pos.index_select(0, point) - centre_pos.index_select(0, patch)) / (self.r or 1)
        inputs = torch.cat([offsets, x.index_select(0, point)], dim=1).to(next(self.mlp.parameters(), offsets).dtype)
        count = centres.shape[0]
        tokens = reduce_segments(fusion.call(self.mlp, inputs), patch, count, "max", sorted_layout(patch, count))
        return Patches(tokens, centre_pos, centre_batch, members).with_count(clouds.stated_count)

    def extra_repr(self) -> str:
        return f"num_patches={self.num_patches}, patch_size={self.patch_size}, r={self.r}"
