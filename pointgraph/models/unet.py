"""A U-Net for per-point outputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

from torch import Tensor, nn

from pointgraph.checks import check_count
from pointgraph.layers import fusion
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.resolvers import reset
from pointgraph.models.encoder import PointEncoder
from pointgraph.models.stage import Stage, per_stage
from pointgraph.tokens import Points


class PointUNet(nn.Module):
    """A `PointEncoder`, then stages back up with skip connections, and one output for each input point.

    Args:
        in_channels: Channels of `x`, or 0 to use coordinates alone.
        out_channels: Channels of the output.
        voxel_size: Side of the first stage's voxels, in the units of `pos`.
        channels: Width of each stage.
        depths: Blocks in each stage on the way down: one number or one for each stage.
        decoder_depths: Blocks on the way up, which reuse the stage's pattern: one number or one for each stage but
            the last.
        **options: The keywords of `PointEncoder`.

    Example:
        >>> model = PointUNet(4, 3, voxel_size=0.05, channels=(16, 32))
        >>> model(torch.randn(200, 4), torch.rand(200, 3)).shape
        torch.Size([200, 3])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        voxel_size: float,
        channels: Sequence[int] = (32, 64, 96, 128),
        depths: int | Sequence[int] = 2,
        decoder_depths: int | Sequence[int] = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        self.encoder = PointEncoder(in_channels, None, voxel_size, channels, depths, **options)
        up_depths = per_stage("decoder_depths", decoder_depths, len(channels) - 1)
        down = cast(Sequence[Stage], self.encoder.stages)
        self.stages = nn.ModuleList(Stage(stage.settings, depth) for stage, depth in zip(down, up_depths, strict=False))
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(wide), nn.Linear(wide, narrow)) for narrow, wide in pairwise(channels)
        )
        width = channels[0]
        self.head = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, check_count("out_channels", out_channels)),
        )

    def reset_parameters(self) -> None:
        """Initialise the model afresh."""
        reset(*self.children())

    def forward(self, x: Points | None, pos: Tensor | None = None, batch: Tensor | None = None) -> Tensor:
        """Map a `Data` or `Batch`, or `(N, in_channels)` features with `pos` and `batch`, to `(N, out_channels)`."""
        x, pos, clouds = read_point_input(x, pos, batch, self.encoder.in_channels, like=self.encoder.stem)
        embedded = self.encoder.embed(x)
        levels = self.encoder.levels(embedded, pos, clouds)
        x = levels[-1].points.x
        for index in reversed(range(len(self.stages))):
            fine, narrow = levels[index], self.narrow[index]
            x = fine.points.x + levels[index + 1].points.unpool(fusion.run_sequence(x, narrow))
            x = self.stages[index](x, fine.points.pos, fine.batch, fine.cache)
        # The points' own features tell apart those that share a voxel.
        return fusion.run_sequence(embedded + levels[0].points.unpool(x), self.head)
