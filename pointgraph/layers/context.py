"""Deciding, from a layer's arguments, who attends to whom."""

from typing import NamedTuple

from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.pairs import match_clouds
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Tokens, attribute
from pointgraph.ops.positions import read_edge_shift
from pointgraph.patterns import Graph, Neighborhood, Pattern
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.graph import graph_between
from pointgraph.patterns.masks import Mask, is_dense_mask, read_mask
from pointgraph.patterns.neighborhoods import is_local
from pointgraph.runtime.checks import check_device, check_float_tensor, describe, require

_OTHER_EDGES = "`edge_attr` only goes with the `edge_index` it came with, which is not the graph in use here"


class Arguments(NamedTuple):
    """The mask, graph and position arguments of a call."""

    mask: Mask = None
    edge_index: Mask = None
    edge_attr: Tensor | None = None
    pos: Tensor | None = None
    bias: Tensor | None = None
    edge_shift: Tensor | None = None

    def with_attributes(self, x: object, neighborhood: Neighborhood | None, edge_dim: int | None) -> "Arguments":
        """The same, with what an attention layer reads from a `Data` input."""
        edge_index, edge_attr = self.edge_index, self.edge_attr
        if self.mask is None and neighborhood is None:
            edge_index = attribute(x, "edge_index", edge_index)
        if edge_dim is not None:
            edge_attr = self.features_of(edge_index if self.mask is None else self.mask, x)
        return self._replace(edge_index=edge_index, edge_attr=edge_attr, pos=attribute(x, "pos", self.pos))

    def features_of(self, used: Mask, x: object) -> Tensor | None:
        """The call's `edge_attr`, or else that of `x`, once it is known to have come with the graph that is `used`."""
        mask, edge_index = self.sorted_masks()
        owner: Mask = attribute(x, "edge_index")
        edge_attr = attribute(x, "edge_attr") if edge_index is None or edge_index is owner else None
        if self.edge_attr is not None:
            edge_attr = self.edge_attr
            owner = edge_index if edge_index is not None else mask if isinstance(mask, Graph) else owner
        if edge_attr is not None and owner is not used:
            first, second = (each.edge_index if isinstance(each, Graph) else each for each in (owner, used))
            if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape != second.shape:
                raise ValueError(_OTHER_EDGES)
            require((first == second).all(), _OTHER_EDGES)
        return edge_attr

    def sorted_masks(self, mask_name: str = "mask") -> tuple[Mask, Mask]:
        """Either argument may hold a graph. Afterwards a raw one is the second, and any other mask the first."""
        mask, edge_index = self.mask, self.edge_index
        is_raw = isinstance(mask, Tensor) and not is_dense_mask(mask)
        if (is_raw and edge_index is not None) or (isinstance(edge_index, Pattern) and mask is not None):
            raise ValueError(f"got two masks at once, `{mask_name}` and `edge_index`; pass one")
        if is_raw:
            read_edge_index(mask_name, mask)
            return None, mask
        return (edge_index, None) if isinstance(edge_index, Pattern) else (mask, edge_index)


class Context(NamedTuple):
    """A call's arguments, read and checked. In self-attention, `queries` and `keys` are one object."""

    queries: Tokens
    keys: Tokens
    pattern: Pattern
    given: Arguments
    key_pos: Tensor | None = None
    is_searched: bool = False
    """Whether the pattern came from the coordinates, which have thereby been checked."""


def prepared_clouds(mask: Mask, edge_index: Mask = None) -> Clouds | None:
    """The queries' clouds, if either argument is a prepared pattern."""
    pattern = edge_index if mask is None else mask
    return pattern.query_clouds if isinstance(pattern, Pattern) else None


def read_context(
    queries: Tokens,
    given: Arguments,
    num_heads: int,
    neighborhood: Neighborhood | None = None,
    edge_dim: int | None = None,
    *,
    sources: tuple[Tokens, Tensor | None] | None = None,
    mask_name: str = "mask",
) -> Context:
    """A prepared pattern decides; otherwise the neighbourhood, the mask or the whole cloud.

    Cross-attention has `sources`, with their coordinates. The DETR layers' masks have other names, and their three
    axes mean `(B * h, T, S)`.
    """
    keys, key_pos = sources or (queries, given.pos)
    mask, edge_index = given.sorted_masks(mask_name)
    if edge_index is not None and (mask is not None or neighborhood is not None):
        rival = f"`{mask_name}`" if mask is not None else f"the neighborhood {neighborhood}"
        raise ValueError(f"got two masks at once, `edge_index` and {rival}, and no `conv` to use the graph; drop one")
    is_searched = neighborhood is not None and not isinstance(mask, Pattern) and is_local(neighborhood)
    if is_searched and mask is not None:
        raise ValueError(f"a float or bool `{mask_name}` cannot be combined with the neighborhood {neighborhood}")

    # A graph needs no count of the clouds, which would break a compiled graph. Still, one side may lack its ids.
    if sources and not isinstance(mask, Pattern):
        if edge_index is None:
            keys, queries = match_clouds(keys, queries)
        elif keys.clouds.is_single != queries.clouds.is_single:
            match_clouds(keys, queries)

    pattern: Pattern
    if is_searched and neighborhood is not None and sources:
        pattern = neighborhood.prepare_between(keys, queries, key_pos, given.pos)
    elif is_searched and neighborhood is not None:
        pattern = search(neighborhood, queries, given.pos)
    elif edge_index is not None:
        pattern = shared(read_graph, edge_index, queries.clouds, keys.clouds)
    else:
        pattern = shared(read_mask, mask_name, mask, queries.clouds, keys.clouds, num_heads, mask_name != "mask")

    if edge_dim is not None or given.edge_attr is not None:
        given = given._replace(edge_attr=_read_edge_attr(given.edge_attr, pattern, edge_dim))
    if given.bias is not None or given.edge_shift is not None:
        _check_edge_values(given, None if is_searched else pattern)
    return Context(queries, keys, pattern, given, key_pos, is_searched)


def search(neighborhood: Neighborhood, tokens: Tokens, pos: Tensor | None) -> Pattern:
    """The pattern of a neighbourhood among one set of points."""
    tokens.clouds.check(may_wait=True)
    return shared(_prepare, tokens, pos, neighborhood._key, neighborhood)


def _prepare(tokens: Tokens, pos: Tensor | None, key: str, neighborhood: Neighborhood) -> Pattern:
    """The `key` tells apart neighbourhoods whose inherited `==` overlooks a setting."""
    return neighborhood.prepare(tokens, pos)


def read_graph(edge_index: object, queries: Clouds, keys: Clouds) -> Graph:
    """The checked graph of a raw `edge_index`."""
    if getattr(edge_index, "is_cpu", True):  # On a GPU, the ids are checked in the same host sync as the edges.
        queries.check(may_wait=True)
        keys.check(may_wait=True)
    return graph_between(edge_index, queries, keys)


def check_edge_rows(edge_attr: Tensor, graph: Graph) -> Tensor:
    """Return `edge_attr`, which must have a row for each edge of `graph`."""
    if not isinstance(edge_attr, Tensor) or edge_attr.dim() == 0 or edge_attr.shape[0] != graph.num_edges:
        raise ValueError(f"`edge_attr` must have a row for each of {graph.num_edges} edges, got {describe(edge_attr)}")
    check_device("edge_attr", edge_attr, graph.query_clouds.device)
    return edge_attr


def _read_edge_attr(edge_attr: Tensor | None, graph: Pattern, edge_dim: int | None) -> Tensor:
    if edge_dim is None:
        raise ValueError("got `edge_attr`, but neither `edge_dim` nor a `conv` that takes it is set")
    if not isinstance(graph, Graph) or edge_attr is None:
        raise ValueError("`edge_dim` is set, so attention needs an `edge_index` and the `edge_attr` that came with it")
    edge_attr = check_float_tensor("edge_attr", check_edge_rows(edge_attr, graph))
    columns = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
    if columns.dim() != 2 or columns.shape[1] != edge_dim:
        raise ValueError(f"`edge_attr` must have shape (E, edge_dim = {edge_dim}), got {tuple(edge_attr.shape)}")
    return columns


def _check_edge_values(given: Arguments, graph: Pattern | None) -> None:
    if not isinstance(graph, Graph):
        raise ValueError(
            "`bias` and `edge_shift` have a row for each edge, so attention must follow a graph that you pass, "
            "and not a neighborhood or whole clouds"
        )
    if given.edge_shift is not None:
        read_edge_shift(given.edge_shift, graph, given.pos.shape[-1] if isinstance(given.pos, Tensor) else None)
