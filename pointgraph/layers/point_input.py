"""Reading `Data` or `(x, pos, batch)`, for modules that change the number of points."""

import torch
from torch import Tensor

from pointgraph.geometry.points import as_points
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import Points, attribute, cloud_count, has_attributes, read_tokens


def read_point_input(
    x: Points | None,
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
    pos = as_points("pos", pos)
    if channels == 0 and (x is None or has_attributes(x)):
        batch_size = cloud_count(x) if batch is None and batch_size is None else batch_size
        x, batch = torch.empty(pos.shape[0], 0, device=pos.device), attribute(x, "batch", batch)
    tokens = read_tokens(x, channels, batch, batch_size=batch_size, like=like if channels else None)
    if x is None or tokens.dense_shape is not None:
        raise ValueError("`x` must have shape (N, C); flatten dense input and pass `batch`")
    return tokens.rows(x), tokens.coordinates(pos), tokens.clouds
