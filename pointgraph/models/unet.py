"""A U-Net for per-point outputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Unpack, cast

from torch import Tensor, nn

from pointgraph.geometry.voxels import Origin
from pointgraph.inputs.tokens import Points
from pointgraph.layers import fusion
from pointgraph.layers.pooling import Pooled
from pointgraph.layers.resolvers import reset
from pointgraph.models.encoder import PointEncoder
from pointgraph.models.hierarchy import Hierarchy
from pointgraph.models.stage import BlockOptions, Stage, add_patterns, per_stage
from pointgraph.ops.projection import Residual
from pointgraph.patterns import KNN, Neighborhood
from pointgraph.runtime.checks import check_count


class PointUNet(nn.Module):
    """A `PointEncoder`, then stages back up with skip connections, and one output for each input point.

    Arguments not listed are those of `PointEncoder`.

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
        up_depths = per_stage("decoder_depths", decoder_depths, len(channels) - 1)
        down = cast(Sequence[Stage], self.encoder.stages)
        self.stages = nn.ModuleList(
            Stage(stage.settings, depth, options) for stage, depth in zip(down, up_depths, strict=False)
        )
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

    def reset_parameters(self) -> None:
        """Initialise the model afresh."""
        reset(*self.children())

    def prepare(self, pos: Points, batch: Tensor | None = None) -> Hierarchy:
        """Do all the geometry for `(N, D)` points and their `batch`, or for a `Data` or `Batch`. It reads no weight."""
        return self._for_decoder(self.encoder.prepare(pos, batch))

    def forward(
        self,
        x: Points | None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        hierarchy: Hierarchy | None = None,
    ) -> Tensor:
        """Map a `Data` or `Batch`, or `(N, in_channels)` features with `pos` and `batch`, to `(N, out_channels)`.

        A `hierarchy` from `prepare` takes the place of `pos` and `batch`.
        """
        embedded, stages = self._run(x, pos, batch, hierarchy)
        out = embedded + stages[0].unpool(stages[0].x)  # The points' own features tell apart those that share a voxel.
        return out if self.head is None else fusion.run_sequence(out, self.head)

    def features(
        self,
        x: Points | None,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        hierarchy: Hierarchy | None = None,
    ) -> list[Pooled]:
        """Every stage's points and features on the way up, finest first. `encoder.features` has the way down."""
        return self._run(x, pos, batch, hierarchy)[1]

    def _for_decoder(self, hierarchy: Hierarchy) -> Hierarchy:
        for stage, level in zip(self.stages, hierarchy.levels, strict=False):
            add_patterns(stage, level)
        return hierarchy

    def _run(
        self, x: Points | None, pos: Tensor | None, batch: Tensor | None, given: Hierarchy | None
    ) -> tuple[Tensor, list[Pooled]]:
        """The embedded points, and the stages."""
        x, hierarchy = self.encoder.read(x, pos, batch, given)
        levels, embedded = (given or self._for_decoder(hierarchy)).levels, self.encoder.embed(x)
        skips, caches = self.encoder.descend(embedded, hierarchy)
        stages = [levels[-1].pooled(skips[-1])]
        for index in reversed(range(len(self.stages))):
            x = skips[index] + stages[0].unpool(fusion.run_sequence(stages[0].x, self.narrow[index]))
            stages.insert(0, levels[index].pooled(self.stages[index](x, levels[index], caches[index])))
        if self.offset_stem is not None:
            offsets = self._offsets(hierarchy.pos, stages[0]).to(next(self.offset_stem.parameters()).dtype)
            (embedded,) = fusion.project(offsets, self.offset_stem, residual=Residual(embedded))
        return embedded, stages

    def _offsets(self, pos: Tensor, voxels: Pooled) -> Tensor:
        """`(N, 3)` from each voxel's centroid, in quarters of its side, which gives about unit variance."""
        if pos.shape[1] > 3:
            raise ValueError(f"`offsets=True` takes up to 3 coordinates, but `pos` has {pos.shape[1]} columns")
        offsets = (pos - voxels.unpool(voxels.pos)) * (4 / self.encoder.voxel_sizes[0])
        return nn.functional.pad(offsets, (0, 3 - pos.shape[1]))
