"""The ViT-style block."""

from typing import Any

from torch import Tensor, nn
from torch_geometric.nn import MLP

from pointgraph.checks import check_count, check_length, check_probability
from pointgraph.layers.attention import Attention
from pointgraph.layers.chain import apply_chain, is_untouched
from pointgraph.layers.context import Context
from pointgraph.layers.heads import Weights
from pointgraph.layers.message_passing import read_signature, run_conv
from pointgraph.layers.point_layer import PointLayer
from pointgraph.layers.positions import Encoding
from pointgraph.layers.resolvers import Options, Spec, drop_clouds, make_activation, make_norm, norm_part, reset
from pointgraph.patterns import Neighborhood


class TransformerBlock(PointLayer):
    """A pre-norm block: `x += attn(norm1(x))`, then `x += mlp(norm2(x))`.

    Args:
        dim: Channels; divisible by `num_heads`.
        num_heads: Number of heads.
        mlp_ratio: The MLP has `int(dim * mlp_ratio)` hidden units.
        qkv_bias: Give the `qkv` linear a bias.
        qk_scale: Multiplies the logits. The default is `head_dim ** -0.5`.
        dropout: Dropout in the MLP and on the attention's output.
        attn_dropout: Dropout on the attention weights.
        drop_path: Chance of skipping each residual branch, drawn for each cloud.
        act: A name that PyG knows, a class, an instance (copied), a function, or `None`.
        act_kwargs: Arguments for `act`.
        norm: Likewise. `"layer_norm"` is per token; norms that take `batch` get the cloud ids.
        norm_kwargs: Arguments for `norm`.
        neighborhood: As in `Attention`.
        pos_encoding: As in `Attention`.
        edge_dim: As in `Attention`.
        conv: A `MessagePassing` layer, used uncopied: `x += conv(norm0(x), ...)` comes first. It runs on
            `edge_index`, or else on the neighbourhood's graph, with `pos` and `edge_attr` if it takes them.

    Shape:
        `(B, N, dim)`, `(N, dim)` or `Data`, returned in the same form.

    Example:
        >>> from pointgraph import KNN
        >>> block = TransformerBlock(32, 4, neighborhood=KNN(8))
        >>> block(torch.randn(100, 32), pos=torch.rand(100, 3)).shape
        torch.Size([100, 32])
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = False,
        qk_scale: float | None = None,
        dropout: float = 0.0,
        attn_dropout: float = 0.0,
        drop_path: float = 0.0,
        act: Spec = "gelu",
        act_kwargs: Options = None,
        norm: Spec = nn.LayerNorm,
        norm_kwargs: Options = None,
        *,
        neighborhood: Neighborhood | None = None,
        pos_encoding: str | Encoding | None = None,
        edge_dim: int | None = None,
        conv: nn.Module | None = None,
    ) -> None:
        super().__init__()
        hidden = check_count("dim * mlp_ratio", int(check_count("dim", dim) * check_length("mlp_ratio", mlp_ratio)))
        dropout, self.drop_path = check_probability("dropout", dropout), check_probability("drop_path", drop_path)
        self._conv_signature = None if conv is None else read_signature(conv)
        self.norm0 = None if conv is None else make_norm(norm, dim, norm_kwargs)
        self.conv = conv
        self.norm1 = make_norm(norm, dim, norm_kwargs)
        self.attn = Attention(
            dim, num_heads, qkv_bias, qk_scale, attn_dropout, dropout, neighborhood=neighborhood,
            pos_encoding=pos_encoding, edge_dim=edge_dim,
        )  # fmt: skip
        self.norm2 = make_norm(norm, dim, norm_kwargs)
        self.mlp = MLP([dim, hidden, dim], act=make_activation(act, act_kwargs), norm=None, dropout=dropout)

    @property
    def neighborhood(self) -> Neighborhood | None:
        """The attention's neighbourhood."""
        return self.attn.neighborhood

    @neighborhood.setter
    def neighborhood(self, neighborhood: Neighborhood | None) -> None:
        self.attn.neighborhood = neighborhood

    def reset_parameters(self) -> None:
        """Initialise the block afresh, its `conv` included."""
        reset(*self.children(), self.mlp.act)

    def _read(
        self, x: Any, mask: Any, batch: Any, edge_index: Any, edge_attr: Any, pos: Any, key_padding_mask: Any
    ) -> Context:
        conv = self._conv_signature
        return self.attn._read(
            x, mask, batch, edge_index, edge_attr, pos, key_padding_mask, has_conv=conv is not None,
            conv_takes_edge_attr=conv is not None and conv.edge_attr is not None,
        )  # fmt: skip

    def _apply_rows(self, x: Tensor, context: Context, need_weights: bool) -> tuple[Tensor, Weights | None]:
        tokens = context.tokens
        if self.conv is not None and self._conv_signature is not None:
            message = run_conv(
                self.conv, self._conv_signature, apply_chain(x, norm_part(self.norm0, tokens))[0], context
            )
            (x,) = apply_chain(message, drop_clouds(self.drop_path, self.training, tokens), residual=x)
        x, weights = self._attend(x, context, need_weights)
        drop = drop_clouds(self.drop_path, self.training, tokens)
        return apply_chain(x, norm_part(self.norm2, tokens), self.mlp, drop, residual=x)[0], weights

    def _attend(self, x: Tensor, context: Context, need_weights: bool) -> tuple[Tensor, Weights | None]:
        tokens, attn = context.tokens, self.attn
        norm, drop = norm_part(self.norm1, tokens), drop_clouds(self.drop_path, self.training, tokens)
        if type(attn) is Attention and is_untouched(attn):
            return attn._apply_rows(x, context, need_weights, norm, drop, residual=x)
        call: Any = attn  # Hooks and subclasses get a real call, in the caller's layout.
        result = call(tokens.restore(apply_chain(x, norm)[0], x), context, return_attention_weights=need_weights)
        out, weights = result if need_weights else (result, None)
        return apply_chain(tokens.rows(out), drop, residual=x)[0], weights

    def extra_repr(self) -> str:
        return f"drop_path={self.drop_path}" if self.drop_path else ""
