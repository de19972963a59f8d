"""What self-attention and cross-attention blocks share: the MLP, and what becomes of each residual branch."""

from torch import Tensor, nn
from torch_geometric.nn import MLP

from pointgraph.layers import fusion
from pointgraph.layers.attention import Heads
from pointgraph.layers.context import Context
from pointgraph.layers.epilogues import LayerScale
from pointgraph.layers.norms import drop_clouds
from pointgraph.layers.resolvers import Options, Part, Spec, inner_module, make_activation, reset
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.projection import add_branch
from pointgraph.patterns import Neighborhood
from pointgraph.runtime.checks import check_count, check_length, check_probability


class GatedMLP(nn.Module):
    """`fc2(act(gate) * up)`, where `gate` and `up` are the halves of `fc1(x)`."""

    def __init__(self, dim: int, hidden: int, act: Part, dropout: float) -> None:
        super().__init__()
        self.fc1, self.act = nn.Linear(dim, 2 * hidden), act
        self.fc2, self.drop = nn.Linear(hidden, dim), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc1(x).chunk(2, dim=-1)
        return self.drop(self.fc2(self.drop(self.act(gate) * up)))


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
        if gated:
            self.mlp: nn.Module = GatedMLP(dim, hidden, activation, dropout)
        else:
            self.mlp = MLP([dim, hidden, dim], act=activation, norm=None, dropout=dropout)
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

    def _like(self, kind: type[Heads]) -> nn.Module | None:
        """The linear that the input must suit, unless the attention is the user's own."""
        return attn._modules.get("proj") if type(attn := self._modules.get("attn")) is kind and attn else None

    def _with_mlp(self, attention: list[fusion.Parts]) -> list[fusion.Parts]:
        """The parts of both branches, given the attention's."""
        if type(mlp := self.mlp) is GatedMLP:
            parts = fusion.Parts(mlp.fc1, self.norm2, mlp.drop, self.ls2, mlp.act, mlp.drop, mlp.fc2, (mlp,), pieces=2)
        else:
            parts = fusion.parts_of(mlp, self.norm2, self.ls2)
        return [*attention, parts._replace(skipped=(self.attn, *parts.skipped))]

    def _fused_attention(self, plan: fusion.Plan, x: Tensor, context: Context) -> tuple[Tensor, Weights | None]:
        attn, inputs = self.attn, [x] if context.sources is None else [x, context.sources.rows]
        context.read_pattern(attn.num_heads, attn.neighborhood, attn.edge_dim)
        kept = self._draw(context) if self.training and self.drop_path else None
        return fusion.attention_branch(attn.attend, inputs, plan, context, x, kept)

    def _fused_mlp(self, plan: fusion.Plan, x: Tensor, context: Context, residual: Tensor | None) -> Tensor:
        kept = self._draw(context) if self.training and self.drop_path else None
        return fusion.mlp_branch(x, plan.chains[-1], plan.modes, context, residual, kept)

    def _draw(self, context: Context) -> Tensor:
        """The next branch's factors of stochastic depth. One draw serves two branches."""
        context.draws = context.draws or drop_clouds(self.drop_path, context.tokens)
        return context.draws.pop()

    def _drop_path(self, branch: Tensor, context: Context, scale: Part | None = None) -> Tensor:
        kept = self._draw(context) if self.training and self.drop_path else None
        return add_branch(None, branch if scale is None else scale(branch), kept)

    def extra_repr(self) -> str:
        return f"drop_path={self.drop_path}" if self.drop_path else ""
