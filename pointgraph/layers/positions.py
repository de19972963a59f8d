"""Position encodings for attention, which see only differences between coordinates."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pointgraph.geometry.points import as_points
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.pairs import Pair, both
from pointgraph.inputs.sharing import shared
from pointgraph.kernels import read_modes
from pointgraph.layers import fusion
from pointgraph.layers.resolvers import reset
from pointgraph.ops.attention.multihead import EdgeTerms
from pointgraph.ops.positions import EdgeEnds, distance_features, offset_features, read_edge_shift, rotate, turns
from pointgraph.patterns import Graph
from pointgraph.patterns.masks import read_mask
from pointgraph.runtime.checks import check_count, check_device, check_float_tensor, check_length, describe
from pointgraph.runtime.modes import Modes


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

    def forward(self, query: Tensor, key: Tensor, pos: Tensor | Pair[Tensor]) -> tuple[Tensor, Tensor]:
        """Turn `(N, h, d)` queries and keys by their `(N, D)` coordinates, or by a `(keys', queries')` pair."""
        key_pos, query_pos = read_coordinates(pos)
        for name, heads, points in ("query", query, query_pos), ("key", key, key_pos):
            check_device(name, check_float_tensor(name, heads), points.device)
            if heads.dim() != 3 or heads.shape[2] % 2 or heads.shape != (points.shape[0], *query.shape[1:]):
                raise ValueError(
                    f"`query` and `key` must have shape ({points.shape[0]}, heads, an even size), a row for each of "
                    f"`pos`, got {tuple(query.shape)} and {tuple(key.shape)}"
                )
        (query_table, key_table), modes = self.tables(query, query_pos, key_pos), read_modes(query)
        return rotate(query, query_table, modes), rotate(key.to(query.dtype), key_table, modes)

    def tables(self, like: Tensor, query_pos: Tensor, key_pos: Tensor) -> Pair[Tensor]:
        """The cosines and sines for heads `like` these, at the queries and at the keys."""
        settings = self.length_scale, self.span, like.shape[1], like.shape[2], like.dtype
        table = shared(_rotary_table, query_pos, *settings)
        return table, table if key_pos is query_pos else _rotary_table(key_pos, *settings)

    def extra_repr(self) -> str:
        return f"length_scale={self.length_scale}, span={self.span}"


def _rotary_table(pos: Tensor, length_scale: float, span: float, heads: int, size: int, dtype: torch.dtype) -> Tensor:
    """The cosines and sines at `pos`, for heads of this size and type."""
    dims = pos.shape[1]
    pairs = size // 2 * (heads if size // 2 < dims else 1)  # Tiny heads share the axes out between them.
    last_level = max((pairs - 1) // dims, 1)
    rates = [1 / (length_scale * span ** (pair // dims / last_level)) for pair in range(pairs)]
    return turns(pos, rates, torch.promote_types(dtype, torch.float32)).reshape(pos.shape[0], 2 * pairs // size, size)


class GraphEncoding(nn.Module, ABC):
    """Features of each edge's offset, and two learned matrices that add them to its key and its value."""

    def __init__(self, dim: int, features: int) -> None:
        super().__init__()
        self.key_weight = nn.Parameter(torch.empty(check_count("dim", dim), check_count("features", features)))
        self.value_weight = nn.Parameter(torch.empty(dim, features))

    def reset_parameters(self) -> None:
        """Draw the weights afresh."""
        nn.init.uniform_(self.key_weight, -1, 1)
        nn.init.uniform_(self.value_weight, -1, 1)

    def forward(
        self,
        pos: Tensor | Pair[Tensor],
        graph: Graph | Tensor,
        dtype: torch.dtype | None = None,
        edge_shift: Tensor | None = None,
    ) -> EdgeTerms:
        """The `(E, F)` features of a graph or `edge_index`, then the matrices for keys and for values."""
        points = read_coordinates(pos)
        sources, targets = (Clouds(None, side.shape[0], points[0].device) for side in points)
        ends = edge_ends(read_mask("graph", graph, targets, sources, 1), *points, edge_shift)
        if edge_shift is not None:
            read_edge_shift(edge_shift, ends.graph, points[0].shape[1])
        features = self.features(ends, dtype or self.key_weight.dtype, read_modes(points[0]))
        return EdgeTerms(features, self.key_weight, self.value_weight)

    @abstractmethod
    def features(self, ends: EdgeEnds, dtype: torch.dtype, modes: Modes) -> Tensor:
        """`(E, F)`."""


class RelativeEncoding(GraphEncoding):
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
        super().__init__(dim, 2 * check_count("pos_dim", pos_dim) + 2)
        self.length_scale, self.pos_dim = check_length("length_scale", length_scale), pos_dim
        self.reset_parameters()

    def features(self, ends: EdgeEnds, dtype: torch.dtype, modes: Modes) -> Tensor:
        return shared(offset_features, ends, self.pos_dim, self.length_scale, dtype, modes)

    def extra_repr(self) -> str:
        return f"{self.key_weight.shape[0]}, length_scale={self.length_scale}, pos_dim={self.pos_dim}"


class DistanceEncoding(GraphEncoding):
    """Each edge's length enters its key and its value (`pos_encoding="distance"`), for graphs.

    Outputs are invariant to rotation and reflection. With `u` the length over `length_scale`, the features are
    Gaussians spaced evenly in `u / sqrt(1 + u**2)`, so they cover every length. They are smooth at zero too.

    Args:
        dim: Channels of the layer.
        length_scale: About a typical edge's length, in the units of `pos`. Much longer edges look alike.
        features: Number of Gaussians.

    Example:
        >>> DistanceEncoding(32)(torch.rand(3, 3), torch.tensor([[0, 1], [1, 2]])).features.shape
        torch.Size([2, 8])
    """

    def __init__(self, dim: int, length_scale: float = 1.0, features: int = 8) -> None:
        super().__init__(dim, features)
        self.length_scale = check_length("length_scale", length_scale)
        self.reset_parameters()

    def features(self, ends: EdgeEnds, dtype: torch.dtype, modes: Modes) -> Tensor:
        return shared(distance_features, ends, self.key_weight.shape[1], self.length_scale, dtype)

    def extra_repr(self) -> str:
        return f"{self.key_weight.shape[0]}, length_scale={self.length_scale}, features={self.key_weight.shape[1]}"


class EdgeEncoding(GraphEncoding):
    """Learned features of each edge's offset enter its key and its value, for graphs.

    Args:
        dim: Channels of the layer.
        network: Maps `(E, D)` offsets, `pos[source] - pos[target]`, to `(E, features)`. Keep it narrow: its
            activations are the only memory that grows with the edges.
        features: Columns of its result.

    Example:
        >>> from pointgraph import KNN, Attention
        >>> network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.SiLU())
        >>> layer = Attention(32, 4, neighborhood=KNN(8), pos_encoding=EdgeEncoding(32, network, 8))
    """

    def __init__(self, dim: int, network: Callable[[Tensor], Tensor], features: int) -> None:
        super().__init__(dim, features)
        if not callable(network):
            raise TypeError(f"`network` must be a module or a function, got {describe(network)}")
        self.network = network
        self._reset_matrices()  # The network may have been trained.

    def _reset_matrices(self) -> None:
        bound = self.key_weight.shape[1] ** -0.5
        nn.init.uniform_(self.key_weight, -bound, bound)
        nn.init.uniform_(self.value_weight, -bound, bound)

    def reset_parameters(self) -> None:
        """Initialise the matrices and the network afresh."""
        self._reset_matrices()
        reset(self.network)

    def features(self, ends: EdgeEnds, dtype: torch.dtype, modes: Modes) -> Tensor:
        out = fusion.call(self.network, ends.offsets(self.key_weight.dtype).to(self.key_weight.dtype))
        shape = ends.graph.num_edges, self.key_weight.shape[1]
        if not isinstance(out, Tensor) or out.shape != shape:
            raise ValueError(f"`network` must return (edges, features) = {shape}, got {describe(out)}")
        return out.to(dtype)

    def extra_repr(self) -> str:
        return f"{self.key_weight.shape[0]}, features={self.key_weight.shape[1]}"


Encoding = RotaryEncoding | GraphEncoding

# Checkpoints hold them as hyperparameters.
torch.serialization.add_safe_globals([RotaryEncoding, RelativeEncoding, DistanceEncoding, EdgeEncoding])


def read_coordinates(pos: Tensor | Pair[Tensor]) -> Pair[Tensor]:
    """The sources' and the targets' `(N, D)` coordinates; one object if they were one."""
    given = both("pos", pos)
    sources = as_points("pos", given[0])
    targets = sources if given[1] is given[0] else as_points("pos", given[1])
    check_device("pos", targets, sources.device)
    if sources.shape[1] != targets.shape[1]:
        raise ValueError(f"both sides of `pos` must have as many columns, got {sources.shape[1]}, {targets.shape[1]}")
    return sources, targets


def edge_ends(graph: object, source_pos: Tensor, target_pos: Tensor, edge_shift: Tensor | None) -> EdgeEnds:
    """The edges of `graph` between the sources' and the targets' coordinates."""
    if not isinstance(graph, Graph):
        raise ValueError("this `pos_encoding` needs a graph, KNN or Radius; use 'rope' for clouds and windows")
    return EdgeEnds(graph, source_pos, target_pos, edge_shift)


def named_encoding(name: str, dim: int, edge_length: float = 1.0, reach: float = 1.0) -> Encoding:
    """The encoding called `name`, for edges or neighbourhoods of about these lengths."""
    if name not in ("rope", "relative", "distance"):
        raise ValueError(f"`pos_encoding` must be 'rope', 'relative', 'distance' or a configured module, got {name!r}")
    if name == "rope":
        return RotaryEncoding(reach)
    return RelativeEncoding(dim, edge_length) if name == "relative" else DistanceEncoding(dim, edge_length)


def make_encoding(spec: str | Encoding | None, dim: int, size: int) -> Encoding | None:
    """The module that `pos_encoding` names, checked against the layer's width and head size."""
    spec = named_encoding(spec, dim) if isinstance(spec, str) else spec
    if spec is not None and not isinstance(spec, (RotaryEncoding, GraphEncoding)):
        kinds = "a name, RotaryEncoding, RelativeEncoding, DistanceEncoding or EdgeEncoding"
        raise TypeError(f"`pos_encoding` must be {kinds}, got {describe(spec)}")
    if isinstance(spec, RotaryEncoding) and size % 2:
        raise ValueError(f"rotary positions turn pairs of channels, so the head size must be even, got {size}")
    if isinstance(spec, GraphEncoding) and spec.key_weight.shape[0] != dim:
        raise ValueError(f"`pos_encoding` was built for {spec.key_weight.shape[0]} channels, but `dim` is {dim}")
    return spec
