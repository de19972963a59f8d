"""Attention from one set of points onto another."""

from typing import TypeAlias

from torch import Tensor, nn

from pointgraph.inputs.pairs import Pair, both, padding_pair
from pointgraph.inputs.tokens import Input, Points, Tokens, attribute, read_tokens
from pointgraph.layers import fusion
from pointgraph.layers.attention import Heads
from pointgraph.layers.branches import Branches
from pointgraph.layers.calls import call_layer
from pointgraph.layers.context import Arguments, Context, Needs, read_cross_context, sort_masks
from pointgraph.layers.norms import row_norm
from pointgraph.layers.positions import Encoding
from pointgraph.layers.resolvers import Options, Spec, inner_module, make_norm
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.projection import NO_RESIDUAL, Residual
from pointgraph.patterns import Neighborhood, Pattern
from pointgraph.patterns.masks import Mask
from pointgraph.runtime.checks import check_count, check_probability

Sides: TypeAlias = Tensor | Pair[Tensor | None] | None


class CrossAttention(Heads):
    """Targets attend to sources, and never to each other. Arguments not listed are those of `Attention`.

    Args:
        dim: Channels of the targets and of the result.
        source_dim: Channels of the sources. The default is `dim`.
        neighborhood: `KNN`, `Radius` or `Global`: the sources that each target attends to. Without one, the mask
            decides, or else the whole cloud. A `Data` object's own graph is ignored.

    Shape:
        A `(source, target)` pair, each `(B, N, C)`, `(N, C)` or `Data`. The result has the target's form.

    Example:
        >>> from pointgraph import KNN
        >>> layer = CrossAttention(32, 4, source_dim=5, neighborhood=KNN(8))
        >>> layer((torch.randn(100, 5), torch.randn(7, 32)), pos=(torch.rand(100, 3), torch.rand(7, 3))).shape
        torch.Size([7, 32])
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        *,
        source_dim: int | None = None,
        qkv_bias: bool = False,
        qk_scale: float | None = None,
        attn_dropout: float = 0.0,
        proj_dropout: float = 0.0,
        neighborhood: Neighborhood | None = None,
        pos_encoding: str | Encoding | None = None,
        edge_dim: int | None = None,
        qk_norm: bool = False,
    ) -> None:
        super().__init__(dim, num_heads, qk_scale, neighborhood, edge_dim)
        self.source_dim = dim if source_dim is None else check_count("source_dim", source_dim)
        self.q = nn.Linear(dim, dim, bias=qkv_bias)
        self.kv = nn.Linear(self.source_dim, 2 * dim, bias=qkv_bias)
        self._add_parts(attn_dropout, proj_dropout, pos_encoding, qk_norm)

    def forward(
        self,
        x: tuple[Points, Input],
        mask: Mask = None,
        batch: Sides = None,
        *,
        edge_index: Mask = None,
        edge_attr: Tensor | None = None,
        pos: Sides = None,
        key_padding_mask: Sides = None,
        bias: Tensor | None = None,
        edge_shift: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the layer. Arguments not listed are those of `Attention`. As in PyG, one value serves as a pair.

        Args:
            x: `(source, target)`.
            mask: A float or bool tensor that broadcasts to `(B, h, T, S)`, an `edge_index` with the sources in row 0,
                or a prepared pattern.
            batch: `(source_batch, target_batch)`, with `None` for a side that is dense or `Data`.
            pos: `(source_pos, target_pos)`, with `None` for a side that is `Data`.
            key_padding_mask: The sources' mask, or `(source_mask, target_mask)`.

        Returns:
            The new targets in the form that they came in, or `(targets, weights)`.
        """
        source, target = sides = _sides(x)
        tokens = _read_tokens(sides, (self.source_dim, self.dim), batch, key_padding_mask, self.proj)
        arguments = Arguments(mask, edge_index, edge_attr, None, bias, edge_shift)
        needs = Needs(self.num_heads, self.neighborhood, self.edge_dim)
        context = read_cross_context(*tokens, _positions(sides, pos), arguments, needs)
        rows = context.keys.rows(source), context.tokens.rows(target)
        out, weights = self.attend(rows, context, return_attention_weights)
        restored = context.tokens.restore(out, target)
        return (restored, weights) if return_attention_weights else restored

    def attend(
        self,
        rows: Pair[Tensor],
        context: Context,
        need_weights: bool,
        norms: Pair[fusion.Part | None] = (None, None),
        residual: Residual = NO_RESIDUAL,
    ) -> tuple[Tensor, Weights | None]:
        """`residual.add(attention(norms(rows)))`. A block passes its own parts, to have them fused."""
        key, value = fusion.project(rows[0], self.kv, norm=norms[0], pieces=2)
        (query,) = fusion.project(rows[1], self.q, norm=norms[1])
        return self._mix(query, key, value, context, need_weights, residual)


class CrossAttentionBlock(Branches):
    """`target += attn(norm_source(source), norm1(target))`, then `target += mlp(norm2(target))`.

    The arguments are those of `CrossAttention` and of `TransformerBlock`. A target's result does not depend on the
    other targets, unless `norm` pools over points.

    Shape:
        A `(source, target)` pair, each `(B, N, C)`, `(N, C)` or `Data`. The result has the target's form.

    Example:
        >>> block, latents = CrossAttentionBlock(32, 4, source_dim=5), torch.randn(2, 16, 32)
        >>> block((torch.randn(100, 5), latents), batch=(torch.arange(100) % 2, None)).shape
        torch.Size([2, 16, 32])
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        source_dim: int | None = None,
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
        neighborhood: Neighborhood | None = None,
        pos_encoding: str | Encoding | None = None,
        edge_dim: int | None = None,
        qk_norm: bool = False,
        layer_scale: float | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__(dim, drop_path)
        self.source_dim = dim if source_dim is None else check_count("source_dim", source_dim)
        self.norm_source = make_norm(norm, self.source_dim, norm_kwargs)
        self.norm1 = make_norm(norm, dim, norm_kwargs)
        self.attn = CrossAttention(
            dim,
            num_heads,
            source_dim=source_dim,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            attn_dropout=attn_dropout,
            proj_dropout=check_probability("dropout", dropout),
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
        x: tuple[Points, Input],
        mask: Mask = None,
        batch: Sides = None,
        *,
        edge_index: Mask = None,
        edge_attr: Tensor | None = None,
        pos: Sides = None,
        key_padding_mask: Sides = None,
        bias: Tensor | None = None,
        edge_shift: Tensor | None = None,
        return_attention_weights: bool = False,
    ) -> Input | tuple[Input, Weights | None]:
        """Apply the block. The arguments and the result are those of `CrossAttention`."""
        attn, scale, is_stock = self.attn, self.ls1, fusion.is_stock(self.attn, CrossAttention)
        source, target = sides = _sides(x)
        like = attn.proj if is_stock else None
        tokens = _read_tokens(sides, (self.source_dim, self.dim), batch, key_padding_mask, like)
        arguments = Arguments(mask, edge_index, edge_attr, None, bias, edge_shift)
        if is_stock:
            needs = Needs(attn.num_heads, attn.neighborhood, attn.edge_dim)
            context = read_cross_context(*tokens, _positions(sides, pos), arguments, needs)
        else:  # An attention that is called reads its own pattern. The block needs only the clouds.
            given = sort_masks(mask, edge_index, "mask")[0]
            prepared = Arguments(given if isinstance(given, Pattern) else None)
            context = read_cross_context(*tokens, (None, None), prepared, Needs(1))
        sources, targets = context.keys, context.tokens
        rows = sources.rows(source), targets.rows(target)

        # target += attn(norm_source(source), norm1(target))
        norms = row_norm(self.norm_source, sources), row_norm(self.norm1, targets)
        residual = self._residual(rows[1], targets)
        fused = residual if is_stock and scale is None else NO_RESIDUAL
        if is_stock:
            out, weights = attn.attend(rows, context, return_attention_weights, norms, fused)
        else:
            normed = sources.restore(norms[0](rows[0]), source), targets.restore(norms[1](rows[1]), target)
            keywords = {**arguments._asdict(), "batch": batch, "pos": pos, "key_padding_mask": key_padding_mask}
            called, weights = call_layer(attn, normed, keywords, return_attention_weights)
            out = targets.rows(called)
        if fused is not residual:
            out = residual.add(out if scale is None else scale(out))

        restored = targets.restore(self._feed_forward(out, self.norm2, targets), target)
        return (restored, weights) if return_attention_weights else restored

    @property
    def neighborhood(self) -> Neighborhood | None:
        """The attention's neighbourhood."""
        return (inner_module(self.attn, CrossAttention) or self.attn).neighborhood

    @neighborhood.setter
    def neighborhood(self, neighborhood: Neighborhood | None) -> None:
        (inner_module(self.attn, CrossAttention) or self.attn).neighborhood = neighborhood


def _sides(x: tuple[Points, Input]) -> tuple[Points, Input]:
    return both("x", x)  # type: ignore[arg-type]


def _read_tokens(
    x: Pair[Points], channels: Pair[int], batch: Sides, padding: Sides, like: nn.Module | None
) -> Pair[Tokens]:
    batches, paddings = both("batch", batch), padding_pair(padding)

    def read(side: int) -> Tokens:
        names = f"x[{side}]", f"batch[{side}]", "key_padding_mask"
        return read_tokens(x[side], channels[side], batches[side], paddings[side], names=names, like=like)

    return read(0), read(1)


def _positions(x: Pair[Points], pos: Sides) -> Pair[Tensor | None]:
    source_pos, target_pos = both("pos", pos)
    return attribute(x[0], "pos", source_pos), attribute(x[1], "pos", target_pos)
