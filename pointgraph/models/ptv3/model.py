"""The backbone."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, nn

from pointgraph.geometry.curves import check_order
from pointgraph.geometry.points import as_points
from pointgraph.geometry.voxels import Origin, check_origin
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import Points, attribute
from pointgraph.layers import fusion
from pointgraph.layers.point_input import read_point_input
from pointgraph.layers.pooling import Pooled
from pointgraph.layers.resolvers import reset
from pointgraph.models.hierarchy import Hierarchy, read_prepared_input
from pointgraph.models.ptv3 import checkpoints
from pointgraph.models.ptv3.grid import Grid, LevelPlan, build_hierarchy
from pointgraph.models.ptv3.stages import BlockOptions, DownStage, Stage, StagePlan, StemStage, UpStage
from pointgraph.models.ptv3.variants import VARIANTS, find_variant
from pointgraph.models.stage import per_stage
from pointgraph.patterns import Pattern
from pointgraph.patterns.serialized import read_cells
from pointgraph.runtime.checks import check_count, check_device, check_length, check_probability, describe

Value = TypeVar("Value")
ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")


class PointTransformerV3(nn.Module):
    """Point Transformer V3, or Sonata, Concerto, Utonia or LitePT: convolutions, and attention in patches of voxels.

    It gives each point the head's output if there is a head, else the decoder's, else the features of all stages side
    by side, finest first. In eval mode, a cloud's result depends on nothing else in its batch.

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
        drop_path: As in `TransformerBlock`, for the deepest block. It rises from 0 at the finest.
        mlp_ratio: As in `TransformerBlock`.
        qkv_bias: As in `TransformerBlock`.
        qk_scale: As in `TransformerBlock`.
        dropout: As in `TransformerBlock`.
        attn_dropout: As in `TransformerBlock`.
        layer_scale: As in `TransformerBlock`.

    Example:
        >>> model = PointTransformerV3(4, 3, voxel_size=0.05, channels=(16, 32), decoder_channels=(16,))
        >>> model(torch.randn(200, 4), torch.rand(200, 3)).shape
        torch.Size([200, 3])
    """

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
        drop_path: float = 0.3,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        dropout: float = 0.0,
        attn_dropout: float = 0.0,
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        base = find_variant(variant)
        if rope_base is not None and base.rope_base is None:
            raise ValueError(f"the variant {variant!r} has no rotary positions, so it takes no `rope_base`")
        if layer_scale is not None and base.convolves_branch:
            raise ValueError(f"the variant {variant!r} takes no `layer_scale`")
        rope_base = base.rope_base if rope_base is None else rope_base
        self.in_channels, self.shuffle_orders = check_count("in_channels", in_channels), shuffle_orders

        channels = base.channels if channels is None else channels
        count = check_count("len(channels)", len(channels))
        kinds = _each("blocks", blocks, base.blocks, count)
        head_sizes = _each("head_size", head_size, [base.head_size] * count, count)
        drop_paths = _drop_paths("depths", _each("depths", depths, base.depths, count), drop_path)
        down = [StagePlan(*row, rope_base).check() for row in zip(channels, drop_paths, kinds, head_sizes, strict=True)]

        up = []
        if count > 1 and len(base.decoder_channels if decoder_channels is None else decoder_channels):
            up_depths = _each("decoder_depths", decoder_depths, [base.decoder_depth] * count, count - 1)
            rows = zip(
                _each("decoder_channels", decoder_channels, base.decoder_channels, count - 1),
                [rates[::-1] for rates in _drop_paths("decoder_depths", up_depths, drop_path)],
                _each("decoder_blocks", decoder_blocks, kinds, count - 1),
                _each("decoder_head_size", decoder_head_size, head_sizes, count - 1),
                strict=True,
            )
            up = [StagePlan(*row, rope_base if decoder_rope else None).check() for row in rows]

        levels = _plan_levels(
            down, up, per_stage("patch_size", patch_size, count), per_stage("stride", stride, count - 1)
        )
        self.grid = Grid(
            variant, check_length("voxel_size", voxel_size), _check_corner(origin), _check_orders(orders), levels
        )

        options = BlockOptions(
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            dropout=dropout,
            attn_dropout=attn_dropout,
            layer_scale=layer_scale,
        )
        self.encoder = nn.ModuleList([StemStage(in_channels, down[0], base, options)])
        self.encoder.extend(DownStage(finer.channels, plan, base, options) for finer, plan in pairwise(down))
        self.decoder = nn.ModuleList(
            UpStage(coarser.channels, skip.channels, plan, base, options)
            for (plan, coarser), skip in zip(pairwise([*up, down[-1]]), down, strict=False)
        )
        width = up[0].channels if up else sum(channels)
        self.head = None if out_channels is None else nn.Linear(width, check_count("out_channels", out_channels))

    @classmethod
    def from_checkpoint(
        cls,
        path_or_state_dict: checkpoints.Source,
        variant: str,
        *,
        head: checkpoints.Source | None = None,
        ignore: str | Sequence[str] = (),
        **settings: object,
    ) -> Self:
        """The model, in eval mode, of one of the authors' checkpoints or of `torch_pointcloud`'s copies.

        Widths and depths come from the weights' shapes; the rest from `settings`, the file's config, or the variant.
        A key that does not fit, or a feature that is not supported, is an error that names it. No code in a file runs.

        Args:
            path_or_state_dict: A `.pth` or `.safetensors` file, or what one holds.
            variant: The code that trained the weights. `"ptv3-1.5.1"` and `"ptv3"` look alike but compute different
                things; the authors' released PTv3 weights are the first.
            head: A second checkpoint that holds the linear head, such as Sonata's probe.
            ignore: Leave out the keys that start with any of these, such as another task's head.
            **settings: Keywords of the constructor. `voxel_size` is that of the variant's indoor models unless given.
        """
        checkpoint = checkpoints.read(path_or_state_dict, variant, head, ignore)
        with torch.device("meta"):  # Drawing weights would take longer than reading them.
            model = cls(variant=variant, **checkpoint.arguments() | settings)  # type: ignore[arg-type]
        checkpoint.load_into(model.to_empty(device=torch.get_default_device()))
        return model.eval()

    def reset_parameters(self) -> None:
        """Initialise the model afresh."""
        reset(*self.children())

    def prepare(
        self, pos: Points | None = None, batch: Tensor | None = None, *, cells: Tensor | None = None
    ) -> Hierarchy:
        """Do all the geometry of a call, for `forward(x, hierarchy=...)` in either mode. `pos` may be a `Data`."""
        if pos is not None and not isinstance(pos, Tensor):
            pos, batch = attribute(pos, "pos"), attribute(pos, "batch", batch)
        pos, cells = self._read_places(pos, cells)
        clouds = Clouds(batch, pos.shape[0], pos.device)
        return build_hierarchy(self.grid, pos, clouds, cells, may_shuffle=self.shuffle_orders, is_kept=True)

    def forward(
        self,
        x: Points,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        cells: Tensor | None = None,
        hierarchy: Hierarchy | None = None,
    ) -> Tensor:
        """One row for each input point.

        Args:
            x: `(N, in_channels)` features, a `Data` or a `Batch`.
            pos: `(N, 3)` coordinates. With `cells`, only Utonia needs them.
            batch: `(N,)` cloud ids, in any order.
            cells: `(N, 3)` integers from 0 up, unique within a cloud: the points are then taken as voxels.
            hierarchy: What `prepare` returned, in place of the last three.
        """
        x, hierarchy = self._read(x, pos, batch, cells, hierarchy)
        patterns = self._patterns(hierarchy)
        stages = self._encode(x, hierarchy, patterns)
        coarse = stages.pop()
        for index in reversed(range(len(stages))):
            level = hierarchy.levels[index]
            if self.decoder:
                coarse = level.pooled(self.decoder[index](stages.pop().x, level, patterns[index], coarse))
            else:
                coarse = level.pooled(torch.cat([stages.pop().x, coarse.unpool(coarse.x)], dim=1))
        out = coarse.x if self.head is None else fusion.project(coarse.x, self.head)[0]
        return out if hierarchy.levels[0].voxels is None else coarse.unpool(out)

    def features(
        self,
        x: Points,
        pos: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        cells: Tensor | None = None,
        hierarchy: Hierarchy | None = None,
    ) -> list[Pooled]:
        """Every encoder stage's voxels and features, finest first. Each one's `unpool` leads to the stage before."""
        x, hierarchy = self._read(x, pos, batch, cells, hierarchy)
        return self._encode(x, hierarchy, self._patterns(hierarchy))

    def _encode(self, x: Tensor, hierarchy: Hierarchy, patterns: list[list[Pattern]]) -> list[Pooled]:
        stages = []
        for stage, level, own in zip(self.encoder, hierarchy.levels, patterns, strict=True):
            x = stage(x, level, own)
            stages.append(level.pooled(x))
        return stages

    def _read(
        self, x: Points, pos: Tensor | None, batch: Tensor | None, cells: Tensor | None, hierarchy: Hierarchy | None
    ) -> tuple[Tensor, Hierarchy]:
        stem = cast(Stage, self.encoder[0]).entry.linear
        if hierarchy is not None:
            if pos is not None or batch is not None or cells is not None:
                raise ValueError("`hierarchy` stands for `pos`, `batch` and `cells`; pass those to `prepare`")
            return read_prepared_input(x, hierarchy, self.grid, self.in_channels, like=stem), hierarchy
        pos, cells = self._read_places(attribute(x, "pos", pos), cells)
        x, pos, clouds = read_point_input(x, pos, batch, self.in_channels, like=stem)
        shuffles = self.training and self.shuffle_orders
        return x, build_hierarchy(self.grid, pos, clouds, cells, may_shuffle=shuffles, is_kept=False)

    def _read_places(self, pos: Tensor | None, cells: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Coordinates, which default to the centres of the cells, and the checked cells."""
        if cells is not None:
            if not isinstance(cells, Tensor) or cells.is_floating_point() or cells.dtype == torch.bool:
                raise TypeError(f"`cells` must be a tensor of integers, got {describe(cells)}")
            cells = read_cells("cells", cells)
        if pos is None:
            variant = VARIANTS[self.grid.variant]
            if cells is None:
                raise ValueError("coordinates are needed: pass `pos`, `cells`, or a Data object that has `pos`")
            if variant.rope_base is not None and not variant.rotates_by_cells:
                raise ValueError(
                    f"the variant {self.grid.variant!r} reads coordinates, so it needs `pos` beside `cells`"
                )
            return (cells + 0.5) * self.grid.voxel_size, cells
        pos = as_points("pos", pos)
        if cells is not None:
            check_device("cells", cells, pos.device)
            if cells.shape[0] != pos.shape[0]:
                raise ValueError(f"`cells` must have a row for each of {pos.shape[0]} points, got {describe(cells)}")
        return pos, cells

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
    value = default[:count] if given is None else given
    return [cast(Value, value)] * count if isinstance(value, str) else per_stage(name, value, count)


def _drop_paths(name: str, depths: list[int], highest: float) -> list[tuple[float, ...]]:
    """The rates of each stage's blocks, which rise evenly from 0."""
    total = sum(check_count(name, depth, 0) for depth in depths)
    rates = (check_probability("drop_path", highest) * place / max(total - 1, 1) for place in range(total))
    return [tuple(next(rates) for _ in range(depth)) for depth in depths]


def _plan_levels(
    down: list[StagePlan], up: list[StagePlan], patch_sizes: list[int], strides: list[int]
) -> tuple[LevelPlan, ...]:
    levels = []
    for index, (stride, patch_size) in enumerate(zip([1, *strides], patch_sizes, strict=True)):
        stages = [down[index], *up[index : index + 1]]
        level = LevelPlan(
            stride=check_count("stride", stride),
            patch_size=check_count("patch_size", patch_size),
            attention_depth=max(stage.depth * stage.attends for stage in stages),
            convolves=any(stage.convolves for stage in stages),
        )
        levels.append(level)
    return tuple(levels)


def _check_orders(orders: str | Sequence[str]) -> tuple[str, ...]:
    names = (orders,) if isinstance(orders, str) else tuple(orders)
    check_count("len(orders)", len(names))
    return tuple(check_order(name) for name in names)


def _check_corner(origin: Origin) -> tuple[float, ...] | None:
    if (corner := check_origin(origin)) is not None and len(corner) not in (1, 3):
        raise ValueError(f"`origin` must be one number or three, got {corner}")
    return corner
