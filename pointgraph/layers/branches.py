"""The residual branches that self-attention and cross-attention blocks share."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP

from pointgraph.inputs.tokens import Tokens
from pointgraph.layers import fusion
from pointgraph.layers.norms import drop_clouds, row_norm
from pointgraph.layers.resolvers import Options, Spec, make_activation, reset
from pointgraph.ops.projection import NO_RESIDUAL, Residual
from pointgraph.runtime.checks import check_count, check_length, check_probability, check_scale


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

    def __init__(self, dim: int, hidden: int, act: fusion.Part, dropout: float) -> None:
        super().__init__()
        self.fc1, self.act = nn.Linear(dim, 2 * hidden), act
        self.fc2, self.drop = nn.Linear(hidden, dim), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x, None, NO_RESIDUAL)

    def branch(self, x: Tensor, norm: fusion.Part | None, residual: Residual) -> Tensor:
        """`residual.add(self(norm(x)))`."""
        gate, up = fusion.project(x, self.fc1, norm=norm, pieces=2)
        return fusion.project(self.drop(self.act(gate) * up), self.fc2, dropout=self.drop, residual=residual)[0]


class Branches(nn.Module):
    """A block's MLP, and what becomes of each branch."""

    def __init__(self, dim: int, drop_path: float) -> None:
        super().__init__()
        self.dim, self.drop_path = check_count("dim", dim), check_probability("drop_path", drop_path)

    def _add_mlp(self, ratio: float, gated: bool, dropout: float, act: Spec, act_kwargs: Options) -> None:
        dim, activation = self.dim, make_activation(act, act_kwargs)
        hidden = check_count("dim * mlp_ratio", int(dim * check_length("mlp_ratio", ratio)))
        self.mlp: nn.Module = (
            GatedMLP(dim, hidden, activation, dropout)
            if gated
            else MLP([dim, hidden, dim], act=activation, norm=None, dropout=dropout)
        )

    def _add_scales(self, layer_scale: float | None) -> None:
        self.ls1, self.ls2 = (None if layer_scale is None else LayerScale(self.dim, layer_scale) for _ in range(2))

    def reset_parameters(self) -> None:
        """Initialise the block afresh, and everything that it was given."""
        reset(*self.children(), getattr(self.mlp, "act", None))

    def _residual(self, rows: Tensor, tokens: Tokens) -> Residual:
        return Residual(rows, drop_clouds(self.drop_path, tokens) if self.training else None)

    def _feed_forward(self, rows: Tensor, norm: fusion.Part, tokens: Tokens) -> Tensor:
        """`x += ls2(mlp(norm(x)))`."""
        mlp, scale, norm, residual = self.mlp, self.ls2, row_norm(norm, tokens), self._residual(rows, tokens)
        fused = residual if scale is None else NO_RESIDUAL
        if fusion.is_stock(mlp, GatedMLP):
            out = mlp.branch(rows, norm, fused)
        else:
            out = fusion.feed_forward(rows, mlp, norm=norm, residual=fused)
        return out if scale is None else residual.add(scale(out))

    def extra_repr(self) -> str:
        return f"drop_path={self.drop_path}" if self.drop_path else ""
