"""Rules for who attends to whom that follow from the points' coordinates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pointgraph.checks import INDEX_DTYPES, check_count, describe
from pointgraph.clouds import Clouds, Layout
from pointgraph.geometry.cluster import check_backend
from pointgraph.geometry.curves import check_order, curve_order
from pointgraph.geometry.neighbors import check_radius, knn_graph, radius_graph
from pointgraph.geometry.points import check_points, widest_float
from pointgraph.patterns.base import Pattern
from pointgraph.patterns.graph import Graph, graph_between
from pointgraph.patterns.groups import Groups
from pointgraph.tokens import Tokens, read_tokens


class Neighborhood(ABC):
    """Pass one to a layer as `neighborhood`, or call it on points to prepare a pattern."""

    @torch.compiler.disable
    def __call__(self, pos: Tensor, batch: Tensor | None = None, *, key_padding_mask: Tensor | None = None) -> Pattern:
        """Prepare the pattern for `(N, D)` points with their `batch`, or for dense `(B, N, D)` ones."""
        if not isinstance(pos, Tensor):
            raise TypeError(f"`pos` must be a tensor of coordinates, got {describe(pos)}")
        pos = pos.to(widest_float(pos.device)) if pos.dtype in INDEX_DTYPES else pos
        tokens = read_tokens(pos, None, batch, key_padding_mask, names=("pos", "batch", "key_padding_mask"))
        tokens.clouds.check(may_wait=True)
        return self.prepare(replace(tokens, clouds=tokens.clouds.copy_to(pos.device)), pos)

    @abstractmethod
    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Pattern:
        """The pattern for `tokens` at `pos`."""

    def real_points(self, tokens: Tokens, pos: Tensor | None) -> tuple[Tensor, Clouds, Tensor | None]:
        """The coordinates, clouds and rows of the tokens that are not padding."""
        if pos is None:
            raise ValueError(
                f"the neighborhood {self} needs coordinates: pass `pos` (in an encoder layer, a Data object with "
                "`pos`), or pass a prepared pattern as the mask"
            )
        pos, rows = check_points("pos", tokens.coordinates(pos)), tokens.real_rows()
        return (pos, tokens.clouds, None) if rows is None else (pos[rows], tokens.clouds.select(rows), rows)


class _GraphNeighborhood(Neighborhood):
    @abstractmethod
    def _edges(self, pos: Tensor, batch: Tensor | None) -> Tensor: ...

    @torch.compiler.disable
    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Graph:
        pos, clouds, rows = self.real_points(tokens, pos)
        edge_index = self._edges(pos, None if clouds.is_single else clouds.batch)
        return graph_between(edge_index if rows is None else rows[edge_index], tokens.clouds, tokens.clouds)


@dataclass(frozen=True)
class KNN(_GraphNeighborhood):
    """Each point attends to its `k` nearest, itself among them.

    Args:
        k: Number of neighbours.
        backend: `"builtin"` or `"torch_cluster"`.

    Example:
        >>> KNN(4)(torch.rand(10, 3))
        Graph(sources=10, targets=10, edges=40)
    """

    k: int
    backend: str = "builtin"

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_backend(self.backend)

    def _edges(self, pos: Tensor, batch: Tensor | None) -> Tensor:
        return knn_graph(pos, self.k, batch, loop=True, backend=self.backend)


@dataclass(frozen=True)
class Radius(_GraphNeighborhood):
    """Each point attends to the nearest points closer than `r`, itself among them.

    Args:
        r: The radius.
        max_num_neighbors: Most points attended to. `None` lifts the cap.
        backend: `"builtin"` or `"torch_cluster"`.
    """

    r: float
    max_num_neighbors: int | None = 32
    backend: str = "builtin"

    def __post_init__(self) -> None:
        check_radius(self.r, self.max_num_neighbors)
        check_backend(self.backend)

    def _edges(self, pos: Tensor, batch: Tensor | None) -> Tensor:
        return radius_graph(pos, self.r, batch, True, self.max_num_neighbors, backend=self.backend)


@dataclass(frozen=True)
class Window(Neighborhood):
    """Each point attends to its run of at most `size` points along a curve through its own cloud.

    Args:
        size: Points in a full window.
        order: The curve: `"hilbert"`, `"z"`, `"hilbert-trans"` or `"z-trans"`.
        shift: Move the cuts by half a window.

    Example:
        >>> Window(4)(torch.rand(10, 3))
        Groups(queries=10, keys=10, groups=3)
    """

    size: int
    order: str = "hilbert"
    shift: bool = False

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_order(self.order)

    @torch.compiler.disable
    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Groups:
        pos, clouds, rows = self.real_points(tokens, pos)
        order = curve_order(pos, None if clouds.is_single else clouds.batch, self.order)
        ranks = torch.arange(len(pos), device=pos.device) - clouds.layout.ptr[clouds.batch[order]]
        opens = (ranks == 0) | (ranks % self.size == (self.size // 2 if self.shift else 0))
        if rows is not None and tokens.padding is not None:  # Each padding token is a window of its own.
            order = torch.cat([rows[order], tokens.padding.nonzero()[:, 0]])
        ptr = torch.cat([opens, opens.new_ones(len(order) - len(opens) + 1)]).nonzero()[:, 0]
        return Groups(tokens.clouds, tokens.clouds, windows=Clouds.from_layout(Layout(ptr, order), len(order)))


@dataclass(frozen=True)
class Global(Neighborhood):
    """Each point attends to its whole cloud, whatever graph the input carries."""

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Groups:
        return Groups(tokens.clouds, tokens.clouds)


def check_neighborhood(neighborhood: object) -> Neighborhood | None:
    """Return `neighborhood`, which must be one or `None`."""
    if neighborhood is not None and not isinstance(neighborhood, Neighborhood):
        raise TypeError(
            f"`neighborhood` must be KNN(k), Radius(r), Window(size), Global() or None, got {describe(neighborhood)}"
        )
    return neighborhood


def is_local(neighborhood: Neighborhood | None) -> bool:
    """Whether the neighbourhood picks points out of a cloud."""
    return neighborhood is not None and not isinstance(neighborhood, Global)
