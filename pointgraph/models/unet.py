"""A U-Net for per-point outputs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from pointgraph.checks import check_count
from pointgraph.layers.chain import apply_chain
from pointgraph.layers.gelu import GELU
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.resolvers import reset
from pointgraph.models.encoder import PointEncoder
from pointgraph.models.stage import per_stage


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
        stages: list[Any] = list(self.encoder.stages)
        self.stages = nn.ModuleList(stage.sibling(depth) for stage, depth in zip(stages, up_depths, strict=False))
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(wide), nn.Linear(wide, narrow)) for narrow, wide in pairwise(channels)
        )
        width = channels[0]
        self.head = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            GELU(),
            nn.Linear(width, check_count("out_channels", out_channels)),
        )

    def reset_parameters(self) -> None:
        """Initialise the model afresh."""
        reset(*self.children())

    def forward(self, x: Any, pos: Tensor | None = None, batch: Tensor | None = None) -> Tensor:
        """Map a `Data` or `Batch`, or `(N, in_channels)` features with `pos` and `batch`, to `(N, out_channels)`."""
        x, pos, clouds = read_point_input(x, pos, batch, self.encoder.in_channels, like=self.encoder.stem)
        embedded = self.encoder.embed(x)
        levels = self.encoder.levels(embedded, pos, clouds)
        x = levels[-1].points.x
        for index in reversed(range(len(self.stages))):
            fine, narrow = levels[index], self.narrow[index]
            x = fine.points.x + levels[index + 1].points.unpool(apply_chain(x, narrow)[0])
            x = self.stages[index](x, fine.points, clouds.count, fine.contexts)
        # The points' own features tell apart those that share a voxel.
        return apply_chain(embedded + levels[0].points.unpool(x), self.head)[0]
