"""The blocks that work at one resolution."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count as counter
from typing import TypedDict, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from pointgraph import kernels
from pointgraph.inputs import sharing
from pointgraph.layers import TransformerBlock
from pointgraph.layers.calls import is_user_code
from pointgraph.layers.positions import Encoding, named_encoding
from pointgraph.layers.resolvers import Options, Spec, inner_module
from pointgraph.layers.stacks import alternate_shifts
from pointgraph.models.hierarchy import Level
from pointgraph.patterns import Global, Neighborhood
from pointgraph.patterns.neighborhoods import check_neighborhood
from pointgraph.runtime import settings
from pointgraph.runtime.checks import check_count, describe

Value = TypeVar("Value")
_WHOLE_CLOUD = check_neighborhood(Global())


def per_stage(name: str, value: Value | Sequence[Value], count: int) -> list[Value]:
    """One setting for each of `count` stages."""
    if isinstance(value, str) or not isinstance(value, Sequence):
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


def _make(name: str, factory: object, *arguments: float) -> object:
    if isinstance(factory, nn.Module) or not callable(factory):
        signature = "dim" if len(arguments) == 1 else "dim, voxel_size"
        raise TypeError(f"each block needs its own `{name}`: pass `lambda {signature}: ...`, got {describe(factory)}")
    return factory(*arguments)


def block_keywords(dim: int, head_size: int, voxel_size: float, options: BlockOptions) -> dict[str, object]:
    """The arguments of one block on voxels of this size, with a `conv` and a `pos_encoding` of its own."""
    if check_count("channels", dim) % check_count("head_size", head_size):
        raise ValueError(f"each of `channels` must be divisible by `head_size`, got {dim} and {head_size}")
    keywords: dict[str, object] = {"dim": dim, "num_heads": dim // head_size, **options}
    if isinstance(encoding := options.get("pos_encoding"), str):
        keywords["pos_encoding"] = named_encoding(encoding, dim, edge_length=2 * voxel_size, reach=4 * voxel_size)
    elif encoding is not None:
        keywords["pos_encoding"] = _make("pos_encoding", encoding, dim, voxel_size)
    if (conv := options.get("conv")) is not None:
        keywords["conv"] = _make("conv", conv, dim)
    return keywords


class Stage(nn.Module):
    """The modules of one resolution. A subclass fills `blocks`, and runs each through `call`."""

    def __init__(self, options: BlockOptions, checkpoint: bool) -> None:
        super().__init__()
        if unknown := sorted(options.keys() - BlockOptions.__annotations__.keys()):
            raise TypeError(f"got unexpected keywords {unknown}; blocks take {list(BlockOptions.__annotations__)}")
        self.checkpoint = checkpoint

    def call(self, module: nn.Module, x: Tensor, *arguments: object, **keywords: object) -> Tensor:
        """`module(x, ...)`. A checkpoint repeats it on copies of the buffers, so that statistics are updated once."""
        prepared, is_users = sharing.current(), is_user_code(module)
        if not self.checkpoint or not torch.is_grad_enabled():
            return prepared.call(module, is_users, x, *arguments, **keywords)
        if torch.compiler.is_compiling():  # It updates buffers once. As for user code, nothing may be shared.
            return prepared.call(checkpoint, True, partial(module, **keywords), x, *arguments, use_reentrant=False)
        buffers, passes = {name: tensor.clone() for name, tensor in module.named_buffers()}, counter()

        def run(x: Tensor) -> Tensor:
            if not next(passes) or not buffers:
                return prepared.call(module, is_users, x, *arguments, **keywords)
            copies = {name: tensor.clone() for name, tensor in buffers.items()}
            return prepared.call(functional_call, is_users, module, copies, (x, *arguments), keywords)

        # A mode that keeps the module from fusing now will have ended when backward repeats it.
        with settings.use(settings.current()._replace(fusion=kernels.read_modes(x).may_fuse)):
            return checkpoint(run, x, use_reentrant=False)


class NeighborhoodStage(Stage):
    """`depth` blocks that attend within a neighbourhood. Graphs get relative positions, and others rotary ones."""

    def __init__(
        self,
        dim: int,
        depth: int,
        head_size: int,
        voxel_size: float,
        neighborhood: Neighborhood,
        options: BlockOptions,
        checkpoint: bool,
    ) -> None:
        super().__init__(options, checkpoint)
        neighborhood = check_neighborhood(neighborhood) or Global()
        encoding = "relative" if neighborhood.makes_graph else "rope"
        options = BlockOptions(mlp_ratio=2.0, qkv_bias=True, pos_encoding=encoding) | options
        self.blocks = nn.ModuleList(
            TransformerBlock(neighborhood=neighborhood, **block_keywords(dim, head_size, voxel_size, options))  # type: ignore[arg-type]
            for _ in range(check_count("depths", depth, 0))
        )
        alternate_shifts(self.blocks)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        for block in self.blocks:
            # A pattern knows its clouds, so our own block needs no `batch` to check it against.
            given: dict[str, object] = {"batch": level.batch} if is_user_code(block) else {}
            if (neighborhood := _neighborhood_of(block)) is not None:
                if neighborhood._key not in level.parts:
                    raise ValueError(f"`hierarchy` has no pattern for {neighborhood}; prepare it with this model")
                given["mask"] = level.parts[neighborhood._key]
            x = self.call(block, x, pos=level.pos, **given)
        return x


def _neighborhood_of(block: nn.Module) -> Neighborhood | None:
    """`None` for a module of the user's own, which is left to find its pattern."""
    inner = inner_module(block, TransformerBlock)
    return None if inner is None else inner.neighborhood or _WHOLE_CLOUD


@torch.compiler.disable
def add_patterns(stage: nn.Module, level: Level) -> None:
    """Give `level` the patterns that it lacks for the blocks in `stage`."""
    for block in stage.modules():
        neighborhood = _neighborhood_of(block) if isinstance(block, TransformerBlock) else None
        if neighborhood is not None and (key := neighborhood._key) not in level.parts:
            level.parts[key] = neighborhood(level.pos, level.batch)
            vars(neighborhood)["_key"] = key  # What it changes in itself while it searches is no new setting.
