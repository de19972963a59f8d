"""What self-attention and cross-attention blocks share: the MLP, and what becomes of each residual branch."""

from torch import Tensor, nn
from torch_geometric.nn import MLP

from pointgraph.inputs.tokens import Tokens
from pointgraph.layers import fusion
from pointgraph.layers.attention import Heads
from pointgraph.layers.norms import drop_clouds
from pointgraph.layers.parts import GatedMLP, LayerScale
from pointgraph.layers.resolvers import Options, Part, Spec, inner_module, make_activation, reset
from pointgraph.ops.projection import add_branch
from pointgraph.patterns import Neighborhood
from pointgraph.runtime.checks import check_count, check_length, check_probability


class Branches(nn.Module):
    """The base of both blocks."""

    attn: Heads
    norm2: Part

    def __init__(self, dim: int, drop_path: float) -> None:
        super().__init__()
        self.dim, self.drop_path = check_count("dim", dim), check_probability("drop_path", drop_path)

    def _add_mlp(
        self, ratio: float, gated: bool, dropout: float, act: Spec, act_kwargs: Options, layer_scale: float | None
    ) -> None:
        dim, activation = self.dim, make_activation(act, act_kwargs)
        hidden = check_count("dim * mlp_ratio", int(dim * check_length("mlp_ratio", ratio)))
        self.mlp: nn.Module = (
            GatedMLP(dim, hidden, activation, dropout)
            if gated
            else MLP([dim, hidden, dim], act=activation, norm=None, dropout=dropout)
        )
        self.ls1, self.ls2 = (None if layer_scale is None else LayerScale(dim, layer_scale) for _ in range(2))

    def reset_parameters(self) -> None:
        """Initialise the block afresh, and everything that it was given."""
        reset(*self.children(), getattr(self.mlp, "act", None))

    @property
    def neighborhood(self) -> Neighborhood | None:
        """The attention's neighbourhood."""
        return getattr(inner_module(self.attn, Heads) or self.attn, "neighborhood", None)

    @neighborhood.setter
    def neighborhood(self, neighborhood: Neighborhood | None) -> None:
        (inner_module(self.attn, Heads) or self.attn).neighborhood = neighborhood

    def _plan(self, x: Tensor, attn: Heads, *inputs: fusion.Parts) -> fusion.Plan | None:
        """The chains of the attention's `inputs`, of its output, and of the MLP."""
        output = fusion.Parts(attn.proj, None, attn.proj_drop, self.ls1)
        mlp = fusion.parts_of(self.mlp, self.norm2, self.ls2)
        return fusion.plan_for(x, *inputs, output, mlp, skipped=(attn, attn.attn_drop, attn.pos_encoding))

    def _kept_clouds(self, tokens: Tokens) -> Tensor | None:
        """The factors of stochastic depth for one branch."""
        return drop_clouds(self.drop_path, tokens.clouds) if self.training and self.drop_path else None

    def _drop_path(self, branch: Tensor, tokens: Tokens, scale: Part | None = None) -> Tensor:
        return add_branch(None, branch if scale is None else scale(branch), self._kept_clouds(tokens))

    def extra_repr(self) -> str:
        return f"drop_path={self.drop_path}" if self.drop_path else ""
