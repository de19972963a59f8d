"""The blocks that work at one resolution."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypedDict, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pointgraph.layers import TransformerBlock
from pointgraph.layers.context import Cache
from pointgraph.layers.fusion import is_ordinary_call, is_stock
from pointgraph.layers.positions import Encoding, named_encoding
from pointgraph.layers.resolvers import Options, Spec, inner_module, reset
from pointgraph.layers.stacks import alternate_shifts, with_cache
from pointgraph.models.hierarchy import Level
from pointgraph.patterns import Global, Neighborhood
from pointgraph.patterns.neighborhoods import check_neighborhood
from pointgraph.runtime import settings
from pointgraph.runtime.checks import check_count, describe

Value = TypeVar("Value")


def per_stage(name: str, value: Value | Sequence[Value], count: int) -> list[Value]:
    """One setting for each of `count` stages."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"`{name}` must be one value or {count}, one for each stage, got {len(value)}")
    return list(value)


class BlockOptions(TypedDict, total=False):
    """The keywords that a backbone passes on to its blocks."""

    mlp_ratio: float
    qkv_bias: bool
    qk_scale: float | None
    dropout: float
    attn_dropout: float
    drop_path: float
    act: Spec
    act_kwargs: Options
    norm: Spec
    norm_kwargs: Options
    qk_norm: bool
    layer_scale: float | None
    gated: bool
    conv: Callable[[int], nn.Module] | None
    pos_encoding: str | Callable[[int, float], Encoding | None] | None


class StageSettings(NamedTuple):
    dim: int
    voxel_size: float
    head_size: int
    neighborhood: Neighborhood
    checkpoint: bool


def _make(name: str, factory: object, *arguments: float) -> object:
    if isinstance(factory, nn.Module) or not callable(factory):
        signature = "dim" if len(arguments) == 1 else "dim, voxel_size"
        raise TypeError(f"each block needs its own `{name}`: pass `lambda {signature}: ...`, got {describe(factory)}")
    return factory(*arguments)


def _make_block(given: StageSettings, options: BlockOptions) -> TransformerBlock:
    dim, voxel_size, neighborhood = given.dim, given.voxel_size, check_neighborhood(given.neighborhood) or Global()
    keywords = {"mlp_ratio": 2.0, "qkv_bias": True, **options, "neighborhood": neighborhood}
    encoding = options.get("pos_encoding", "relative" if neighborhood.makes_graph else "rope")
    if isinstance(encoding, str):
        keywords["pos_encoding"] = named_encoding(encoding, dim, edge_length=2 * voxel_size, reach=4 * voxel_size)
    elif encoding is not None:
        keywords["pos_encoding"] = _make("pos_encoding", encoding, dim, voxel_size)
    if (conv := options.get("conv")) is not None:
        keywords["conv"] = _make("conv", conv, dim)
    return TransformerBlock(dim, dim // given.head_size, **keywords)  # type: ignore[arg-type]


@torch.compiler.assume_constant_result
def _pattern_name(neighborhood: Neighborhood) -> str:
    """Its pattern's name in a level, which is the same in every process."""
    return re.sub(r"\W+", "_", repr(neighborhood)).strip("_")


def _neighborhood_of(block: nn.Module) -> Neighborhood | None:
    """`None` for a module of the user's own, which is left to find its pattern."""
    inner = inner_module(block, TransformerBlock)
    return None if inner is None else inner.neighborhood or Global()


@torch.compiler.disable
def add_patterns(stage: nn.Module, level: Level) -> None:
    """Give `level` the patterns that it lacks for the blocks in `stage`."""
    for block in stage.modules():
        neighborhood = _neighborhood_of(block) if isinstance(block, TransformerBlock) else None
        if neighborhood is not None and (name := _pattern_name(neighborhood)) not in level.parts:
            level.parts[name] = neighborhood(level.pos, level.batch)


class Stage(nn.Module):
    """`depth` blocks on voxels of one size."""

    def __init__(self, given: StageSettings, depth: int, options: BlockOptions) -> None:
        super().__init__()
        self.settings, self.checkpoint = given, given.checkpoint
        if check_count("channels", given.dim) % check_count("head_size", given.head_size):
            raise ValueError(
                f"each of `channels` must be divisible by `head_size`, got {given.dim} and {given.head_size}"
            )
        if unknown := sorted(options.keys() - BlockOptions.__annotations__.keys()):
            raise TypeError(f"got unexpected keywords {unknown}; blocks take {list(BlockOptions.__annotations__)}")
        self.blocks = nn.ModuleList(_make_block(given, options) for _ in range(check_count("depths", depth, 0)))
        alternate_shifts(self.blocks)
        self._names = [(own, _pattern_name(own)) for own in map(_neighborhood_of, self.blocks) if own is not None]

    def reset_parameters(self) -> None:
        """Initialise the blocks afresh."""
        reset(self.blocks)

    def _name(self, neighborhood: Neighborhood) -> str:
        """`_pattern_name`, which torch 2.11 cannot compile, worked out ahead unless the neighbourhood was replaced."""
        for own, name in self._names:
            if own is neighborhood:
                return name
        return _pattern_name(neighborhood)

    def forward(self, x: Tensor, level: Level, caches: dict[str, Cache]) -> Tensor:
        """Apply the blocks. `caches` holds what follows from each pattern, for every stage that visits the level."""
        for block in self.blocks:
            # A pattern knows its clouds, so a stock block needs no `batch` to check it against.
            given: dict[str, object] = {"pos": level.pos}
            if not is_stock(block, TransformerBlock):
                given["batch"] = level.batch
            name = ""
            if (neighborhood := _neighborhood_of(block)) is not None:
                if (name := self._name(neighborhood)) not in level.parts:
                    raise ValueError(f"`hierarchy` has no pattern for {neighborhood}; prepare it with this model")
                given["mask"] = level.parts[name]
            keywords = with_cache(block, given, caches.setdefault(name, Cache(trusts_pos=True)))
            if self.checkpoint and torch.is_grad_enabled():
                # A mode that keeps the block from fusing now will have ended when backward repeats it.
                with settings.use(settings.current()._replace(fusion=is_ordinary_call())):
                    x = checkpoint(partial(block, **keywords), x, use_reentrant=False)
            else:
                x = block(x, **keywords)
        return x
