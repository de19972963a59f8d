"""The small modules inside blocks."""

import torch
from torch import Tensor, nn

from pointgraph.layers.resolvers import Part
from pointgraph.runtime.checks import check_scale


class LayerScale(nn.Module):
    """A learned factor for each channel."""

    def __init__(self, dim: int, initial: float) -> None:
        super().__init__()
        self.initial = check_scale("layer_scale", initial)
        self.gamma = nn.Parameter(torch.full((dim,), self.initial))

    def reset_parameters(self) -> None:
        """Go back to the initial value."""
        nn.init.constant_(self.gamma, self.initial)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class GatedMLP(nn.Module):
    """`fc2(act(gate) * up)`, where `gate` and `up` are the halves of `fc1(x)`."""

    def __init__(self, dim: int, hidden: int, act: Part, dropout: float) -> None:
        super().__init__()
        self.fc1, self.act = nn.Linear(dim, 2 * hidden), act
        self.fc2, self.drop = nn.Linear(hidden, dim), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc1(x).chunk(2, dim=-1)
        return self.drop(self.fc2(self.drop(self.act(gate) * up)))
