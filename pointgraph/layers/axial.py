"""Volt's rotary positions."""

import math

import torch
from torch import Tensor

from pointgraph.inputs.pairs import Pair
from pointgraph.inputs.sharing import shared
from pointgraph.layers.positions import RotaryEncoding, read_coordinates
from pointgraph.ops.positions import turns


class AxialRotaryEncoding(RotaryEncoding):
    """Of a head's pairs of channels, 3/8 turn with x, the next 3/8 with y, and the last quarter with z.

    Along each axis the rates fall evenly in the logarithm, from 1 radian for each unit of `pos` to `1 / base`.
    """

    def __init__(self, base: float = 100.0) -> None:
        super().__init__(2 * math.pi, base)

    def forward(self, query: Tensor, key: Tensor, pos: Tensor | Pair[Tensor]) -> tuple[Tensor, Tensor]:
        """Turn `(N, h, d)` queries and keys by their `(N, 3)` coordinates."""
        if (columns := read_coordinates(pos)[0].shape[1]) != 3:
            raise ValueError(f"`pos` must have 3 columns, got {columns}")
        return super().forward(query, key, pos)

    def tables(self, like: Tensor, query_pos: Tensor, key_pos: Tensor) -> Pair[Tensor]:
        settings = self.length_scale, self.span, like.shape[2], torch.promote_types(like.dtype, torch.float32)
        table = shared(_axial_table, query_pos, *settings)
        return table, table if key_pos is query_pos else _axial_table(key_pos, *settings)


def _axial_table(pos: Tensor, length_scale: float, span: float, size: int, dtype: torch.dtype) -> Tensor:
    """The cosines and sines at `pos`, for heads of this size."""
    horizontal, tables = 3 * size // 16, []
    if not horizontal:
        raise ValueError(f"`head_size` must be at least 6, for a pair of channels along each axis, got {size}")
    for axis, pairs in enumerate([horizontal, horizontal, size // 2 - 2 * horizontal]):
        rates = [1 / (length_scale * span ** (pair / max(pairs - 1, 1))) for pair in range(pairs)]
        tables.append(turns(pos[:, axis : axis + 1].contiguous(), rates, dtype))
    return torch.cat(tables, dim=1).view(pos.shape[0], 1, size)
