"""Rules for who attends to whom that follow from the points' coordinates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.geometry.cluster import check_backend
from pointgraph.geometry.curves import check_order, curve_rows
from pointgraph.geometry.neighbors import Wanted, check_radius, search_edges, search_graph
from pointgraph.geometry.points import as_points, widest_float
from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.inputs.pairs import Pair, both, is_pair, match_clouds, padding_pair
from pointgraph.inputs.tokens import Tokens, read_tokens
from pointgraph.patterns.base import Pattern
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.graph import Graph, graph_between
from pointgraph.patterns.groups import Groups, check_ids, groups_between, layout_by_id
from pointgraph.runtime.checks import INDEX_DTYPES, check_count, check_device, check_finite, check_length, describe
from pointgraph.runtime.devices import outside_inference_mode
from pointgraph.runtime.fingerprint import Keyed


class RealPoints(NamedTuple):
    """The tokens that are not padding."""

    pos: Tensor
    clouds: Clouds
    rows: Tensor | None
    """Their rows among all tokens, if there is a key padding mask."""

    def among_all(self, index: Tensor) -> Tensor:
        """An `index` of these points as one of all tokens."""
        return index if self.rows is None else self.rows[index]


class Neighborhood(Keyed):
    """Pass one to a layer as `neighborhood`, or call it on points to prepare a pattern.

    To make your own, subclass it as a frozen dataclass, and define `edges` or `groups`. Neither sees padding, and
    what they return is checked.

    Example:
        >>> class Slabs(Neighborhood):
        ...     def groups(self, pos, batch):
        ...         return pos[:, 0].floor().long()
        >>> Slabs()(torch.tensor([[0.1], [2.5], [0.7]]))
        Groups(queries=3, keys=3, groups=2)
    """

    @outside_inference_mode
    def __call__(
        self,
        pos: Tensor | Pair[Tensor],
        batch: Tensor | Pair[Tensor | None] | None = None,
        *,
        key_padding_mask: Tensor | Pair[Tensor | None] | None = None,
    ) -> Pattern:
        """Prepare the pattern for `(N, D)` points with their `batch`, for dense `(B, N, D)` ones, or for pairs."""
        if not is_pair(pos):
            return self.prepare(*_read_side(pos, batch, key_padding_mask))
        sides = zip(both("pos", pos), both("batch", batch), padding_pair(key_padding_mask), strict=True)
        (sources, source_pos), (targets, target_pos) = (_read_side(*side) for side in sides)
        return self.prepare_between(*match_clouds(sources, targets), source_pos, target_pos)

    def edges(self, source_pos: Tensor, target_pos: Tensor, source_batch: Tensor, target_batch: Tensor) -> Tensor:
        """The `edge_index`: targets, in row 1, attend to sources. In self-attention both are the same tensors."""
        raise ValueError(f"the neighborhood {self} defines no `edges`, which it needs here; use KNN, Radius or Global")

    def groups(self, pos: Tensor, batch: Tensor) -> Tensor | None:
        """An integer for each point. Those of one cloud that share it attend to each other."""
        return None

    @property
    def makes_graph(self) -> bool:
        """Whether its patterns are graphs."""
        return type(self).edges is not Neighborhood.edges

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Pattern:
        """The pattern for `tokens` at `pos`."""
        real = self.real_points(tokens, pos)
        check_finite("pos", real.pos)
        if (ids := self.groups(real.pos, real.clouds.batch)) is None:
            return self._graph(tokens, tokens, real, real)
        check_device("groups", check_ids("groups", ids), real.pos.device)
        if ids.shape[0] != real.pos.shape[0]:
            raise ValueError(f"`groups` must return an id for each of {len(real.pos)} points, got {describe(ids)}")
        return _windows(tokens, real, layout_by_id(ids, real.clouds))

    def prepare_between(
        self, sources: Tokens, targets: Tokens, source_pos: Tensor | None, target_pos: Tensor | None
    ) -> Pattern:
        """The pattern along which `targets` attend to `sources`, which hold as many clouds."""
        real = self.real_points(sources, source_pos), self.real_points(targets, target_pos)
        if len(columns := {side.pos.shape[1] for side in real}) > 1:
            raise ValueError(f"both sides of `pos` must have the same number of columns, got {sorted(columns)}")
        for side in real:
            check_finite("pos", side.pos)
        return self._graph(sources, targets, *real)

    def real_points(self, tokens: Tokens, pos: Tensor | None) -> RealPoints:
        """The coordinates, clouds and rows of the tokens that are not padding."""
        if pos is None:
            raise ValueError(
                f"the neighborhood {self} needs coordinates: pass `pos` (in an encoder layer, a Data object with "
                "`pos`), or pass a prepared pattern as the mask"
            )
        pos, rows = as_points("pos", tokens.coordinates(pos)).detach(), tokens.real_rows()
        if rows is None:
            return RealPoints(pos, tokens.clouds, None)
        check_finite("pos", pos)  # While an error can still name the caller's row.
        return RealPoints(pos[rows], tokens.clouds.select(rows), rows)

    def _graph(self, sources: Tokens, targets: Tokens, real_sources: RealPoints, real_targets: RealPoints) -> Graph:
        batches = real_sources.clouds.batch, real_targets.clouds.batch
        edge_index = read_edge_index("edges", self.edges(real_sources.pos, real_targets.pos, *batches))
        graph = graph_between(edge_index, real_targets.clouds, real_sources.clouds)
        if real_sources.rows is None and real_targets.rows is None:
            return graph
        return graph_between(_among_all(edge_index, real_sources, real_targets), targets.clouds, sources.clouds)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _read_side(pos: object, batch: object, padding: object) -> tuple[Tokens, Tensor]:
    if not isinstance(pos, Tensor):
        raise TypeError(f"`pos` must be a tensor of coordinates, got {describe(pos)}")
    pos = pos.to(widest_float(pos.device)) if pos.dtype in INDEX_DTYPES else pos
    tokens = read_tokens(pos, None, batch, padding, names=("pos", "batch", "key_padding_mask"))  # type: ignore[arg-type]
    tokens.clouds.check(may_wait=True)
    return replace(tokens, clouds=tokens.clouds.copy_to(pos.device)), pos


def _among_all(edge_index: Tensor, sources: RealPoints, targets: RealPoints) -> Tensor:
    if sources.rows is None and targets.rows is None:
        return edge_index
    return torch.stack([sources.among_all(edge_index[0]).long(), targets.among_all(edge_index[1]).long()])


def _windows(tokens: Tokens, real: RealPoints, layout: Layout) -> Groups:
    """The groups of the real points' `layout`. Each padding token is a group of its own."""
    ptr, order = layout
    assert order is not None
    if tokens.padding is not None:
        padding = tokens.padding.nonzero()[:, 0]
        ptr = torch.cat([ptr, ptr[-1] + torch.arange(1, padding.shape[0] + 1, device=ptr.device)])
        order = torch.cat([real.among_all(order), padding])
    return groups_between(tokens.clouds, tokens.clouds, windows=Clouds.from_layout(Layout(ptr, order), order.shape[0]))


class _Search(Neighborhood, ABC):
    makes_graph = True

    @abstractmethod
    def _wanted(self) -> Wanted: ...

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Graph:
        real = self.real_points(tokens, pos)
        return self._graph(tokens, tokens, real, real)

    def _graph(self, sources: Tokens, targets: Tokens, real_sources: RealPoints, real_targets: RealPoints) -> Graph:
        (pos, clouds, _), wanted = real_sources, self._wanted()
        if real_targets is real_sources:
            edge_index = search_graph(pos, clouds, wanted, loop=True, name="pos")
        else:
            queries = real_targets.pos, real_targets.clouds.layout
            edge_index = search_edges(pos, clouds.layout, *queries, wanted, loop=False, query_side=1, name="pos")
        cap = wanted.cap if wanted.backend == "builtin" else None
        edge_index = _among_all(edge_index, real_sources, real_targets)
        return graph_between(edge_index, targets.clouds, sources.clouds, searched_cap=cap)


@dataclass(frozen=True)
class KNN(_Search):
    """Each point attends to its `k` nearest, itself among them.

    Args:
        k: Number of neighbours.
        backend: `"builtin"` or `"torch_cluster"`.

    Example:
        >>> KNN(4)(torch.rand(10, 3))
        Graph(sources=10, targets=10, edges=40)
        >>> KNN(4)((torch.rand(10, 3), torch.rand(2, 3)))
        Graph(sources=10, targets=2, edges=8)
    """

    k: int
    backend: str = "builtin"

    def __post_init__(self) -> None:
        check_count("k", self.k)
        check_backend(self.backend)

    def _wanted(self) -> Wanted:
        return Wanted(int(self.k), backend=self.backend)


@dataclass(frozen=True)
class Radius(_Search):
    """Each point attends to the nearest points closer than `r`, itself among them.

    Args:
        r: The radius.
        max_num_neighbors: Most points attended to. `None` lifts the cap.
        backend: `"builtin"` or `"torch_cluster"`.
        smooth: Fade the weights to zero at `r`, so that outputs and their first derivatives are continuous as a point
            crosses it. There is then no cap, and layers need `pos` even beside a prepared pattern.
    """

    r: float
    max_num_neighbors: int | None = 32
    backend: str = "builtin"
    smooth: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_radius(self.r, self.max_num_neighbors)
        check_backend(self.backend)
        if self.smooth:
            check_length("r", float(self.r))
            if self.max_num_neighbors not in (None, Radius.max_num_neighbors):
                raise ValueError("a cap would make outputs jump, so `smooth=True` takes no `max_num_neighbors`")
            object.__setattr__(self, "max_num_neighbors", None)

    def _wanted(self) -> Wanted:
        r, cap = check_radius(self.r, self.max_num_neighbors)
        return Wanted(cap, r, backend=self.backend)

    def _graph(self, sources: Tokens, targets: Tokens, real_sources: RealPoints, real_targets: RealPoints) -> Graph:
        graph = super()._graph(sources, targets, real_sources, real_targets)
        graph.cutoff = float(self.r) if self.smooth else None
        return graph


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
        pos, clouds, _ = real = self.real_points(tokens, pos)
        (order,) = curve_rows(pos, *(layout := clouds.layout), curve=self.order)
        ranks = torch.arange(pos.shape[0], device=pos.device) - layout.ptr[clouds.batch[order]]
        opens = (ranks == 0) | (ranks % self.size == (self.size // 2 if self.shift else 0))
        most = pos.shape[0] // self.size + (1 + self.shift) * (layout.ptr.shape[0] - 1)  # Counting would be a wait.
        ptr = torch.searchsorted(opens.cumsum(0), torch.arange(1, most + 2, device=pos.device))
        return _windows(tokens, real, Layout(ptr, order))


@dataclass(frozen=True)
class Global(Neighborhood):
    """Each point attends to its whole cloud, whatever graph the input carries."""

    def prepare(self, tokens: Tokens, pos: Tensor | None) -> Groups:
        return groups_between(tokens.clouds, tokens.clouds)

    def prepare_between(
        self, sources: Tokens, targets: Tokens, source_pos: Tensor | None, target_pos: Tensor | None
    ) -> Groups:
        return groups_between(targets.clouds, sources.clouds)


torch.serialization.add_safe_globals([KNN, Radius, Window, Global])  # They hold only numbers and names.


def check_neighborhood(neighborhood: object) -> Neighborhood | None:
    """Return `neighborhood`, which must be one or `None`."""
    if neighborhood is not None and not isinstance(neighborhood, Neighborhood):
        raise TypeError(
            "`neighborhood` must be KNN(k), Radius(r), Window(size), Global(), another Neighborhood or None, got "
            + describe(neighborhood)
        )
    _ = neighborhood and neighborhood._key  # Now, since a compiler cannot work it out.
    return neighborhood


def is_local(neighborhood: Neighborhood | None) -> bool:
    """Whether the neighbourhood picks points out of a cloud."""
    return neighborhood is not None and not isinstance(neighborhood, Global)
