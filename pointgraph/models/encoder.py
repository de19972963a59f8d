"""A hierarchical encoder: stages of blocks, with voxel pooling between them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Unpack, cast

from torch import Tensor, nn

from pointgraph.geometry.segments import check_reduction, reduce_segments
from pointgraph.geometry.voxels import Origin, check_origin, voxelize
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import Points, has_attributes
from pointgraph.layers import fusion
from pointgraph.layers.context import Cache
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.pooling import Pooled
from pointgraph.layers.resolvers import reset
from pointgraph.models.hierarchy import Hierarchy, Level, read_prepared_input
from pointgraph.models.stage import BlockOptions, Stage, StageSettings, add_patterns, per_stage
from pointgraph.patterns import KNN, Neighborhood, Pattern
from pointgraph.runtime.checks import check_count, check_length


def _voxel_sizes(first: float, stride: float | Sequence[float], count: int) -> tuple[float, ...]:
    if not isinstance(stride, Sequence):
        return tuple(first * check_length("stride", stride) ** stage for stage in range(count))
    given: Sequence[float] = [1.0, *stride] if len(stride) == count - 1 else stride
    strides: list[float] = per_stage("stride", given, count)
    return tuple(first * math.prod(check_length("stride", each) for each in strides[: end + 1]) for end in range(count))


def _count_clouds(clouds: Clouds, level: Level) -> int:
    """Without another wait for the device, if one of the level's patterns has read the ids."""
    read = [part.query_clouds for part in level.parts.values() if isinstance(part, Pattern)]
    for each in clouds, *read:
        if (count := each.count_if_known(may_wait=False)) is not None:
            return count
    return clouds.count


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
        stride: How many times larger each stage's voxels are than the last one's: one number, or one for each stage
            after the first. Given one for each stage, the first multiplies `voxel_size`.
        readout: `"max"`, `"mean"` or `"sum"` over a cloud's last voxels. An empty cloud reads zeros.
        checkpoint: Recompute each block in backward instead of keeping its activations.
        origin: As in `VoxelPool`: a corner that the grids of all stages share.
        **options: Keywords of `TransformerBlock`, such as `norm`, `act`, `dropout`, `drop_path` and `qk_norm`.
            `mlp_ratio` defaults to 2 and `qkv_bias` to `True`. Each block needs its own `conv` and `pos_encoding`, so
            these are functions, of `dim` and of `(dim, voxel_size)`. `pos_encoding` may also be a name, which is
            scaled to the stage's voxels, or `None`.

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
        stride: float | Sequence[float] = 2.0,
        readout: str = "mean",
        checkpoint: bool = False,
        origin: Origin = None,
        **options: Unpack[BlockOptions],
    ) -> None:
        super().__init__()
        count = check_count("len(channels)", len(channels))
        self.in_channels, self.readout = check_count("in_channels", in_channels, 0), check_reduction(readout)
        self.voxel_sizes = _voxel_sizes(check_length("voxel_size", voxel_size), stride, count)
        self.origin = check_origin(origin)
        rows = zip(
            channels,
            self.voxel_sizes,
            per_stage("head_size", head_size, count),
            per_stage("neighborhoods", neighborhoods, count),
            strict=True,
        )
        self.stages = nn.ModuleList(
            Stage(StageSettings(*row, checkpoint), depth, options)
            for row, depth in zip(rows, per_stage("depths", depths, count), strict=True)
        )
        self.stem = nn.Linear(max(in_channels, 1), channels[0])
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

    def prepare(self, pos: Points, batch: Tensor | None = None, batch_size: int | None = None) -> Hierarchy:
        """Do all the geometry for `(N, D)` points and their `batch`, or for a `Data` or `Batch`. It reads no weight."""
        data, given = (pos, None) if has_attributes(pos) else (None, cast(Tensor, pos))
        return self._prepare(*read_point_input(data, given, batch, 0, batch_size)[1:])

    def forward(
        self,
        x: Points | None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        hierarchy: Hierarchy | None = None,
    ) -> Tensor:
        """Map a `Data` or `Batch`, or `(N, in_channels)` features with `pos` and `batch`, to `(B, out_channels)`.

        A `hierarchy` from `prepare` takes the place of `pos`, `batch` and `batch_size`.
        """
        x, hierarchy = self.read(x, pos, batch, hierarchy, batch_size)
        last = self.descend(self.embed(x), hierarchy)[0][-1]
        out = reduce_segments(last, hierarchy.levels[-1].pooled(last).batch, hierarchy.num_clouds, self.readout)
        return out if self.head is None else self.head(out)

    def features(
        self,
        x: Points | None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        hierarchy: Hierarchy | None = None,
    ) -> list[Pooled]:
        """Every stage's points and features, finest first. Each one's `unpool` leads to the points before it."""
        x, hierarchy = self.read(x, pos, batch, hierarchy)
        outputs, _ = self.descend(self.embed(x), hierarchy)
        return [level.pooled(out) for level, out in zip(hierarchy.levels, outputs, strict=True)]

    def read(
        self,
        x: Points | None,
        pos: Tensor | None,
        batch: Tensor | None,
        hierarchy: Hierarchy | None,
        batch_size: int | None = None,
    ) -> tuple[Tensor, Hierarchy]:
        """A call's features and their geometry, which is worked out unless it was given."""
        if hierarchy is None:
            x, pos, clouds = read_point_input(x, pos, batch, self.in_channels, batch_size, like=self.stem)
            return x, self._prepare(pos, clouds)
        if pos is not None or batch is not None or batch_size is not None:
            raise ValueError("`hierarchy` already holds `pos`, `batch` and `batch_size`; leave them out")
        return read_prepared_input(x, hierarchy, self._grids(), self.in_channels, self.stem), hierarchy

    def embed(self, x: Tensor) -> Tensor:
        """The input features at the first stage's width."""
        x = x if self.in_channels else next(self.stem.parameters()).new_ones(x.shape[0], 1)
        return fusion.project(x, self.stem)[0]

    def descend(self, x: Tensor, hierarchy: Hierarchy) -> tuple[list[Tensor], list[dict[str, Cache]]]:
        """Every stage's features, finest first, and what its blocks worked out, for a decoder to use again."""
        outputs: list[Tensor] = []
        caches: list[dict[str, Cache]] = []
        for stage, level, widen in zip(self.stages, hierarchy.levels, [None, *self.widen], strict=True):
            assert level.voxels is not None
            x = (
                level.voxels.reduce(x, "mean")
                if widen is None
                else level.voxels.reduce(fusion.run_sequence(x, widen), "max")
            )
            caches.append({})
            outputs.append(x := stage(x, level, caches[-1]))
        return outputs, caches

    def _grids(self) -> dict[str, object]:
        return {"voxel sizes": self.voxel_sizes, "origin": self.origin}

    def _prepare(self, pos: Tensor, clouds: Clouds) -> Hierarchy:
        points, batch, levels = pos, None if clouds.is_single else clouds.batch, []
        for stage, size in zip(self.stages, self.voxel_sizes, strict=True):
            voxels = voxelize(points, size, batch, self.origin)
            points, batch = voxels.centroids(points), None if batch is None else voxels.batch  # Reading ids is a wait.
            levels.append(level := Level(voxels, points, batch))
            add_patterns(stage, level)
        return Hierarchy(levels, pos.clone(), _count_clouds(clouds, levels[0]), self._grids())
