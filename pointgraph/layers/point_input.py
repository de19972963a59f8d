"""Reading `Data` or `(x, pos, batch)`, for modules that change the number of points."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pointgraph.clouds import Clouds
from pointgraph.geometry.points import check_points
from pointgraph.tokens import attribute, read_tokens


def read_point_input(
    x: Any,
    pos: Tensor | None,
    batch: Tensor | None,
    channels: int | None = None,
    batch_size: int | None = None,
    like: torch.nn.Module | None = None,
) -> tuple[Tensor, Tensor, Clouds]:
    """`(N, C)` features, their `(N, D)` coordinates and their clouds.

    With 0 `channels`, features may be missing. Otherwise they must suit the weight of `like`.
    """
    if (pos := attribute(x, "pos", pos)) is None:
        raise ValueError("coordinates are needed: pass `pos`, or a Data object that has it")
    pos = check_points("pos", pos)
    if channels == 0 and (x is None or isinstance(x, Data)):
        x = Data() if x is None else copy.copy(x)
        x.x = torch.empty(len(pos), 0, device=pos.device)
    tokens = read_tokens(x, channels, batch, batch_size=batch_size, like=like if channels else None)
    if tokens.dense_shape is not None:
        raise ValueError("`x` must have shape (N, C); flatten dense input and pass `batch`")
    return tokens.rows(x), tokens.coordinates(pos), tokens.clouds
