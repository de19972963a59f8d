"""The modules of one resolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from pointgraph.geometry.taps import Taps
from pointgraph.layers import RotaryEncoding, TransformerBlock, VoxelConv, fusion
from pointgraph.layers.context import Arguments, Context
from pointgraph.models.hierarchy import Level
from pointgraph.models.ptv3.grid import STEM_SIZE
from pointgraph.models.ptv3.variants import Variant
from pointgraph.models.stage import BlockOptions, Stage, block_keywords
from pointgraph.patterns import Pattern
from pointgraph.runtime.checks import check_count, check_length

KINDS = ("both", "conv", "attention")


class StagePlan(NamedTuple):
    """The sizes of one stage."""

    channels: int
    drop_paths: tuple[float, ...]
    """One for each block."""
    kind: str
    head_size: int
    voxel_size: float
    variant: Variant
    rope_base: float | None

    @property
    def depth(self) -> int:
        return len(self.drop_paths)

    @property
    def convolves(self) -> bool:
        return self.depth > 0 and self.kind != "attention"

    @property
    def attends(self) -> bool:
        return self.depth > 0 and self.kind != "conv"

    def check(self) -> "StagePlan":
        """Return the plan, once its parts are known to fit."""
        check_count("channels", self.channels)
        if self.kind not in KINDS:
            raise ValueError(f"`blocks` must be one of {KINDS}, got {self.kind!r}")
        if self.attends and self.rope_base is not None and check_count("head_size", self.head_size) % 6:
            raise ValueError(f"with rotary positions, `head_size` must be divisible by 6, got {self.head_size}")
        return self

    def encoding(self, rope_base: float) -> RotaryEncoding:
        """Each axis's pair `j` of `n` turns by `coordinate * rope_base ** (-j / n)` radians."""
        pairs = self.head_size // 6
        return RotaryEncoding(2 * math.pi, check_length("rope_base", rope_base) ** ((pairs - 1) / pairs))


class Transition(nn.Module):
    """A linear, a norm and GELU, as they lie between stages. In some variants' stem, the linear is a convolution."""

    def __init__(self, inputs: int, channels: int, variant: Variant, is_stem: bool = False) -> None:
        super().__init__()
        self.is_stem, convolves = is_stem, is_stem and variant.has_conv_stem
        self.linear = VoxelConv(inputs, channels, STEM_SIZE, bias=False) if convolves else nn.Linear(inputs, channels)
        self.norm = nn.BatchNorm1d(channels, 1e-3, momentum=0.01) if variant.has_conv_stem else nn.LayerNorm(channels)
        self.act = nn.GELU()

    def forward(self, x: Tensor, *, taps: object = None, into: Level | None = None) -> Tensor:
        """Project `x`. On the way `into` a coarser level, each voxel takes its maximum before the norm."""
        x = fusion.call(self.linear, x) if taps is None else self.linear(x, taps)
        x = x if into is None or into.voxels is None else into.voxels.reduce(x, "max")
        return fusion.call_norm(self.norm, x, self.act)


class BranchBlock(TransformerBlock):
    """A block that also returns what its MLP added, which version 1.5.1 convolves in place of the sum."""

    def forward(self, x: Tensor, mask: Pattern, *, pos: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        context = Context(x, Arguments(mask, pos=pos), self.dim, False)
        if plan := fusion.plan_for(self, x):
            x, _ = self._fused_attention(plan, x, context)
            branch = self._fused_mlp(plan, x, context, residual=None)
        else:
            x = x + self._drop_path(self._attend(context.norm(self.norm1, x), context)[0], context)
            branch = self._drop_path(self.mlp(context.norm(self.norm2, x)), context)
        return x + branch, branch


class ConvBlock(nn.Module):
    """`x + norm(linear(conv(source)))`, through which blocks learn where the voxels are."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = VoxelConv(channels, channels)
        self.linear = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor, source: Tensor, taps: Taps) -> Tensor:
        """Add the convolution of `source`, which is mostly `x` itself."""
        return fusion.call(self.linear, self.conv(source, taps), residual=x, norm=self.norm)


class SerializedStage(Stage):
    """A `Transition` into one resolution, then steps of a convolution (or else a norm) and a block (if it attends)."""

    def __init__(
        self, entry: Transition, skip: Transition | None, plan: StagePlan, options: BlockOptions, checkpoint: bool
    ) -> None:
        super().__init__(options, checkpoint)
        self.entry, self.plan, self.is_first = entry, plan, entry.is_stem
        self.convs, self.norms, self.blocks = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for index, drop_path in enumerate(plan.drop_paths):
            if plan.convolves:
                self.convs.append(ConvBlock(plan.channels))
            else:
                self.norms.append(nn.LayerNorm(plan.channels))
            if plan.attends:
                keywords = block_keywords(plan.channels, plan.head_size, plan.voxel_size, options)
                if plan.rope_base is not None:
                    keywords.setdefault("pos_encoding", plan.encoding(plan.rope_base))
                kind = BranchBlock if plan.variant.convolves_branch and index < plan.depth - 1 else TransformerBlock
                self.blocks.append(kind(**keywords | {"drop_path": drop_path}))  # type: ignore[arg-type]
        self.skip = skip

    def forward(
        self, x: Tensor, level: Level, patterns: Sequence[Pattern], coarse: tuple[Tensor, Level] | None = None
    ) -> Tensor:
        """The features of `level`, from the finer `x`, or in the decoder from the skip `x` and the `coarse` ones."""
        source = None  # What the next convolution reads, if that is not `x`.
        if coarse is not None and self.skip is not None:
            skip = self.skip(x)
            x = skip + coarse[1].unpool(self.entry(coarse[0]))
            source = skip if self.plan.variant.convolves_skip else None
        elif self.is_first:
            x = x if level.voxels is None else x.index_select(0, level.voxels.first)
            stem = level.parts.get("stem")
            x = self.entry(x, taps=Taps(stem, level.batch, STEM_SIZE) if isinstance(stem, Tensor) else stem)
        else:
            x = self.entry(x, into=level)

        pos = level.pos if self.plan.rope_base is None else level.parts.get("cells", level.pos)
        for index in range(self.plan.depth):
            if self.plan.convolves:
                x, source = self.call(self.convs[index], x, x if source is None else source, level.parts["taps"]), None
            else:
                x = fusion.call_norm(self.norms[index], x)
            if self.plan.attends:
                out = self.call(self.blocks[index], x, patterns[index % len(patterns)], pos=pos)
                x, source = out if isinstance(out, tuple) else (out, None)
        return x
