"""A U-Net for per-point outputs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import ClassVar, Unpack, cast

from torch import Tensor, nn

from pointgraph.geometry.voxels import Origin
from pointgraph.inputs.clouds import Clouds
from pointgraph.layers import fusion
from pointgraph.layers.resolvers import inner_module
from pointgraph.models.backbone import Backbone, Step, block_steps
from pointgraph.models.encoder import PointEncoder
from pointgraph.models.hierarchy import Hierarchy, Level
from pointgraph.models.stage import BlockOptions, NeighborhoodStage, add_patterns, per_stage
from pointgraph.models.weights import Parts
from pointgraph.patterns import KNN, Neighborhood
from pointgraph.runtime.checks import check_count


class PointUNet(Backbone):
    """A `PointEncoder`, then stages back up with skip connections, and one output for each input point.

    Arguments not listed are those of `PointEncoder`. `features` gives the way up, and `encoder.features` the way down.

    Args:
        in_channels: Channels of `x`, or 0 to use coordinates alone.
        out_channels: Channels of the output, or `None` to return `channels[0]` features with no head.
        voxel_size: Side of the first stage's voxels, in the units of `pos`.
        channels: Width of each stage.
        depths: Blocks in each stage on the way down: one number or one for each stage.
        decoder_depths: Blocks on the way up, which reuse the stage's pattern: one number or one for each stage but
            the last.
        offsets: Add each point's offset within its voxel to its features, so that points which share a voxel and
            their `x` can still differ. For up to three coordinates.

    Example:
        >>> model = PointUNet(4, 3, voxel_size=0.05, channels=(16, 32))
        >>> model(torch.randn(200, 4), torch.rand(200, 3)).shape
        torch.Size([200, 3])
    """

    changeable_parts: ClassVar[Parts] = {"in_channels": ("encoder.stem",), "out_channels": ("head",)}

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        voxel_size: float,
        channels: Sequence[int] = (32, 64, 96, 128),
        depths: int | Sequence[int] = 2,
        decoder_depths: int | Sequence[int] = 1,
        *,
        head_size: int | Sequence[int] = 16,
        neighborhoods: Neighborhood | Sequence[Neighborhood] = KNN(16),
        stride: float | Sequence[float] = 2.0,
        checkpoint: bool = False,
        origin: Origin = None,
        offsets: bool = False,
        readout: str = "mean",
        **options: Unpack[BlockOptions],
    ) -> None:
        super().__init__()
        self.encoder = PointEncoder(
            in_channels,
            None,
            voxel_size,
            channels,
            depths,
            head_size=head_size,
            neighborhoods=neighborhoods,
            stride=stride,
            readout=readout,
            checkpoint=checkpoint,
            origin=origin,
            **options,
        )
        self.in_channels, self.voxel_size, self.grid = in_channels, self.encoder.voxel_size, self.encoder.grid
        count = len(channels)
        rows = zip(
            channels,
            per_stage("decoder_depths", decoder_depths, count - 1),
            per_stage("head_size", head_size, count),
            self.encoder.voxel_sizes,
            per_stage("neighborhoods", neighborhoods, count),
            strict=False,
        )
        self.stages = nn.ModuleList(NeighborhoodStage(*row, options, checkpoint) for row in rows)
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(wide), nn.Linear(wide, narrow)) for narrow, wide in pairwise(channels)
        )
        width, self.head = channels[0], None
        if out_channels is not None:
            check_count("out_channels", out_channels)
            self.head = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, out_channels)
            )
        self.offset_stem = nn.Linear(3, width, bias=False) if offsets else None

    def _forward(self, x: Tensor, hierarchy: Hierarchy) -> Tensor:
        embedded, finest, *_ = self._stages(x, hierarchy)
        if self.offset_stem is not None:
            offsets = self._offsets(hierarchy.pos, hierarchy.levels[0]).to(next(self.offset_stem.parameters()).dtype)
            embedded = fusion.call(self.offset_stem, offsets, residual=embedded)
        out = embedded + hierarchy.levels[0].unpool(finest)  # Their own features tell apart the points of a voxel.
        return out if self.head is None else fusion.call(self.head, out)

    def _stages(self, x: Tensor, hierarchy: Hierarchy) -> list[Tensor]:
        """The embedded points, then each stage's features on the way up."""
        embedded, *stages = self.encoder(x, hierarchy=hierarchy, return_stages=True)
        for index in reversed(range(len(self.stages))):
            coarse = hierarchy.levels[index + 1].unpool(fusion.call(self.narrow[index], stages[index + 1]))
            stages[index] = self.stages[index](stages[index] + coarse, hierarchy.levels[index])
        return [embedded, *stages]

    def _offsets(self, pos: Tensor, level: Level) -> Tensor:
        """`(N, 3)` from each voxel's centroid, in quarters of its side, which gives about unit variance."""
        if pos.shape[1] > 3:
            raise ValueError(f"`offsets=True` takes up to 3 coordinates, but `pos` has {pos.shape[1]} columns")
        offsets = (pos - level.unpool(level.pos)) * (4 / self.voxel_size)
        return nn.functional.pad(offsets, (0, 3 - pos.shape[1]))

    def _inner_encoder(self) -> PointEncoder:
        return cast(PointEncoder, inner_module(self.encoder, PointEncoder))

    def _steps(self) -> Iterator[Step]:
        yield from self._inner_encoder()._steps()
        for stage, narrow in zip(reversed(self.stages), reversed(self.narrow), strict=True):
            yield Step([narrow], counts=False)
            yield from block_steps(stage)

    def _stem(self) -> nn.Module:
        return self._inner_encoder().stem

    def _levels(self, pos: Tensor, clouds: Clouds, cells: Tensor | None, is_kept: bool) -> list[Level]:
        levels = self._inner_encoder()._levels(pos, clouds, cells, is_kept)
        for stage, level in zip(self.stages, levels, strict=False):
            add_patterns(stage, level)
        return levels
