"""Attention from one set of points onto another."""

from typing import TypeAlias

from torch import Tensor, nn

from pointgraph.inputs import sharing
from pointgraph.inputs.pairs import Pair, both, padding_pair
from pointgraph.inputs.tokens import Input, Points, Tokens, attribute, read_tokens
from pointgraph.layers import fusion
from pointgraph.layers.attention import Heads
from pointgraph.layers.branches import Branches
from pointgraph.layers.calls import call_layer
from pointgraph.layers.context import Arguments, Context, read_context
from pointgraph.layers.norms import apply_norm
from pointgraph.layers.positions import Encoding
from pointgraph.layers.resolvers import Options, Spec, make_norm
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
        given, need_weights = Arguments(mask, edge_index, edge_attr, None, bias, edge_shift), return_attention_weights
        source, target = sides = _sides(x)
        sources, targets = _read_tokens(sides, (self.source_dim, self.dim), batch, key_padding_mask, given, self.proj)
        context = self._read_context(sides, (sources, targets), pos, given)
        source_rows, rows = sources.rows(source), targets.rows(target)

        parts = fusion.Parts(self.q), fusion.Parts(self.kv), fusion.Parts(self.proj, dropout=self.proj_drop)
        if plan := fusion.plan_for(rows, *parts, skipped=(self.attn_drop, self.pos_encoding)):
            modes, (q, kv, proj) = plan
            inputs = (rows, targets, q, 1), (source_rows, sources, kv, 2)
            rows, weights = fusion.attention_branch(self, inputs, proj, context, modes, need_weights)
        else:
            key, value = self.kv(source_rows).chunk(2, dim=1)
            rows, weights = self._attend_plainly(self.q(rows), key, value, context, need_weights)
            rows = self.proj_drop(self.proj(rows))
        return (targets.restore(rows, target), weights) if need_weights else targets.restore(rows, target)

    def _read_context(self, x: Pair[Points], tokens: Pair[Tokens], pos: Sides, given: Arguments) -> Context:
        source_pos, target_pos = both("pos", pos)
        sources = tokens[0], attribute(x[0], "pos", source_pos)
        given = given._replace(pos=attribute(x[1], "pos", target_pos))
        return read_context(tokens[1], given, self.num_heads, self.neighborhood, self.edge_dim, sources=sources)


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
        given, need_weights = Arguments(mask, edge_index, edge_attr, None, bias, edge_shift), return_attention_weights
        source, target = sides = _sides(x)
        attn = self.attn if type(self.attn) is CrossAttention else None
        channels, like = (self.source_dim, self.dim), None if attn is None else attn.proj
        sources, targets = tokens = _read_tokens(sides, channels, batch, key_padding_mask, given, like)
        source_rows, rows = sources.rows(source), targets.rows(target)

        parts = () if attn is None else (fusion.Parts(attn.q, self.norm1), fusion.Parts(attn.kv, self.norm_source))
        if attn is not None and (plan := self._plan(rows, attn, *parts)):
            (modes, (q, kv, proj, mlp)), context = plan, attn._read_context(sides, tokens, pos, given)
            inputs, kept = ((rows, targets, q, 1), (source_rows, sources, kv, 2)), self._kept_clouds(targets)
            rows, weights = fusion.attention_branch(attn, inputs, proj, context, modes, need_weights, rows, kept)
            rows = fusion.mlp_branch(rows, targets, mlp, modes, rows, self._kept_clouds(targets))
        else:
            normed = (
                sources.restore(apply_norm(self.norm_source, source_rows, sources), source),
                targets.restore(apply_norm(self.norm1, rows, targets), target),
            )
            keywords = {**given._asdict(), "batch": batch, "pos": pos, "key_padding_mask": key_padding_mask}
            attended, weights = call_layer(self.attn, normed, keywords, sharing.current(), need_weights)
            rows = rows + self._drop_path(targets.rows(attended), targets, self.ls1)
            rows = rows + self._drop_path(self.mlp(apply_norm(self.norm2, rows, targets)), targets, self.ls2)
        return (targets.restore(rows, target), weights) if need_weights else targets.restore(rows, target)


def _sides(x: tuple[Points, Input]) -> tuple[Points, Input]:
    return both("x", x)  # type: ignore[arg-type]


def _read_tokens(
    x: Pair[Points], channels: Pair[int], batch: Sides, padding: Sides, given: Arguments, like: nn.Module | None
) -> Pair[Tokens]:
    batches, paddings = both("batch", batch), padding_pair(padding)
    pattern = given.edge_index if given.mask is None else given.mask
    clouds = (pattern.key_clouds, pattern.query_clouds) if isinstance(pattern, Pattern) else (None, None)

    def read(side: int) -> Tokens:
        names = f"x[{side}]", f"batch[{side}]", "key_padding_mask"
        return read_tokens(
            x[side], channels[side], batches[side], paddings[side], names=names, like=like, prepared=clouds[side]
        )

    return read(0), read(1)
