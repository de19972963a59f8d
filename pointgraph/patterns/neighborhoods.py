"""Rules for who attends to whom that follow from the points' coordinates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointgraph.checks import INDEX_DTYPES, check_count, check_finite, describe
from pointgraph.clouds import Clouds, Layout
from pointgraph.geometry.cluster import check_backend
from pointgraph.geometry.curves import check_order, curve_rows
from pointgraph.geometry.neighbors import Wanted, check_radius, search_graph
from pointgraph.geometry.points import as_points, widest_float
from pointgraph.patterns.base import Pattern
from pointgraph.patterns.graph import Graph, graph_between
from pointgraph.patterns.groups import Groups
from pointgraph.tokens import Tokens, read_tokens


class Neighborhood(ABC):
    """Pass one to a layer as `neighborhood`, or call it on points to prepare a pattern."""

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
        pos, rows = as_points("pos", tokens.coordinates(pos)).detach(), tokens.real_rows()
        if rows is None:
            return pos, tokens.clouds, None
        check_finite("pos", pos)  # While an error can still name the caller's row.
        return pos[rows], tokens.clouds.select(rows), rows


class _GraphNeighborhood(Neighborhood):
    @abstractmethod
    def _wanted(self) -> Wanted: ...

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Graph:
        pos, clouds, rows = self.real_points(tokens, pos)
        edge_index = search_graph(pos, clouds, wanted := self._wanted(), loop=True, name="pos")
        edge_index, cap = (
            edge_index if rows is None else rows[edge_index],
            wanted.cap if wanted.backend == "builtin" else None,
        )
        return graph_between(edge_index, tokens.clouds, tokens.clouds, searched_cap=cap)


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

    def _wanted(self) -> Wanted:
        return Wanted(int(self.k), backend=self.backend)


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

    def _wanted(self) -> Wanted:
        r, cap = check_radius(self.r, self.max_num_neighbors)
        return Wanted(cap, r, backend=self.backend)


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

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Groups:
        pos, clouds, rows = self.real_points(tokens, pos)
        (order,) = curve_rows(pos, *(layout := clouds.layout), curve=self.order)
        ranks = torch.arange(pos.shape[0], device=pos.device) - layout.ptr[clouds.batch[order]]
        opens = (ranks == 0) | (ranks % self.size == (self.size // 2 if self.shift else 0))
        most = pos.shape[0] // self.size + (1 + self.shift) * (layout.ptr.shape[0] - 1)  # Counting would be a wait.
        if rows is not None and tokens.padding is not None:  # Each padding token is a window of its own.
            padding = tokens.padding.nonzero()[:, 0]
            order, opens, most = (
                torch.cat([rows[order], padding]),
                pad(opens, (0, padding.shape[0]), value=True),
                most + padding.shape[0],
            )
        ptr = torch.searchsorted(opens.cumsum(0), torch.arange(1, most + 2, device=pos.device))
        return Groups(tokens.clouds, tokens.clouds, windows=Clouds.from_layout(Layout(ptr, order), order.shape[0]))


@dataclass(frozen=True)
class Global(Neighborhood):
    """Each point attends to its whole cloud, whatever graph the input carries."""

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Groups:
        return Groups(tokens.clouds, tokens.clouds)


torch.serialization.add_safe_globals([KNN, Radius, Window, Global])  # They hold only numbers and names.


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
