"""Coordinates as embeddings, for the DETR layers."""

import torch
from torch import Tensor, nn

from pointgraph.geometry.points import widest_float
from pointgraph.runtime.checks import check_count, check_length, describe


class FourierEmbedding(nn.Module):
    """Random Fourier features of coordinates, to pass as a DETR layer's `pos` or `query_pos`.

    The dot product of two embeddings falls off with the points' distance like a Gaussian of width `length_scale`. The
    embeddings themselves depend on the origin. The frequencies are drawn once and kept in the state dict.

    Args:
        dim: Channels of the embedding; even.
        length_scale: The distance, in the units of `pos`, over which embeddings stay alike.
        pos_dim: Coordinates of a point.

    Shape:
        `(..., pos_dim)` to `(..., dim)`.

    Example:
        >>> FourierEmbedding(32)(torch.rand(5, 2, 3)).shape
        torch.Size([5, 2, 32])
    """

    frequencies: Tensor

    def __init__(self, dim: int, length_scale: float = 1.0, pos_dim: int = 3) -> None:
        super().__init__()
        if check_count("dim", dim) % 2:
            raise ValueError(f"`dim` holds sines and cosines in pairs, so it must be even, got {dim}")
        self.length_scale = check_length("length_scale", length_scale)
        self.register_buffer("frequencies", torch.empty(check_count("pos_dim", pos_dim), dim // 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the frequencies afresh."""
        nn.init.normal_(self.frequencies)

    def forward(self, pos: Tensor) -> Tensor:
        if not isinstance(pos, Tensor) or pos.dim() == 0 or pos.shape[-1] != len(self.frequencies):
            raise ValueError(f"`pos` must have shape (..., {len(self.frequencies)}), got {describe(pos)}")
        wide = widest_float(pos.device)
        angles = (pos.to(wide)[..., None] / self.length_scale * self.frequencies.to(wide)).sum(-2)
        return torch.cat([angles.sin(), angles.cos()], dim=-1).to(self.frequencies.dtype)

    def extra_repr(self) -> str:
        return f"{2 * self.frequencies.shape[1]}, length_scale={self.length_scale}, pos_dim={len(self.frequencies)}"
