"""Attention from one set of points onto another."""

from typing import TypeAlias, cast

from torch import Tensor, nn

from pointgraph.inputs.pairs import Pair, both, padding_pair
from pointgraph.inputs.tokens import Input, Points
from pointgraph.layers import fusion
from pointgraph.layers.attention import Heads
from pointgraph.layers.branches import Branches
from pointgraph.layers.calls import call_layer
from pointgraph.layers.context import Arguments, Context
from pointgraph.layers.positions import Encoding
from pointgraph.layers.resolvers import Options, Part, Spec, make_norm
from pointgraph.ops.attention.multihead import Weights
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
        given = Arguments(mask, batch, edge_index, edge_attr, pos, key_padding_mask, bias, edge_shift)  # type: ignore[arg-type]
        context, sources = _read(x, given, (self.source_dim, self.dim), return_attention_weights, self.proj)
        context.read_pattern(self.num_heads, self.neighborhood, self.edge_dim)

        if plan := fusion.plan_for(self, context.rows):
            return context.result(*fusion.attention_branch(self.attend, [context.rows, sources.rows], plan, context))
        key, value = self.kv(sources.rows).chunk(2, dim=1)
        out, weights = self.attend(self.q(context.rows), key, value, context)
        return context.result(self.proj_drop(self.proj(out)), weights)

    def _fused_parts(self, norms: Pair[Part | None] = (None, None), scale: Part | None = None) -> list[fusion.Parts]:
        return [fusion.Parts(self.q, norms[1]), fusion.Parts(self.kv, norms[0], pieces=2), self._output_parts(scale)]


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
        self._add_mlp(mlp_ratio, gated, dropout, act, act_kwargs, layer_scale)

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
        given = Arguments(mask, batch, edge_index, edge_attr, pos, key_padding_mask, bias, edge_shift)  # type: ignore[arg-type]
        channels, like = (self.source_dim, self.dim), self._like(CrossAttention)
        context, sources = _read(x, given, channels, return_attention_weights, like)
        rows = context.rows

        if plan := fusion.plan_for(self, rows):
            rows, weights = self._fused_attention(plan, rows, context)
            return context.result(self._fused_mlp(plan, rows, context, residual=rows), weights)
        source = sources.tokens.restore(sources.norm(self.norm_source, sources.rows), sources.input)
        target = context.tokens.restore(context.norm(self.norm1, rows), context.input)
        attended, weights = call_layer(self.attn, (source, target), given._asdict(), return_attention_weights)
        rows = rows + self._drop_path(context.tokens.rows(attended), context, self.ls1)
        rows = rows + self._drop_path(self.mlp(context.norm(self.norm2, rows)), context, self.ls2)
        return context.result(rows, weights)

    def _fused_parts(self) -> list[fusion.Parts]:
        attn, norms = self.attn, (self.norm_source, self.norm1)
        return self._with_mlp(attn._fused_parts(norms, self.ls1)) if type(attn) is CrossAttention else []


def _read(
    x: tuple[Points, Input], given: Arguments, channels: Pair[int], need_weights: bool, like: nn.Module | None
) -> tuple[Context[Input], Context]:
    """The targets' context, and the sources'."""
    pattern = given.edge_index if given.mask is None else given.mask
    prepared = (pattern.key_clouds, pattern.query_clouds) if isinstance(pattern, Pattern) else (None, None)
    batch, pos, padding = both("batch", given.batch), both("pos", given.pos), padding_pair(given.key_padding_mask)
    contexts: list[Context] = []
    for side, points in enumerate(cast("Pair[Points]", both("x", x))):
        names = f"x[{side}]", f"batch[{side}]", "key_padding_mask"
        own = given._replace(batch=batch[side], pos=pos[side], key_padding_mask=padding[side])
        contexts.append(Context(points, own, channels[side], False, names=names, like=like, prepared=prepared[side]))
    return contexts[1].onto(contexts[0], need_weights), contexts[0]
