"""A hierarchical encoder: stages of blocks, with voxel pooling between them."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import ClassVar, Unpack

from torch import Tensor, nn

from pointgraph.geometry.segments import check_reduction, reduce_segments
from pointgraph.geometry.voxels import Origin, check_origin, voxelize
from pointgraph.inputs.clouds import Clouds
from pointgraph.layers import fusion
from pointgraph.models.backbone import Backbone, Step, block_steps
from pointgraph.models.hierarchy import Hierarchy, Level
from pointgraph.models.stage import BlockOptions, NeighborhoodStage, add_patterns, per_stage
from pointgraph.models.weights import Parts
from pointgraph.patterns import KNN, Neighborhood
from pointgraph.runtime.checks import check_count, check_length


def _voxel_sizes(first: float, stride: float | Sequence[float], count: int) -> tuple[float, ...]:
    if not isinstance(stride, Sequence):
        return tuple(first * check_length("stride", stride) ** stage for stage in range(count))
    given: Sequence[float] = [1.0, *stride] if len(stride) == count - 1 else stride
    strides: list[float] = per_stage("stride", given, count)
    return tuple(first * math.prod(check_length("stride", each) for each in strides[: end + 1]) for end in range(count))


class PointEncoder(Backbone):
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
        checkpoint: Gradient checkpointing: recompute each block in backward instead of keeping its activations.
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

    changeable_parts: ClassVar[Parts] = {"in_channels": ("stem",), "out_channels": ("head",)}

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
        self.voxel_size, self.origin = self.voxel_sizes[0], check_origin(origin)
        self.grid = {"voxel sizes": self.voxel_sizes, "origin": self.origin}
        rows = zip(
            channels,
            per_stage("depths", depths, count),
            per_stage("head_size", head_size, count),
            self.voxel_sizes,
            per_stage("neighborhoods", neighborhoods, count),
            strict=True,
        )
        self.stages = nn.ModuleList(NeighborhoodStage(*row, options, checkpoint) for row in rows)
        self.stem = nn.Linear(max(in_channels, 1), channels[0])
        self.widen = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(narrow), nn.Linear(narrow, wide)) for narrow, wide in pairwise(channels)
        )
        self.head = None
        if out_channels is not None:
            check_count("out_channels", out_channels)
            self.head = nn.Sequential(nn.LayerNorm(channels[-1]), nn.Linear(channels[-1], out_channels))

    def _forward(self, x: Tensor, hierarchy: Hierarchy) -> Tensor:
        last, voxels = self._stages(x, hierarchy)[-1], hierarchy.levels[-1].voxels
        assert voxels is not None
        out = reduce_segments(last, voxels.batch, hierarchy.num_clouds, self.readout)
        return out if self.head is None else self.head(out)

    def _stages(self, x: Tensor, hierarchy: Hierarchy) -> list[Tensor]:
        """The embedded points, then each stage's features."""
        x = x if self.in_channels else next(self.stem.parameters()).new_ones(x.shape[0], 1)
        outputs = [x := fusion.call(self.stem, x)]
        for stage, level, widen in zip(self.stages, hierarchy.levels, [None, *self.widen], strict=True):
            assert level.voxels is not None
            x = level.voxels.reduce(x, "mean") if widen is None else level.voxels.reduce(fusion.call(widen, x), "max")
            outputs.append(x := stage(x, level))
        return outputs

    def _steps(self) -> Iterator[Step]:
        yield Step([self.stem])
        for stage, widen in zip(self.stages, [None, *self.widen], strict=True):
            yield Step([] if widen is None else [widen], counts=False)
            yield from block_steps(stage)

    def _stem(self) -> nn.Module:
        return self.stem

    def _levels(self, pos: Tensor, clouds: Clouds, cells: Tensor | None, is_kept: bool) -> list[Level]:
        batch, levels = None if clouds.is_single else clouds.batch, []
        for stage, size in zip(self.stages, self.voxel_sizes, strict=True):
            voxels = voxelize(pos, size, batch, self.origin) if cells is None else voxelize(cells, 1, batch)
            pos, batch, cells = voxels.centroids(pos), None if batch is None else voxels.batch, None
            levels.append(level := Level(voxels, pos, batch))
            add_patterns(stage, level)
        return levels
