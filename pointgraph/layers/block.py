"""The ViT-style block."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from pointgraph.inputs.tokens import Input
from pointgraph.layers import fusion
from pointgraph.layers.attention import Attention
from pointgraph.layers.branches import Branches
from pointgraph.layers.calls import Call, call_layer, is_user_code
from pointgraph.layers.context import Arguments, Context
from pointgraph.layers.message_passing import ConvSignature, read_signature, run_conv, take_edges
from pointgraph.layers.positions import Encoding
from pointgraph.layers.resolvers import Options, Spec, inner_module, make_norm
from pointgraph.ops.attention.multihead import Weights
from pointgraph.patterns import Neighborhood
from pointgraph.patterns.masks import Mask, is_dense_mask, read_mask
from pointgraph.patterns.neighborhoods import is_local
from pointgraph.runtime.checks import check_probability


class TransformerBlock(Branches):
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
        qk_norm: As in `Attention`.
        layer_scale: If given, the attention's and the MLP's branches get learned scales that start at this.
        gated: Gate the MLP's hidden units: SwiGLU with `act="silu"`. Its first linear is then twice as wide.

    Shape:
        `(B, N, dim)`, `(N, dim)` or `Data`, returned in the same form.

    Example:
        >>> from pointgraph import KNN
        >>> block = TransformerBlock(32, 4, neighborhood=KNN(8))
        >>> block(torch.randn(100, 32), pos=torch.rand(100, 3)).shape
        torch.Size([100, 32])
    """

    _conv_signature: ConvSignature | None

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
        qk_norm: bool = False,
        layer_scale: float | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__(dim, drop_path)
        self.norm0 = None if conv is None else make_norm(norm, dim, norm_kwargs)
        self.conv = conv
        self.norm1 = make_norm(norm, dim, norm_kwargs)
        self.attn = Attention(
            dim,
            num_heads,
            qkv_bias,
            qk_scale,
            attn_dropout,
            check_probability("dropout", dropout),
            neighborhood=neighborhood,
            pos_encoding=pos_encoding,
            edge_dim=edge_dim,
            qk_norm=qk_norm,
        )
        self.norm2 = make_norm(norm, dim, norm_kwargs)
        self._add_mlp(mlp_ratio, gated, dropout, act, act_kwargs, layer_scale)

    def forward(
        self,
        x: Input,
        mask: Mask = None,
        batch: Tensor | None = None,
        *,
        edge_index: Mask = None,
        edge_attr: Tensor | None = None,
        pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        bias: Tensor | None = None,
        edge_shift: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the block. The arguments and the result are those of `Attention`."""
        given = Arguments(mask, batch, edge_index, edge_attr, pos, key_padding_mask, bias, edge_shift)
        context = Context(x, given, self.dim, return_attention_weights, like=self._like(Attention))
        rows = context.rows

        if self.conv is not None:
            rows = rows + self._drop_path(self._pass_messages(rows, context), context)
        if plan := fusion.plan_for(self, rows):
            rows, weights = self._fused_attention(plan, rows, context)
            return context.result(self._fused_mlp(plan, rows, context, residual=rows), weights)
        attended, weights = self._attend(context.norm(self.norm1, rows), context)
        rows = rows + self._drop_path(attended, context, self.ls1)
        rows = rows + self._drop_path(self.mlp(context.norm(self.norm2, rows)), context, self.ls2)
        return context.result(rows, weights)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def __setattr__(self, name: str, value: object) -> None:
        if name == "conv":
            if value is not None and self.norm0 is None:
                raise ValueError("this block has no norm for a `conv`; pass `conv=` when you build it")
            self._conv_signature = None if value is None else read_signature(value)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _fused_parts(self) -> list[fusion.Parts]:
        return self._with_mlp(self.attn._fused_parts(self.norm1, self.ls1)) if type(self.attn) is Attention else []

    def _pass_messages(self, rows: Tensor, context: Context) -> Tensor:
        """`conv(norm0(rows))`. It leaves in `context` the arguments that the attention takes."""
        assert self.conv is not None and self.norm0 is not None and self._conv_signature is not None
        edge_dim = getattr(inner_module(self.attn, Attention), "edge_dim", None)
        edges = take_edges(context, self._conv_signature, self.neighborhood, edge_dim, not is_user_code(self.attn))
        return run_conv(self.conv, self._conv_signature, context.norm(self.norm0, rows), *edges, context)

    def _attend(self, rows: Tensor, context: Context) -> tuple[Tensor, Weights | None]:
        """`attn(rows)`, in the form of the input and with the caller's own arguments."""
        inner, tokens, clouds = inner_module(self.attn, Attention), context.tokens, context.tokens.clouds
        if context.data is not None:
            context.take_graph_from_data(self.neighborhood, getattr(inner, "edge_dim", None))
        given = context.given
        is_padded = is_dense_mask(given.mask) or (context.need_weights and given.mask is given.edge_index is None)
        if is_padded and clouds.stated_count is not None and inner and not is_local(inner.neighborhood):
            # Ids alone could not tell of empty clouds at the end.
            given = given._replace(mask=read_mask("mask", given.mask, clouds, clouds, inner.num_heads))
        out, weights = call_layer(self.attn, tokens.restore(rows, rows), given._asdict(), context.need_weights)
        return tokens.rows(out), weights
