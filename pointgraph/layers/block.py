"""The ViT-style block."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from pointgraph.inputs import sharing
from pointgraph.inputs.tokens import Input, Tokens, attribute, read_tokens
from pointgraph.layers import fusion
from pointgraph.layers.attention import Attention, Heads
from pointgraph.layers.branches import Branches
from pointgraph.layers.calls import Call, call_layer, is_user_code
from pointgraph.layers.context import Arguments, prepared_clouds, read_context
from pointgraph.layers.message_passing import ConvSignature, read_signature, run_conv, split_arguments
from pointgraph.layers.norms import apply_norm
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
        attn, need_weights = self.attn, return_attention_weights
        is_ours = type(attn) is Attention
        like, clouds = attn.proj if is_ours else None, prepared_clouds(mask, edge_index)
        tokens = read_tokens(x, self.dim, batch, key_padding_mask, like=like, prepared=clouds)
        given, rows = Arguments(mask, edge_index, edge_attr, pos, bias, edge_shift), tokens.rows(x)

        if self.conv is not None:
            messages, given = self._pass_messages(x, rows, tokens, given)
            rows = rows + self._drop_path(messages, tokens)
        elif not isinstance(x, Tensor):
            given = given.with_attributes(x, self.neighborhood, self._edge_dim())

        if is_ours and (plan := self._plan(rows, attn, fusion.Parts(attn.qkv, self.norm1))):
            rows, weights = self._fused_attention(plan, attn, rows, tokens, given, need_weights)
            rows = fusion.mlp_branch(rows, tokens, plan.chains[2], plan.modes, rows, self._kept_clouds(tokens))
        else:
            keywords = {"batch": attribute(x, "batch", batch), "key_padding_mask": key_padding_mask}
            normed = apply_norm(self.norm1, rows, tokens)
            attended, weights = self._attend(normed, tokens, given, keywords, need_weights)
            rows = rows + self._drop_path(attended, tokens, self.ls1)
            rows = rows + self._drop_path(self.mlp(apply_norm(self.norm2, rows, tokens)), tokens, self.ls2)
        return (tokens.restore(rows, x), weights) if need_weights else tokens.restore(rows, x)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def __setattr__(self, name: str, value: object) -> None:
        if name == "conv":
            if value is not None and self.norm0 is None:
                raise ValueError("this block has no norm for a `conv`; pass `conv=` when you build it")
            self._conv_signature = None if value is None else read_signature(value)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _edge_dim(self) -> int | None:
        return getattr(inner_module(self.attn, Attention), "edge_dim", None)

    def _pass_messages(self, x: object, rows: Tensor, tokens: Tokens, given: Arguments) -> tuple[Tensor, Arguments]:
        """`conv(norm0(rows))`, and the arguments that are left for the attention."""
        assert self.conv is not None and self.norm0 is not None and self._conv_signature is not None
        signature, normed = self._conv_signature, apply_norm(self.norm0, rows, tokens)
        edges, rest = split_arguments(x, tokens, given, signature, self.neighborhood, self._edge_dim())
        messages = run_conv(self.conv, signature, normed, tokens, edges, rest)
        if edges.is_attended and not is_user_code(self.attn):  # It need not check or search again.
            rest = rest._replace(mask=edges.graph, edge_index=None)
        return messages, rest

    def _attend(
        self, rows: Tensor, tokens: Tokens, given: Arguments, keywords: dict[str, object], need_weights: bool
    ) -> tuple[Tensor, Weights | None]:
        """`attn(rows)`, in the form of the input and with the caller's own arguments."""
        inner, has_no_mask = inner_module(self.attn, Attention), given.mask is None and given.edge_index is None
        is_padded = is_dense_mask(given.mask) or (need_weights and has_no_mask)
        if is_padded and tokens.clouds.stated_count is not None and inner and not is_local(inner.neighborhood):
            # Ids alone could not tell of empty clouds at the end.
            given = given._replace(mask=read_mask("mask", given.mask, tokens.clouds, tokens.clouds, inner.num_heads))
        x = tokens.restore(rows, rows)
        out, weights = call_layer(self.attn, x, {**keywords, **given._asdict()}, sharing.current(), need_weights)
        return tokens.rows(out), weights

    def _fused_attention(
        self, plan: fusion.Plan, attn: Heads, x: Tensor, tokens: Tokens, given: Arguments, need_weights: bool
    ) -> tuple[Tensor, Weights | None]:
        modes, (qkv, proj, _) = plan
        context = read_context(tokens, given, attn.num_heads, attn.neighborhood, attn.edge_dim)
        inputs, kept = [(x, tokens, qkv, 3)], self._kept_clouds(tokens)
        return fusion.attention_branch(attn, inputs, proj, context, modes, need_weights, x, kept)
