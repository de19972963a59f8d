"""The ViT-style block."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from pointgraph.inputs.tokens import Input, Points, attribute, read_tokens
from pointgraph.layers import fusion
from pointgraph.layers.attention import Attention
from pointgraph.layers.branches import Branches
from pointgraph.layers.calls import Call, call_layer, for_called_attention
from pointgraph.layers.context import Arguments, Cache, Context, Needs, read_context, sort_masks
from pointgraph.layers.message_passing import ConvSignature, read_signature, run_conv
from pointgraph.layers.norms import row_norm
from pointgraph.layers.positions import Encoding
from pointgraph.layers.resolvers import Options, Spec, inner_module, make_norm
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.projection import NO_RESIDUAL
from pointgraph.patterns import Neighborhood, Pattern
from pointgraph.patterns.masks import Mask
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
        self._add_mlp(mlp_ratio, gated, dropout, act, act_kwargs)
        self._add_scales(layer_scale)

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
        _cache: Cache | None = None,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the block. The arguments and the result are those of `Attention`. Only stacks pass `_cache`."""
        arguments = Arguments(mask, edge_index, edge_attr, pos, bias, edge_shift)
        is_stock, scale = fusion.is_stock(self.attn, Attention), self.ls1
        context = self._read(x, batch, key_padding_mask, arguments, is_stock, _cache or Cache())
        tokens = context.tokens
        rows = tokens.rows(x)

        if self.conv is not None and self._conv_signature is not None and self.norm0 is not None:
            message = run_conv(self.conv, self._conv_signature, row_norm(self.norm0, tokens)(rows), context)
            rows = self._residual(rows, tokens).add(message)

        # x += attn(norm1(x))
        norm, residual = row_norm(self.norm1, tokens), self._residual(rows, tokens)
        fused = residual if is_stock and scale is None else NO_RESIDUAL
        if is_stock:
            rows, weights = self.attn.attend(rows, context, return_attention_weights, norm, fused)
        else:
            given = for_called_attention(x, arguments, self._needs(), context, return_attention_weights)
            keywords = {"batch": attribute(x, "batch", batch), "key_padding_mask": key_padding_mask, **given._asdict()}
            out, weights = call_layer(self.attn, tokens.restore(norm(rows), rows), keywords, return_attention_weights)
            rows = tokens.rows(out)
        if fused is not residual:
            rows = residual.add(rows if scale is None else scale(rows))

        # x += mlp(norm2(x))
        rows = self._feed_forward(rows, self.norm2, tokens)
        return (tokens.restore(rows, x), weights) if return_attention_weights else tokens.restore(rows, x)

    if TYPE_CHECKING:
        __call__: Call[Weights]

    def __setattr__(self, name: str, value: object) -> None:
        if name == "conv":
            if value is not None and self.norm0 is None:
                raise ValueError("this block has no norm for a `conv`; pass `conv=` when you build it")
            self._conv_signature = None if value is None else read_signature(value)
        super().__setattr__(name, value)  # type: ignore[arg-type]

    @property
    def neighborhood(self) -> Neighborhood | None:
        """The attention's neighbourhood."""
        return self._needs().neighborhood

    @neighborhood.setter
    def neighborhood(self, neighborhood: Neighborhood | None) -> None:
        (inner_module(self.attn, Attention) or self.attn).neighborhood = neighborhood

    def _needs(self) -> Needs:
        attn, conv = inner_module(self.attn, Attention), self._conv_signature
        own = (1, None, None) if attn is None else (attn.num_heads, attn.neighborhood, attn.edge_dim)
        if conv is None:
            return Needs(*own)
        return Needs(*own, has_conv=True, conv_takes_edge_attr=conv.edge_attr is not None)

    def _read(
        self,
        x: Points,
        batch: Tensor | None,
        padding: Tensor | None,
        arguments: Arguments,
        is_stock: bool,
        cache: Cache,
    ) -> Context:
        needs = self._needs()

        def read() -> Context:
            tokens = read_tokens(x, self.dim, batch, padding, like=self.attn.proj if is_stock else None)
            if is_stock or needs.has_conv or needs.edge_dim is not None:
                return read_context(x, tokens, arguments, needs)
            # An attention that is called reads its own pattern. The block needs only the clouds.
            mask = sort_masks(arguments.mask, arguments.edge_index, "mask")[0]
            return read_context(None, tokens, Arguments(mask if isinstance(mask, Pattern) else None), Needs(1))

        context = cache.get((needs, is_stock), read)
        context.trusts_pos = cache.trusts_pos
        return context
