"""Position encodings for attention, which see only differences between coordinates."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pointgraph.checks import check_count, check_device, check_float_tensor, check_length, describe
from pointgraph.clouds import Clouds
from pointgraph.geometry.points import as_points, check_points
from pointgraph.kernels.operands import precise_dtype
from pointgraph.layers.context import Cache, Context
from pointgraph.layers.fusion import is_stock
from pointgraph.layers.resolvers import inner_module
from pointgraph.modes import is_traced
from pointgraph.ops.attention.multihead import EdgeTerms
from pointgraph.ops.positions import offset_features, rotate, turns
from pointgraph.patterns import Graph, Pattern
from pointgraph.patterns.masks import read_mask


class RotaryEncoding(nn.Module):
    """Rotary positions (`pos_encoding="rope"`), for every pattern and any even head size.

    Each pair of a head's channels turns with one coordinate, so a logit depends on the offset between two points.
    The axes take turns, at wavelengths spaced evenly in the logarithm. Angles are taken in float64.

    Args:
        length_scale: The shortest wavelength, in the units of `pos`. A neighbourhood's width is a good choice.
        span: The longest wavelength divided by the shortest.

    Example:
        >>> from pointgraph import Attention
        >>> layer = Attention(32, 4, pos_encoding=RotaryEncoding(length_scale=0.2))
    """

    def __init__(self, length_scale: float = 1.0, span: float = 16.0) -> None:
        super().__init__()
        self.length_scale, self.span = check_length("length_scale", length_scale), check_length("span", span)

    def reset_parameters(self) -> None:
        """There are none."""

    def forward(self, query: Tensor, key: Tensor, pos: Tensor) -> tuple[Tensor, Tensor]:
        """Turn `(N, h, d)` queries and keys by their points' `(N, D)` coordinates."""
        pos = as_points("pos", pos)
        if query.dim() != 3 or query.shape[2] % 2 or key.shape != query.shape or query.shape[0] != pos.shape[0]:
            raise ValueError(
                f"`query` and `key` must have shape ({pos.shape[0]}, heads, an even size), a row for each of `pos`, "
                f"got {tuple(query.shape)} and {tuple(key.shape)}"
            )
        for name, tensor in ("query", query), ("key", key):
            check_device(name, check_float_tensor(name, tensor), pos.device)
        return rotate(query, table := self._table(pos, query)), rotate(key.to(query.dtype), table)

    def _table(self, pos: Tensor, like: Tensor) -> Tensor:
        (_, heads, size), dims = like.shape, pos.shape[1]
        pairs = size // 2 * (heads if size // 2 < dims else 1)  # Tiny heads share the axes out between them.
        last_level = max((pairs - 1) // dims, 1)
        rates = [1 / (self.length_scale * self.span ** (pair // dims / last_level)) for pair in range(pairs)]
        return turns(pos, rates, precise_dtype(like)).reshape(pos.shape[0], 2 * pairs // size, size)

    def extra_repr(self) -> str:
        return f"length_scale={self.length_scale}, span={self.span}"


class RelativeEncoding(nn.Module):
    """Relative positions (`pos_encoding="relative"`), for graphs: each edge's offset enters its key and its value.

    With `u = (pos[source] - pos[target]) / length_scale`, an edge's features are the unit vector along `(u, 1)` and
    its squares: smooth, bounded, and enough to tell direction, distance and flatness. Two learned matrices map them
    to the key and to the value.

    Args:
        dim: Channels of the layer.
        length_scale: The distance, in the units of `pos`, at which the features change most. A typical edge's length
            is a good choice.
        pos_dim: Most coordinates a point has.

    Example:
        >>> from pointgraph import Attention
        >>> layer = Attention(32, 4, pos_encoding=RelativeEncoding(32, length_scale=0.05))
    """

    def __init__(self, dim: int, length_scale: float = 1.0, pos_dim: int = 3) -> None:
        super().__init__()
        self.length_scale, self.pos_dim = check_length("length_scale", length_scale), check_count("pos_dim", pos_dim)
        self.key_weight = nn.Parameter(torch.empty(check_count("dim", dim), 2 * pos_dim + 2))
        self.value_weight = nn.Parameter(torch.empty(dim, 2 * pos_dim + 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights afresh."""
        nn.init.uniform_(self.key_weight, -1, 1)
        nn.init.uniform_(self.value_weight, -1, 1)

    def forward(self, pos: Tensor, graph: Graph | Tensor, dtype: torch.dtype | None = None) -> EdgeTerms:
        """The `(E, 2 * pos_dim + 2)` features of a graph or `edge_index`, then the matrices for keys and for values."""
        pos = as_points("pos", pos)
        clouds = Clouds(None, pos.shape[0], pos.device)
        features = self._features(pos, read_mask("graph", graph, clouds, clouds, 1), dtype or self.key_weight.dtype)
        return EdgeTerms(features, self.key_weight, self.value_weight)

    def _features(self, pos: Tensor, graph: Pattern, dtype: torch.dtype) -> Tensor:
        if not isinstance(graph, Graph):
            raise ValueError(
                "a relative `pos_encoding` needs a graph, KNN or Radius; use 'rope' for clouds and windows"
            )
        if pos.shape[1] > self.pos_dim:
            raise ValueError(f"`pos` has {pos.shape[1]} columns; use RelativeEncoding(dim, pos_dim={pos.shape[1]})")
        pos = nn.functional.pad(pos, (0, spare)) if (spare := self.pos_dim - pos.shape[1]) else pos
        return offset_features(pos, graph, self.length_scale, dtype)

    def extra_repr(self) -> str:
        return f"{self.key_weight.shape[0]}, length_scale={self.length_scale}, pos_dim={self.pos_dim}"


Encoding = RotaryEncoding | RelativeEncoding
torch.serialization.add_safe_globals([RotaryEncoding, RelativeEncoding])  # Checkpoints hold them as hyperparameters.


def is_rotary(module: nn.Module) -> bool:
    """Whether a layer's `pos_encoding` is, or wraps, a rotary encoding. Any other is called like a relative one."""
    return inner_module(module, RotaryEncoding) is not None


def rotate_heads(module: nn.Module, context: Context, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a rotary encoding within a layer."""
    if not is_stock(module, RotaryEncoding):
        return module(query, key, _coordinates(context))
    settings = "rotary", module.length_scale, module.span, query.shape[1:], query.dtype
    table = _shared(context, settings, lambda: module._table(_coordinates(context), query))
    return rotate(query, table), rotate(key, table)


def relative_terms(module: nn.Module, context: Context, dtype: torch.dtype) -> EdgeTerms:
    """Apply a relative encoding within a layer."""
    if not is_stock(module, RelativeEncoding):
        return EdgeTerms(*module(_coordinates(context), context.pattern, dtype))
    settings = "relative", module.length_scale, module.pos_dim, dtype
    features = _shared(context, settings, lambda: module._features(_coordinates(context), context.pattern, dtype))
    return EdgeTerms(features, module.key_weight, module.value_weight)


def _coordinates(context: Context) -> Tensor:
    if context.pos is None:
        raise ValueError("`pos_encoding` needs coordinates: pass `pos`, or a Data object that has it")
    pos = context.tokens.coordinates(context.pos)
    return as_points("pos", pos) if context.is_searched else check_points("pos", pos, may_wait=False)


def _shared(context: Context, settings: object, work_out: Callable[[], Tensor]) -> Tensor:
    """Once for all the layers of a stack, unless autograd records it: a checkpoint must then repeat it."""
    is_recorded = isinstance(context.pos, Tensor) and context.pos.requires_grad
    if is_recorded or is_traced():
        return work_out()
    context.encodings = context.encodings or Cache()
    return context.encodings.get(settings, work_out)


def make_encoding(spec: str | Encoding | None, dim: int, size: int) -> Encoding | None:
    """The module that `pos_encoding` names, checked against the layer's width and head size."""
    if isinstance(spec, str):
        if spec not in ("rope", "relative"):
            raise ValueError(f"`pos_encoding` must be 'rope', 'relative' or a configured module, got {spec!r}")
        spec = RotaryEncoding() if spec == "rope" else RelativeEncoding(dim)
    if spec is not None and not isinstance(spec, (RotaryEncoding, RelativeEncoding)):
        raise TypeError(f"`pos_encoding` must be a name, RotaryEncoding or RelativeEncoding, got {describe(spec)}")
    if isinstance(spec, RotaryEncoding) and size % 2:
        raise ValueError(f"rotary positions turn pairs of channels, so the head size must be even, got {size}")
    if isinstance(spec, RelativeEncoding) and spec.key_weight.shape[0] != dim:
        raise ValueError(f"`pos_encoding` was built for {spec.key_weight.shape[0]} channels, but `dim` is {dim}")
    return spec
