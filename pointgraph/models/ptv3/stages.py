"""The modules of one resolution."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from torch import Tensor, nn

from pointgraph.geometry.taps import Taps
from pointgraph.geometry.voxels import Voxels
from pointgraph.inputs.tokens import Tokens, read_tokens
from pointgraph.layers import RotaryEncoding, TransformerBlock, fusion
from pointgraph.layers.convolution import VoxelConv
from pointgraph.layers.pooling import Pooled
from pointgraph.models.hierarchy import Level
from pointgraph.models.ptv3.grid import STEM_SIZE
from pointgraph.models.ptv3.variants import Variant
from pointgraph.patterns import Pattern
from pointgraph.runtime.checks import check_count, check_length

KINDS = ("both", "conv", "attention")


class BlockOptions(TypedDict):
    """What every `TransformerBlock` of a model is given."""

    mlp_ratio: float
    qkv_bias: bool
    qk_scale: float | None
    dropout: float
    attn_dropout: float
    layer_scale: float | None


class StagePlan(NamedTuple):
    """The sizes of one stage."""

    channels: int
    drop_paths: tuple[float, ...]
    """One for each block."""
    kind: str
    head_size: int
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
        if self.attends and self.channels % check_count("head_size", self.head_size):
            raise ValueError(
                f"a stage's channels must be divisible by `head_size`, got {self.channels} and {self.head_size}"
            )
        if self.attends and self.rope_base is not None and self.head_size % 6:
            raise ValueError(f"with rotary positions, `head_size` must be divisible by 6, got {self.head_size}")
        return self

    def encoding(self) -> RotaryEncoding | None:
        """Each axis's pair `j` of `n` turns by `coordinate * rope_base ** (-j / n)` radians."""
        if self.rope_base is None:
            return None
        pairs = self.head_size // 6
        return RotaryEncoding(2 * math.pi, check_length("rope_base", self.rope_base) ** ((pairs - 1) / pairs))


class Projection(nn.Module):
    """A linear, a norm and GELU, as they lie between stages."""

    def __init__(self, linear: nn.Module, channels: int, variant: Variant) -> None:
        super().__init__()
        self.linear = linear
        self.norm = nn.BatchNorm1d(channels, 1e-3, momentum=0.01) if variant.has_conv_stem else nn.LayerNorm(channels)
        self.act = nn.GELU()

    def forward(self, x: Tensor, *, taps: object = None, pool: Voxels | None = None) -> Tensor:
        """Project `x`, with the maximum over `pool` before the norm. A `linear` that is a convolution needs `taps`."""
        x = fusion.project(x, self.linear)[0] if taps is None else self.linear(x, taps)
        x = self.norm(x if pool is None else pool.reduce(x, "max"))
        return self.act(x)


class BranchBlock(TransformerBlock):
    """A block that also returns what its MLP added, which version 1.5.1 convolves in place of the sum."""

    def forward(self, x: Tensor, mask: Pattern, *, pos: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The new `(N, C)` rows, and the MLP's branch."""
        x = super().forward(x, mask, pos=pos)  # type: ignore[assignment]
        tokens = replace(read_tokens(x, self.dim), clouds=mask.query_clouds)
        alone = self._residual(x, tokens)._replace(x=None)
        branch = fusion.feed_forward(x, self.mlp, norm=self.norm2, residual=alone)
        return x + branch, branch

    def _feed_forward(self, rows: Tensor, norm: fusion.Part, tokens: Tokens) -> Tensor:
        """Stop the ordinary block after its attention."""
        return rows


class ConvBlock(nn.Module):
    """`x + norm(linear(conv(source)))`, through which blocks learn where the voxels are."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = VoxelConv(channels, channels)
        self.linear = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor, source: Tensor, taps: Taps) -> Tensor:
        """Add the convolution of `source`, which is mostly `x` itself."""
        return x + self.norm(fusion.project(self.conv(source, taps), self.linear)[0])


class Stage(nn.Module):
    """A `Projection` into one resolution, then steps of a convolution (or else a norm) and a block (if it attends)."""

    def __init__(self, entry: Projection, plan: StagePlan, variant: Variant, options: BlockOptions) -> None:
        super().__init__()
        self.entry, self.plan, self.variant = entry, plan, variant
        self.convs, self.norms, self.blocks = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for index, drop_path in enumerate(plan.drop_paths):
            if plan.convolves:
                self.convs.append(ConvBlock(plan.channels))
            else:
                self.norms.append(nn.LayerNorm(plan.channels))
            if plan.attends:
                kind = BranchBlock if self._hands_on_branch(index) else TransformerBlock
                heads, encoding = plan.channels // plan.head_size, plan.encoding()
                self.blocks.append(kind(plan.channels, heads, drop_path=drop_path, pos_encoding=encoding, **options))

    def _hands_on_branch(self, index: int) -> bool:
        return self.variant.convolves_branch and index < self.plan.depth - 1

    def _enter(self, x: Tensor, level: Level, coarse: Pooled | None) -> tuple[Tensor, Tensor | None]:
        """The features at this resolution, and what the first convolution reads if that differs."""
        raise NotImplementedError

    def forward(self, x: Tensor, level: Level, patterns: Sequence[Pattern], coarse: Pooled | None = None) -> Tensor:
        """The features of `level`. Blocks take turns among the `patterns`."""
        x, source = self._enter(x, level, coarse)
        pos = None if self.plan.rope_base is None else level.parts.get("cells", level.pos)
        for index in range(self.plan.depth):
            if self.plan.convolves:
                x, source = self.convs[index](x, x if source is None else source, level.parts["taps"]), None
            else:
                x = self.norms[index](x)
            if not self.plan.attends:
                continue
            block, pattern = self.blocks[index], patterns[index % len(patterns)]
            if self._hands_on_branch(index):
                x, source = block(x, pattern, pos=pos)
            else:
                x = block(x, pattern, pos=pos)
        return x


class StemStage(Stage):
    """The first stage, whose `x` is the input."""

    def __init__(self, in_channels: int, plan: StagePlan, variant: Variant, options: BlockOptions) -> None:
        stem: nn.Module
        if variant.has_conv_stem:
            stem = VoxelConv(in_channels, plan.channels, STEM_SIZE, bias=False)
        else:
            stem = nn.Linear(in_channels, plan.channels)
        super().__init__(Projection(stem, plan.channels, variant), plan, variant, options)

    def _enter(self, x: Tensor, level: Level, coarse: Pooled | None) -> tuple[Tensor, None]:
        x = x if level.voxels is None else x.index_select(0, level.voxels.first)
        stem = level.parts.get("stem")
        return self.entry(x, taps=Taps(stem, level.batch, STEM_SIZE) if isinstance(stem, Tensor) else stem), None


class DownStage(Stage):
    """A stage that pools the finer level's `x`."""

    def __init__(self, in_channels: int, plan: StagePlan, variant: Variant, options: BlockOptions) -> None:
        super().__init__(
            Projection(nn.Linear(in_channels, plan.channels), plan.channels, variant), plan, variant, options
        )

    def _enter(self, x: Tensor, level: Level, coarse: Pooled | None) -> tuple[Tensor, None]:
        return self.entry(x, pool=level.voxels), None


class UpStage(Stage):
    """A stage that adds the `coarse` features to the encoder's `x`."""

    def __init__(
        self, in_channels: int, skip_channels: int, plan: StagePlan, variant: Variant, options: BlockOptions
    ) -> None:
        super().__init__(
            Projection(nn.Linear(in_channels, plan.channels), plan.channels, variant), plan, variant, options
        )
        self.skip = Projection(nn.Linear(skip_channels, plan.channels), plan.channels, variant)

    def _enter(self, x: Tensor, level: Level, coarse: Pooled | None) -> tuple[Tensor, Tensor | None]:
        assert coarse is not None
        skip = self.skip(x)
        return skip + coarse.unpool(self.entry(coarse.x)), skip if self.variant.convolves_skip else None
