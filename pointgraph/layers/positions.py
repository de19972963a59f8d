"""Position encodings for attention, which see only differences between coordinates."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pointgraph.checks import check_count, check_length, describe
from pointgraph.geometry.points import check_points
from pointgraph.layers.context import Context
from pointgraph.modes import is_traced
from pointgraph.ops.positions import offset_features, rotate, turns
from pointgraph.patterns import Graph


def _derived(context: Context, key: Any, derive: Callable[[Tensor], Tensor]) -> Tensor:
    """`derive(pos)`, worked out once for all the layers of a stack that agree on `key`."""
    for known, value in context.encodings:
        if known == key:
            return value
    if context.pos is None:
        raise ValueError("`pos_encoding` needs coordinates: pass `pos`, or a Data object that has it")
    value = derive(check_points("pos", context.tokens.coordinates(context.pos), may_wait=False))
    if not context.pos.requires_grad and not is_traced():  # Checkpointing must record the same operations twice.
        context.encodings.append((key, value))
    return value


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

    def forward(self, query: Tensor, key: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        _, heads, size = query.shape
        dtype = torch.promote_types(query.dtype, torch.float32)

        def derive(pos: Tensor) -> Tensor:
            dims = pos.shape[1]
            pairs = size // 2 * (heads if size // 2 < dims else 1)  # Tiny heads share the axes out between them.
            last_level = max((pairs - 1) // dims, 1)
            wavelengths = [self.length_scale * self.span ** (pair // dims / last_level) for pair in range(pairs)]
            rates = [
                [2 * math.pi / length * (pair % dims == axis) for pair, length in enumerate(wavelengths)]
                for axis in range(dims)
            ]
            return turns(pos, rates, dtype).reshape(pos.shape[0], 2 * pairs // size, size)

        table = _derived(context, ("rotary", self.length_scale, self.span, heads, size, dtype), derive)
        return rotate(query, table), rotate(key, table)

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

    def forward(self, context: Context, dtype: torch.dtype) -> Tensor:
        graph = context.pattern
        if not isinstance(graph, Graph):
            raise ValueError(
                "a relative `pos_encoding` needs a graph, KNN or Radius; use 'rope' for clouds and windows"
            )

        def derive(pos: Tensor) -> Tensor:
            if pos.shape[1] > self.pos_dim:
                raise ValueError(f"`pos` has {pos.shape[1]} columns; use RelativeEncoding(dim, pos_dim={pos.shape[1]})")
            return offset_features(
                nn.functional.pad(pos, (0, self.pos_dim - pos.shape[1])), graph, self.length_scale, dtype
            )

        return _derived(context, ("relative", self.length_scale, self.pos_dim, dtype), derive)

    def extra_repr(self) -> str:
        return f"{self.key_weight.shape[0]}, length_scale={self.length_scale}, pos_dim={self.pos_dim}"


Encoding = RotaryEncoding | RelativeEncoding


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
