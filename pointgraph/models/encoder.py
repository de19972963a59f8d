"""A hierarchical encoder: stages of blocks, with voxel pooling between them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from pointgraph.checks import check_count, check_length
from pointgraph.clouds import Clouds
from pointgraph.geometry.voxels import Origin
from pointgraph.layers import VoxelPool, fusion
from pointgraph.layers.context import Cache
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.pooling import Pooled
from pointgraph.layers.resolvers import reset
from pointgraph.models.stage import Stage, StageSettings, per_stage
from pointgraph.ops.segments import check_reduction, reduce_segments
from pointgraph.patterns import KNN, Neighborhood
from pointgraph.tokens import Points


class Level(NamedTuple):
    """One stage's result."""

    points: Pooled
    """Its voxels and their features."""
    batch: Tensor | None
    """Their cloud ids, if the caller gave any."""
    cache: Cache
    """What its blocks attended along, for a decoder to use again."""


class PointEncoder(nn.Module):
    """Stages of `TransformerBlock`s on ever larger voxels, then one output for each cloud.

    The model sees only differences between coordinates. For a cloud's overall shape or height, put coordinates in `x`.

    Args:
        in_channels: Channels of `x`, or 0 to use coordinates alone.
        out_channels: Channels of the output, or `None` to return the last stage's pooled features.
        voxel_size: Side of the first stage's voxels, in the units of `pos`.
        channels: Width of each stage.
        depths: Blocks in each stage: one number or one for each stage, like the next two.
        head_size: Channels in each head.
        neighborhoods: Who attends to whom, prepared once a stage. Graphs get relative positions and other
            neighbourhoods rotary ones, scaled to the stage's voxels.
        stride: How many times larger each stage's voxels are than the last one's.
        mlp_ratio: As in `TransformerBlock`.
        drop_path: As in `TransformerBlock`.
        readout: `"max"`, `"mean"` or `"sum"` over a cloud's last voxels. An empty cloud reads zeros.
        checkpoint: Recompute each block in backward instead of keeping its activations.
        origin: As in `VoxelPool`: a corner that the grids of all stages share.

    Example:
        >>> model = PointEncoder(0, 10, voxel_size=0.05, channels=(16, 32))
        >>> model(None, torch.rand(200, 3), torch.arange(200) % 2).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        voxel_size: float,
        channels: Sequence[int] = (32, 64, 96, 128),
        depths: int | Sequence[int] = 2,
        *,
        head_size: int | Sequence[int] = 16,
        neighborhoods: Neighborhood | Sequence[Neighborhood] = KNN(16),
        stride: float = 2.0,
        mlp_ratio: float = 2.0,
        drop_path: float = 0.0,
        readout: str = "mean",
        checkpoint: bool = False,
        origin: Origin = None,
    ) -> None:
        super().__init__()
        count = check_count("len(channels)", len(channels))
        self.in_channels, self.readout = check_count("in_channels", in_channels, 0), check_reduction(readout)
        voxel_size, stride = check_length("voxel_size", voxel_size), check_length("stride", stride)
        sizes = [voxel_size * stride**stage for stage in range(count)]
        rows = zip(
            channels,
            sizes,
            per_stage("head_size", head_size, count),
            per_stage("neighborhoods", neighborhoods, count),
            strict=True,
        )
        self.stages = nn.ModuleList(
            Stage(StageSettings(*row, mlp_ratio, drop_path, checkpoint), depth)
            for row, depth in zip(rows, per_stage("depths", depths, count), strict=True)
        )
        self.stem = nn.Linear(max(in_channels, 1), channels[0])
        self.pools = nn.ModuleList(
            VoxelPool(size, "max" if stage else "mean", origin=origin) for stage, size in enumerate(sizes)
        )
        self.widen = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(narrow), nn.Linear(narrow, wide)) for narrow, wide in pairwise(channels)
        )
        self.head = None
        if out_channels is not None:
            check_count("out_channels", out_channels)
            self.head = nn.Sequential(nn.LayerNorm(channels[-1]), nn.Linear(channels[-1], out_channels))

    def reset_parameters(self) -> None:
        """Initialise the model afresh."""
        reset(*self.children())

    def forward(
        self, x: Points | None, pos: Tensor | None = None, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        """Map a `Data` or `Batch`, or `(N, in_channels)` features with `pos` and `batch`, to `(B, out_channels)`."""
        x, pos, clouds = read_point_input(x, pos, batch, self.in_channels, batch_size, like=self.stem)
        last = self.levels(self.embed(x), pos, clouds)[-1].points
        out = reduce_segments(last.x, last.batch, clouds.count, self.readout)
        return out if self.head is None else self.head(out)

    def embed(self, x: Tensor) -> Tensor:
        """The input features at the first stage's width."""
        return fusion.project(
            x if self.in_channels else next(self.stem.parameters()).new_ones(x.shape[0], 1), self.stem
        )[0]

    def levels(self, x: Tensor, pos: Tensor, clouds: Clouds) -> list[Level]:
        """Every stage's result, finest first."""
        batch, levels = None if clouds.is_single else clouds.batch, []
        for stage, pool, widen in zip(self.stages, self.pools, [None, *self.widen], strict=True):
            points, cache = pool(x if widen is None else fusion.run_sequence(x, widen), pos, batch), Cache()
            pos, batch = points.pos, None if batch is None else points.batch  # Reading ids is a wait for the device.
            x = stage(points.x, pos, batch, cache)
            points = Pooled(x, points.pos, points.batch, points.inverse)  # torch 2.11 miscompiles `_replace` here.
            levels.append(Level(points, batch, cache))
        return levels
