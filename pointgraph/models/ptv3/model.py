"""The backbone."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import ClassVar, Self, TypeVar, Unpack, cast

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear as PyGLinear

from pointgraph.geometry.curves import check_order
from pointgraph.geometry.voxels import Origin, check_origin
from pointgraph.inputs.clouds import Clouds
from pointgraph.layers import VoxelConv, fusion
from pointgraph.layers.resolvers import inner_module
from pointgraph.models.backbone import Backbone, Step
from pointgraph.models.hierarchy import Hierarchy, Level
from pointgraph.models.ptv3 import checkpoints
from pointgraph.models.ptv3.grid import Grid, LevelPlan, build_levels
from pointgraph.models.ptv3.stages import SerializedStage, StagePlan, Transition
from pointgraph.models.ptv3.variants import VARIANTS, find_variant
from pointgraph.models.stage import BlockOptions, per_stage
from pointgraph.models.weights import Parts
from pointgraph.patterns import Pattern
from pointgraph.runtime.checks import check_count, check_length, check_probability

Value = TypeVar("Value")
ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")


class PointTransformerV3(Backbone):
    """Point Transformer V3, or Sonata, Concerto, Utonia or LitePT: convolutions, and attention in patches of voxels.

    It gives each point the head's output if there is a head, else the decoder's, else the features of all stages side
    by side, finest first. In eval mode, a cloud's result depends on nothing else in its batch. `features` gives the
    encoder's stages.

    Sizes that are left at `None` are those of the variant's main released model. Most take one value, or one for each
    stage, finest first. The decoder has a stage for each of the encoder's but the last.

    Args:
        in_channels: Channels of `x`.
        out_channels: Channels of a linear head, or `None` for no head.
        voxel_size: Side of the first stage's voxels, in the units of `pos`. Each voxel keeps its first point.
        channels: Width of each stage.
        depths: Blocks in each stage.
        decoder_channels: Width of each decoder stage, or `()` for no decoder.
        decoder_depths: Blocks in each decoder stage.
        variant: `"ptv3"`, `"ptv3-1.5.1"`, `"sonata"` (Concerto too), `"utonia"` or `"litept"`.
        head_size: Channels in each head.
        blocks: What a stage's blocks do: `"conv"`, `"attention"` or `"both"`.
        rope_base: The base of the rotary positions of Utonia and LitePT.
        decoder_head_size: The decoder's `head_size`. The default is the encoder's at the same resolution.
        decoder_blocks: Likewise.
        decoder_rope: Whether the decoder has the encoder's rotary positions too.
        patch_size: Voxels in a patch.
        orders: The curves, among which a stage's blocks take turns.
        shuffle_orders: In training, draw each resolution's sequence of `orders` from torch's CPU generator.
        stride: How many times larger each later stage's voxels are than the last one's; whole numbers.
        origin: A corner of the voxel grid, or `None` for each cloud's lowest.
        checkpoint: Gradient checkpointing: recompute each block and convolution in backward.
        **options: Keywords of `TransformerBlock`, as in `PointEncoder`. `qkv_bias` defaults to `True`. `drop_path`
            is that of the deepest block, 0.3 by default, and rises from 0 at the finest. Patches are no graph, so
            there is no `conv`, and `pos_encoding` must be rotary.

    Example:
        >>> model = PointTransformerV3(4, 3, voxel_size=0.05, channels=(16, 32), decoder_channels=(16,))
        >>> model(torch.randn(200, 4), torch.rand(200, 3)).shape
        torch.Size([200, 3])
    """

    grid: Grid
    changeable_parts: ClassVar[Parts] = {
        "in_channels": ("encoder.0.entry.linear",),
        "out_channels": ("head",),
        "decoder_channels": ("decoder", "head"),
    }

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        voxel_size: float,
        channels: Sequence[int] | None = None,
        depths: int | Sequence[int] | None = None,
        decoder_channels: Sequence[int] | None = None,
        decoder_depths: int | Sequence[int] | None = None,
        *,
        variant: str = "ptv3",
        head_size: int | Sequence[int] | None = None,
        blocks: str | Sequence[str] | None = None,
        rope_base: float | None = None,
        decoder_head_size: int | Sequence[int] | None = None,
        decoder_blocks: str | Sequence[str] | None = None,
        decoder_rope: bool = True,
        patch_size: int | Sequence[int] = 1024,
        orders: str | Sequence[str] = ORDERS,
        shuffle_orders: bool = True,
        stride: int | Sequence[int] = 2,
        origin: Origin = 0.0,
        checkpoint: bool = False,
        **options: Unpack[BlockOptions],
    ) -> None:
        super().__init__()
        base = find_variant(variant)
        if rope_base is not None and base.rope_base is None:
            raise ValueError(f"the variant {variant!r} has no rotary positions, so it takes no `rope_base`")
        if options.get("layer_scale") is not None and base.convolves_branch:
            raise ValueError(f"the variant {variant!r} takes no `layer_scale`")
        if options.get("conv") is not None or options.get("pos_encoding") in ("relative", "distance"):
            raise ValueError("`conv` and edge encodings need a graph, but these blocks attend within patches")
        options, drop_path = BlockOptions(qkv_bias=True) | options, options.get("drop_path", 0.3)
        rope_base = base.rope_base if rope_base is None else rope_base
        self.in_channels, self.shuffle_orders = check_count("in_channels", in_channels), shuffle_orders

        channels = base.channels if channels is None else channels
        count = check_count("len(channels)", len(channels))
        kinds = _each("blocks", blocks, base.blocks, count)
        head_sizes = _each("head_size", head_size, [base.head_size] * count, count)
        drop_paths = _drop_paths("depths", _each("depths", depths, base.depths, count), drop_path)
        strides = [check_count("stride", each) for each in per_stage("stride", stride, count - 1)]
        self.voxel_size = check_length("voxel_size", voxel_size)
        sizes = list(accumulate(strides, mul, initial=self.voxel_size))
        rows = zip(channels, drop_paths, kinds, head_sizes, sizes, strict=True)
        down = [StagePlan(*row, base, rope_base).check() for row in rows]

        up = []
        if count > 1 and len(base.decoder_channels if decoder_channels is None else decoder_channels):
            up_depths = _each("decoder_depths", decoder_depths, [base.decoder_depth] * count, count - 1)
            rows = zip(
                _each("decoder_channels", decoder_channels, base.decoder_channels, count - 1),
                [rates[::-1] for rates in _drop_paths("decoder_depths", up_depths, drop_path)],
                _each("decoder_blocks", decoder_blocks, kinds, count - 1),
                _each("decoder_head_size", decoder_head_size, head_sizes, count - 1),
                sizes[:-1],
                strict=True,
            )
            up = [StagePlan(*row, base, rope_base if decoder_rope else None).check() for row in rows]

        steps = zip([1, *strides], per_stage("patch_size", patch_size, count), down, strict=True)
        levels = tuple(_plan_level(*step, *up[index : index + 1]) for index, step in enumerate(steps))
        self.grid = Grid(variant, self.voxel_size, _check_corner(origin), _check_orders(orders), levels)

        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        for finer, plan in zip([in_channels, *channels], down, strict=False):
            entry = Transition(finer, plan.channels, base, is_stem=not self.encoder)
            self.encoder.append(SerializedStage(entry, None, plan, options, checkpoint))
        for (plan, coarser), skipped in zip(pairwise([*up, down[-1]]), channels, strict=False):
            entry, skip = Transition(coarser.channels, plan.channels, base), Transition(skipped, plan.channels, base)
            self.decoder.append(SerializedStage(entry, skip, plan, options, checkpoint))
        width = up[0].channels if up else sum(channels)
        self.head = None if out_channels is None else nn.Linear(width, check_count("out_channels", out_channels))
        self._draw_as_the_authors()

    def reset_parameters(self) -> None:
        """Initialise the model afresh, as the variant's authors do."""
        super().reset_parameters()
        self._draw_as_the_authors()

    def _draw_as_the_authors(self) -> None:
        """Their head is no part of their backbone, so it keeps torch's default."""
        if (deviation := VARIANTS[self.grid.variant].weight_deviation) is None:
            return
        for module in *self.encoder.modules(), *self.decoder.modules():
            if isinstance(module, (nn.Linear, PyGLinear, VoxelConv)):
                nn.init.normal_(module.weight, std=deviation)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    @classmethod
    def from_checkpoint(
        cls,
        path_or_state_dict: checkpoints.Source,
        variant: str,
        *,
        head: checkpoints.Source | None = None,
        ignore: str | Sequence[str] = (),
        **changes: object,
    ) -> Self:
        """The model, in eval mode, of an authors' checkpoint, `torch_pointcloud`'s copy, or our own state dict.

        Widths and depths come from the weights' shapes; the rest from `changes`, the file's config, or the variant.
        A key that does not fit, or a feature that is not supported, is an error that names it. No code in a file runs.

        Args:
            path_or_state_dict: A `.pth` or `.safetensors` file, or what one holds.
            variant: The code that trained the weights. `"ptv3-1.5.1"` and `"ptv3"` look alike but compute different
                things; the authors' released PTv3 weights are the first.
            head: A second checkpoint that holds the linear head, such as Sonata's probe.
            ignore: Leave out the keys that start with any of these, such as another task's head. Wrappers' prefixes,
                such as `module.`, may be left off.
            **changes: Keywords of the constructor, as in `from_pretrained`. `voxel_size` is that of the variant's
                indoor models unless given.
        """
        return checkpoints.read(path_or_state_dict, variant, head, ignore).build(cls, changes)

    def _forward(self, x: Tensor, hierarchy: Hierarchy) -> Tensor:
        levels, patterns = hierarchy.levels, self._patterns(hierarchy)
        stages = self._encode(x, levels, patterns)
        x = stages.pop()
        for index in reversed(range(len(stages))):
            if self.decoder:
                x = self.decoder[index](stages.pop(), levels[index], patterns[index], (x, levels[index + 1]))
            else:
                x = torch.cat([stages.pop(), levels[index + 1].unpool(x)], dim=1)
        return levels[0].unpool(x if self.head is None else fusion.call(self.head, x))

    def _stages(self, x: Tensor, hierarchy: Hierarchy) -> list[Tensor]:
        return self._encode(x, hierarchy.levels, self._patterns(hierarchy))

    def _encode(self, x: Tensor, levels: list[Level], patterns: list[list[Pattern]]) -> list[Tensor]:
        stages = []
        for stage, level, own in zip(self.encoder, levels, patterns, strict=True):
            stages.append(x := stage(x, level, own))
        return stages

    def _steps(self) -> Iterator[Step]:
        for module in *self.encoder, *reversed(self.decoder):
            stage = cast(SerializedStage, inner_module(module, SerializedStage))
            yield Step([stage.entry] if stage.skip is None else [stage.entry, stage.skip], counts=stage.is_first)
            for index in range(stage.plan.depth):
                yield Step([parts[index] for parts in (stage.convs, stage.norms, stage.blocks) if parts])

    def _stem(self) -> nn.Module:
        return cast(Transition, inner_module(self.encoder, Transition)).linear

    def _levels(self, pos: Tensor, clouds: Clouds, cells: Tensor | None, is_kept: bool) -> list[Level]:
        may_shuffle = self.shuffle_orders and (is_kept or self.training)
        return build_levels(self.grid, pos, clouds, cells, may_shuffle=may_shuffle, is_kept=is_kept)

    def _centres(self, cells: Tensor) -> Tensor:
        variant = VARIANTS[self.grid.variant]
        if variant.rope_base is not None and not variant.rotates_by_cells:
            raise ValueError(f"the variant {self.grid.variant!r} reads coordinates, so it needs `pos` beside `cells`")
        return super()._centres(cells)

    def _patterns(self, hierarchy: Hierarchy) -> list[list[Pattern]]:
        """Each level's patches, in the sequence in which its blocks take them."""
        patterns = [
            [cast(Pattern, level.parts[order]) for order in self.grid.orders if order in level.parts]
            for level in hierarchy.levels
        ]
        return _shuffled(patterns) if self.training and self.shuffle_orders else patterns

    def extra_repr(self) -> str:
        return f"variant={self.grid.variant!r}, voxel_size={self.grid.voxel_size}"


@torch.compiler.disable  # A compiled graph would hold on to one draw.
def _shuffled(patterns: list[list[Pattern]]) -> list[list[Pattern]]:
    return [[own[place] for place in torch.randperm(len(own), device="cpu").tolist()] for own in patterns]


def _each(name: str, given: Value | Sequence[Value] | None, default: Sequence[Value], count: int) -> list[Value]:
    """One setting for each of `count` stages. A smaller model takes the first of the defaults."""
    if given is None and len(default) < count:
        raise ValueError(f"`{name}` has defaults for {len(default)} stages only; give it for all {count}")
    return per_stage(name, default[:count] if given is None else given, count)


def _drop_paths(name: str, depths: list[int], highest: float) -> list[tuple[float, ...]]:
    """The rates of each stage's blocks, which rise evenly from 0."""
    total = sum(check_count(name, depth, 0) for depth in depths)
    rates = (check_probability("drop_path", highest) * place / max(total - 1, 1) for place in range(total))
    return [tuple(next(rates) for _ in range(depth)) for depth in depths]


def _plan_level(stride: int, patch_size: int, *stages: StagePlan) -> LevelPlan:
    attention_depth = max(stage.depth * stage.attends for stage in stages)
    convolves = any(stage.convolves for stage in stages)
    return LevelPlan(stride, check_count("patch_size", patch_size), attention_depth, convolves)


def _check_orders(orders: str | Sequence[str]) -> tuple[str, ...]:
    names = (orders,) if isinstance(orders, str) else tuple(orders)
    check_count("len(orders)", len(names))
    return tuple(check_order(name) for name in names)


def _check_corner(origin: Origin) -> tuple[float, ...] | None:
    if (corner := check_origin(origin)) is not None and len(corner) not in (1, 3):
        raise ValueError(f"`origin` must be one number or three, got {corner}")
    return corner
