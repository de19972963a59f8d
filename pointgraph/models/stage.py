"""The blocks that work at one resolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pointgraph.checks import check_count
from pointgraph.layers import RelativeEncoding, RotaryEncoding, TransformerBlock
from pointgraph.layers.context import Context
from pointgraph.layers.encoder import alternate_shifts
from pointgraph.layers.pooling import Pooled
from pointgraph.layers.resolvers import reset
from pointgraph.patterns import KNN, Global, Neighborhood, Radius
from pointgraph.patterns.neighborhoods import check_neighborhood
from pointgraph.tokens import read_tokens


def per_stage(name: str, value: Any, count: int) -> list[Any]:
    """One setting for each of `count` stages."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"`{name}` must be one value or {count}, one for each stage, got {len(value)}")
    return list(value)


class Stage(nn.Module):
    """`depth` blocks on voxels of one size."""

    def __init__(
        self, dim: int, voxel_size: float, depth: int, head_size: int, neighborhood: Neighborhood, *, mlp_ratio: float,
        drop_path: float, checkpoint: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        if check_count("channels", dim) % check_count("head_size", head_size):
            raise ValueError(f"each of `channels` must be divisible by `head_size`, got {dim} and {head_size}")
        self.neighborhood = check_neighborhood(neighborhood) or Global()
        self._settings = dim, voxel_size, head_size, mlp_ratio, drop_path
        self.checkpoint = checkpoint
        on_graph = isinstance(neighborhood, (KNN, Radius))
        self.blocks = nn.ModuleList(
            TransformerBlock(
                dim, dim // head_size, mlp_ratio, qkv_bias=True, drop_path=drop_path, neighborhood=self.neighborhood,
                pos_encoding=RelativeEncoding(dim, 2 * voxel_size) if on_graph else RotaryEncoding(4 * voxel_size),
            )
            for _ in range(check_count("depths", depth, 0))
        )  # fmt: skip
        alternate_shifts(list(self.blocks))

    def sibling(self, depth: int) -> "Stage":
        """A new stage of `depth` blocks with the same settings."""
        dim, voxel_size, head_size, mlp_ratio, drop_path = self._settings
        options: dict[str, Any] = {"mlp_ratio": mlp_ratio, "drop_path": drop_path, "checkpoint": self.checkpoint}
        return Stage(dim, voxel_size, depth, head_size, self.neighborhood, **options)

    def reset_parameters(self) -> None:
        """Initialise the blocks afresh."""
        reset(self.blocks)

    def forward(self, x: Tensor, points: Pooled, count: int, contexts: dict[Neighborhood, Context]) -> Tensor:
        """Apply the blocks to the features `x` of `points`. Each pattern is taken from `contexts`, or added to it."""
        block: Any
        for block in self.blocks:
            if block.neighborhood not in contexts:
                tokens = read_tokens(x, None, points.batch, batch_size=count)
                contexts[block.neighborhood] = Context(
                    tokens, block.neighborhood.prepare(tokens, points.pos), points.pos
                )
            context = contexts[block.neighborhood]
            if self.checkpoint and torch.is_grad_enabled():
                x = checkpoint(block, x, context, use_reentrant=False)
            else:
                x = block(x, context)
        return x
