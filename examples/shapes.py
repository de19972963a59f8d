"""Generated surfaces that the short examples learn from."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

NAMES = ("sphere", "cube", "cylinder", "cone", "torus")


def surface(kind: int, count: int) -> Tensor:
    """`(count, 3)` points on the shape `NAMES[kind]`, which is upright and fills the cube from -1 to 1."""
    ring, other_ring, along = normalize(torch.randn(count, 2)), normalize(torch.randn(count, 2)), torch.rand(count, 1)
    match NAMES[kind]:
        case "sphere":
            return normalize(torch.randn(count, 3))
        case "cube":
            return normalize(torch.rand(count, 3) - 0.5, p=torch.inf)
        case "cylinder":
            return torch.cat([ring, 2 * along - 1], dim=1)
        case "cone":
            return torch.cat([ring * along.sqrt(), 1 - 2 * along.sqrt()], dim=1)
        case _:
            return torch.cat([ring * (0.7 + 0.3 * other_ring[:, :1]), 0.3 * other_ring[:, 1:]], dim=1)


def posed(pos: Tensor) -> Tensor:
    """The points stretched, turned any way and roughened."""
    rotation, _ = torch.linalg.qr(torch.randn(3, 3))
    return (pos * (0.8 + 0.4 * torch.rand(3))) @ rotation + 0.01 * torch.randn_like(pos)
