"""Volt: a plain transformer over patches of voxels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self, Unpack, cast

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear

from pointgraph.geometry.points import widest
from pointgraph.geometry.strides import StridedTaps
from pointgraph.geometry.voxels import Origin, check_origin, find_cells, voxelize
from pointgraph.inputs.clouds import Clouds
from pointgraph.layers import InverseVoxelConv, StridedVoxelConv, fusion
from pointgraph.layers.axial import AxialRotaryEncoding
from pointgraph.layers.resolvers import inner_module
from pointgraph.models import volt_checkpoints
from pointgraph.models.backbone import Backbone
from pointgraph.models.files import Source
from pointgraph.models.hierarchy import Hierarchy, Level
from pointgraph.models.stage import BlockOptions, NeighborhoodStage, Stage, add_patterns
from pointgraph.models.weights import Parts
from pointgraph.patterns import Global
from pointgraph.runtime.checks import check_count, check_finite, check_length, check_probability


class PatchGrid(NamedTuple):
    """The settings that decide a model's geometry."""

    voxel_size: float
    origin: tuple[float, ...] | None
    stride: int


class PatchDecoder(nn.Module):
    """From each patch's token back to its voxels."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.BatchNorm1d(dim, 1e-3, 0.01) for dim in (channels, width, width))
        self.linear, self.act = nn.Linear(channels, width, bias=False), nn.GELU()
        self.conv = InverseVoxelConv(width, width, stride)

    def forward(self, x: Tensor, taps: StridedTaps) -> Tensor:
        x = self.linear(fusion.call_norm(self.norm1, x, self.act))
        x = self.conv(fusion.call_norm(self.norm2, x, self.act), taps)
        return fusion.call_norm(self.norm3, x, self.act)


class Volt(Backbone):
    """Volt: each patch of 5 x 5 x 5 voxels is a token, with rotary positions and attention over its whole cloud.

    It gives each point the head's output, or the decoder's if there is no head. `features` gives the decoder's output
    for the voxels, then the tokens. The defaults are Volt-S; Volt-B has `channels=768, decoder_channels=256`.

    Args:
        in_channels: Channels of `x`.
        out_channels: Channels of a linear head, or `None` for no head.
        voxel_size: Side of a voxel, in the units of `pos`. Each voxel keeps its first point.
        channels: Width of the tokens.
        depth: Number of blocks.
        decoder_channels: Width of the decoder.
        head_size: Channels in each head.
        stride: Voxels along a patch's side. Patches are counted from each cloud's lowest voxel, or from cell 0.
        origin: A corner of the voxel grid, or `None` for each cloud's lowest.
        checkpoint: Gradient checkpointing: recompute each block and the decoder in backward.
        **options: Keywords of `TransformerBlock`, as in `PointTransformerV3`. `qk_norm` defaults to `True`. The
            coordinates that a `pos_encoding` reads are in units of a patch.

    Example:
        >>> model = Volt(4, 3, voxel_size=0.05, channels=64, depth=2, decoder_channels=16)
        >>> model(torch.randn(200, 4), torch.rand(200, 3)).shape
        torch.Size([200, 3])
    """

    grid: PatchGrid
    changeable_parts: ClassVar[Parts] = {
        "in_channels": ("stem",),
        "out_channels": ("head",),
        "decoder_channels": ("decoder", "head"),
    }

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        voxel_size: float,
        channels: int = 384,
        depth: int = 12,
        decoder_channels: int = 128,
        *,
        head_size: int = 64,
        stride: int = 5,
        origin: Origin = 0.0,
        checkpoint: bool = False,
        **options: Unpack[BlockOptions],
    ) -> None:
        super().__init__()
        if options.get("conv") is not None or options.get("pos_encoding") in ("relative", "distance"):
            raise ValueError("`conv` and edge encodings need a graph, but these blocks attend to whole clouds")
        self.in_channels, self.voxel_size = in_channels, check_length("voxel_size", voxel_size)
        self.grid = PatchGrid(self.voxel_size, check_origin(origin), stride)
        defaults = BlockOptions(mlp_ratio=4.0, qk_norm=True, pos_encoding=lambda *_: AxialRotaryEncoding())
        drop_path, depth = check_probability("drop_path", options.get("drop_path", 0.3)), check_count("depth", depth)

        self.stem = StridedVoxelConv(in_channels, check_count("channels", channels), stride)
        self.encoder = NeighborhoodStage(channels, depth, head_size, 1.0, Global(), defaults | options, checkpoint)
        for index, block in enumerate(self.encoder.blocks):
            block.drop_path = drop_path * index / max(depth - 1, 1)  # type: ignore[assignment]
        width = check_count("decoder_channels", decoder_channels)
        self.decoder = PatchDecoder(channels, width, stride)
        self.head = None if out_channels is None else nn.Linear(width, check_count("out_channels", out_channels))
        self._draw_as_a_vit()

    def reset_parameters(self) -> None:
        """Initialise the model afresh, as its authors do."""
        super().reset_parameters()
        self._draw_as_a_vit()

    def _draw_as_a_vit(self) -> None:
        """The head keeps torch's own initialisation."""
        for module in *self.stem.modules(), *self.encoder.modules(), *self.decoder.modules():
            if isinstance(module, (nn.Linear, Linear, StridedVoxelConv, InverseVoxelConv)):
                nn.init.normal_(module.weight, std=0.02)  # The authors truncate it at 2, which is 100 deviations.
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    @classmethod
    def from_checkpoint(
        cls,
        path_or_state_dict: Source,
        *,
        condition: str | None = None,
        ignore: str | Sequence[str] = (),
        **changes: object,
    ) -> Self:
        """The model, in eval mode, of one of the authors' checkpoints. Like them, it takes the EMA weights if it can.

        Sizes come from the weights' shapes. A key that does not fit is an error that names it. No code in a file runs.

        Args:
            path_or_state_dict: A `.pth` or `.safetensors` file, or what one holds.
            condition: Whose head to take from a model that was trained on several data sets, such as `"ScanNet"`.
            ignore: Leave out the keys that start with any of these, such as another task's head.
            **changes: Keywords of the constructor, as in `from_pretrained`. `voxel_size` is 0.02, that of the indoor
                models, unless given. The outdoor models have 0.05.
        """
        return volt_checkpoints.load(cls, path_or_state_dict, condition, ignore, changes)

    def _forward(self, x: Tensor, hierarchy: Hierarchy) -> Tensor:
        x = self._stages(x, hierarchy)[0]
        return hierarchy.levels[0].unpool(x if self.head is None else fusion.call(self.head, x))

    def _stages(self, x: Tensor, hierarchy: Hierarchy) -> list[Tensor]:
        voxels, patches = hierarchy.levels
        taps, cells = patches.parts["taps"], cast(Tensor, patches.parts["cells"])
        x = x if voxels.voxels is None else x.index_select(0, voxels.voxels.first)
        tokens = self.encoder(self.stem(x, taps).x, replace(patches, pos=cells))
        return [cast(Stage, inner_module(self.encoder, Stage)).call(self.decoder, tokens, taps), tokens]

    def _stem(self) -> nn.Module:
        return self.stem

    @torch.compiler.disable
    def _levels(self, pos: Tensor, clouds: Clouds, cells: Tensor | None, is_kept: bool) -> list[Level]:
        if pos.shape[1] != 3:
            raise ValueError(f"`pos` must have shape (N, 3), got {tuple(pos.shape)}")
        batch, (size, origin, stride) = None if clouds.is_single else clouds.batch, self.grid
        if cells is None:
            voxels = voxelize(pos, size, batch, origin)
            cells = find_cells(widest(pos.detach()), size, clouds, origin).long() if len(pos) else pos.long()
        else:
            check_finite("pos", pos)
            voxels = voxelize(cells, 1, batch)
        fine = Level(voxels, pos.index_select(0, voxels.first), None if batch is None else voxels.batch)
        taps = StridedTaps(cells.index_select(0, voxels.first), fine.batch, stride)
        cells, patches = taps.coarse()
        coarse = Level(patches, patches.centroids(fine.pos), None if batch is None else patches.batch)
        coarse.parts |= {"taps": taps, "cells": cells.float()}
        add_patterns(self.encoder, coarse)
        return [fine, coarse]

    def extra_repr(self) -> str:
        return f"voxel_size={self.voxel_size}"
