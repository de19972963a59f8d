"""The blocks that work at one resolution."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pointgraph import settings
from pointgraph.checks import check_count
from pointgraph.layers import RelativeEncoding, RotaryEncoding, TransformerBlock
from pointgraph.layers.context import Cache
from pointgraph.layers.fusion import is_ordinary_call
from pointgraph.layers.resolvers import reset
from pointgraph.layers.stacks import alternate_shifts, with_cache
from pointgraph.patterns import KNN, Global, Neighborhood, Radius
from pointgraph.patterns.neighborhoods import check_neighborhood

Value = TypeVar("Value")


def per_stage(name: str, value: Value | Sequence[Value], count: int) -> list[Value]:
    """One setting for each of `count` stages."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"`{name}` must be one value or {count}, one for each stage, got {len(value)}")
    return list(value)


class StageSettings(NamedTuple):
    dim: int
    voxel_size: float
    head_size: int
    neighborhood: Neighborhood
    mlp_ratio: float
    drop_path: float
    checkpoint: bool


class Stage(nn.Module):
    """`depth` blocks on voxels of one size."""

    def __init__(self, given: StageSettings, depth: int) -> None:
        super().__init__()
        dim, voxel_size, head_size, neighborhood, mlp_ratio, drop_path, self.checkpoint = self.settings = given
        if check_count("channels", dim) % check_count("head_size", head_size):
            raise ValueError(f"each of `channels` must be divisible by `head_size`, got {dim} and {head_size}")
        neighborhood, self.blocks = check_neighborhood(neighborhood) or Global(), nn.ModuleList()
        for _ in range(check_count("depths", depth, 0)):
            on_graph = isinstance(neighborhood, (KNN, Radius))
            encoding = RelativeEncoding(dim, 2 * voxel_size) if on_graph else RotaryEncoding(4 * voxel_size)
            self.blocks.append(
                TransformerBlock(
                    dim,
                    dim // head_size,
                    mlp_ratio,
                    qkv_bias=True,
                    drop_path=drop_path,
                    neighborhood=neighborhood,
                    pos_encoding=encoding,
                )
            )
        alternate_shifts(self.blocks)

    def reset_parameters(self) -> None:
        """Initialise the blocks afresh."""
        reset(self.blocks)

    def forward(self, x: Tensor, pos: Tensor, batch: Tensor | None, cache: Cache) -> Tensor:
        """Apply the blocks. `cache` holds the patterns of these points, for every stage that visits them."""
        for block in self.blocks:
            keywords = with_cache(block, {"batch": batch, "pos": pos}, cache)
            if self.checkpoint and torch.is_grad_enabled():
                # A mode that keeps the block from fusing now will have ended when backward repeats it.
                with settings.use(settings.current()._replace(fusion=is_ordinary_call())):
                    x = checkpoint(partial(block, **keywords), x, use_reentrant=False)
            else:
                x = block(x, **keywords)
        return x
