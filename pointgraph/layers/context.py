"""Deciding, from a layer's arguments, who attends to whom."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from pointgraph.inputs.pairs import Pair, match_clouds
from pointgraph.inputs.tokens import Tokens, attribute
from pointgraph.patterns import Graph, Neighborhood, Pattern
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.graph import graph_between
from pointgraph.patterns.masks import Mask, is_dense_mask, read_mask
from pointgraph.patterns.neighborhoods import is_local
from pointgraph.runtime.checks import check_device, check_float_tensor, describe, require

Read = TypeVar("Read")


class Arguments(NamedTuple):
    """Those of a call that say who attends to whom."""

    mask: Mask = None
    edge_index: Mask = None
    edge_attr: Tensor | None = None
    pos: Tensor | None = None
    bias: Tensor | None = None
    edge_shift: Tensor | None = None


class Needs(NamedTuple):
    """Those of a layer's settings that say how its arguments are read."""

    heads: int
    neighborhood: Neighborhood | None = None
    edge_dim: int | None = None
    has_conv: bool = False
    conv_takes_edge_attr: bool = False
    mask_name: str = "mask"
    """The DETR layers, whose masks have other names, read three axes as `(B * h, T, S)`."""


class Cache:
    """What layers have worked out from the same arguments, such as a stack's, each thing under its settings."""

    def __init__(self, trusts_pos: bool = False) -> None:
        self.trusts_pos = trusts_pos
        """Whether the layers' `pos` is a hierarchy's own, which was checked as that was built."""
        self.entries: list[tuple[object, object]] = []

    def get(self, key: object, work_out: Callable[[], Read]) -> Read:
        """What is kept under `key`, worked out if there is nothing yet."""
        for known, value in self.entries:
            if known == key:
                return value  # type: ignore[return-value]
        self.entries.append((key, value := work_out()))
        return value


@dataclass
class Context:
    """A call's arguments, read and checked."""

    tokens: Tokens
    pattern: Pattern
    pos: Tensor | None = None
    """Coordinates, as given."""
    is_searched: bool = False
    """Whether the pattern came from `pos`, which has thereby been checked."""
    edge_attr: Tensor | None = None
    """Features of the pattern's edges."""
    conv_graph: Graph | None = None
    conv_edge_attr: Tensor | None = None
    encodings: Cache | None = None
    """What position encodings derived from `pos` and the pattern, for the stack's other layers."""
    bias: Tensor | None = None
    edge_shift: Tensor | None = None
    sources: Tokens | None = None
    """The keys' tokens, if they are other than the queries'."""
    source_pos: Tensor | None = None
    trusts_pos: bool = False

    @property
    def keys(self) -> Tokens:
        """The keys' tokens."""
        return self.sources or self.tokens


def read_context(x: object, tokens: Tokens, arguments: Arguments, needs: Needs) -> Context:
    """A prepared pattern decides; otherwise the neighbourhood, the mask, `data.edge_index` or the whole cloud."""
    heads, neighborhood, edge_dim, has_conv, conv_takes_edge_attr, mask_name = needs
    (mask, edge_index), edge_attr = _check_arguments(arguments, needs), arguments.edge_attr
    pos, edges = attribute(x, "pos", arguments.pos), attribute(x, "edge_index", edge_index)
    follows_edges = mask is None and neighborhood is None and edges is not None
    pattern: Pattern
    is_searched = mask is None and is_local(neighborhood)
    if is_searched and neighborhood is not None:
        tokens.clouds.check(may_wait=True)
        pattern = neighborhood.prepare(tokens, pos)
    elif follows_edges:
        pattern = _as_graph(edges, tokens)
    else:
        pattern = read_mask(mask_name, mask, tokens.clouds, tokens.clouds, heads, stacked_heads=mask_name != "mask")
        if tokens.clouds.is_single and not pattern.query_clouds.is_single:  # A prepared pattern knows the clouds.
            tokens = replace(tokens, clouds=pattern.query_clouds)
    context = Context(tokens, pattern, pos, is_searched)
    _add_edge_values(context, arguments)
    if not has_conv and edge_dim is None:
        return context

    attended = pattern if isinstance(pattern, Graph) else None
    given = None if edges is None else attended if follows_edges else _as_graph(edges, tokens)
    # `owner` is the graph that `edge_attr` came with.
    owner = mask if edge_attr is not None and edge_index is None and isinstance(mask, Graph) else given
    if edge_index is None or edge_index is attribute(x, "edge_index"):
        edge_attr = attribute(x, "edge_attr", edge_attr)
    if edge_dim is not None:
        context.edge_attr = _attention_features(edge_attr, owner, attended, edge_dim)
    if has_conv:
        context.conv_graph = given or attended
        if context.conv_graph is None:
            raise ValueError("`conv` needs a graph: pass `edge_index`, or use a KNN or Radius neighborhood")
        if conv_takes_edge_attr and edge_attr is not None:
            context.conv_edge_attr = _features_of(context.conv_graph, edge_attr, owner)
    return context


def read_cross_context(
    sources: Tokens, targets: Tokens, pos: Pair[Tensor | None], arguments: Arguments, needs: Needs
) -> Context:
    """A prepared pattern decides; otherwise the neighbourhood, the mask or the whole cloud."""
    mask, edge_index = _check_arguments(arguments, needs)
    if mask is None and edge_index is not None:
        _check_ids_given(sources, targets)
    elif not isinstance(mask, Pattern):
        sources, targets = match_clouds(sources, targets)
    is_searched = mask is None and is_local(needs.neighborhood)
    if is_searched and needs.neighborhood is not None:
        pattern = needs.neighborhood.prepare_between(sources, targets, *pos)
    else:
        pattern = read_mask("mask", edge_index if mask is None else mask, targets.clouds, sources.clouds, needs.heads)
    if sources.clouds.is_single and targets.clouds.is_single:  # A prepared pattern knows the clouds.
        sources, targets = replace(sources, clouds=pattern.key_clouds), replace(targets, clouds=pattern.query_clouds)
    context = Context(targets, pattern, pos[1], is_searched, sources=sources, source_pos=pos[0])
    _add_edge_values(context, arguments)
    if needs.edge_dim is not None:
        graph = pattern if isinstance(pattern, Graph) else None
        context.edge_attr = _attention_features(arguments.edge_attr, graph, graph, needs.edge_dim)
    return context


def _check_ids_given(sources: Tokens, targets: Tokens) -> None:
    """A graph needs no count of the clouds, which would break a compiled graph. Still, one side may lack its ids."""
    if sources.clouds.is_single != targets.clouds.is_single:
        match_clouds(sources, targets)


def _check_arguments(arguments: Arguments, needs: Needs) -> tuple[Mask, Mask]:
    """`sort_masks`, once the arguments are known to suit the layer and each other."""
    mask_name, neighborhood = needs.mask_name, needs.neighborhood
    mask, edge_index = sort_masks(arguments.mask, arguments.edge_index, mask_name)
    if edge_index is not None and not needs.has_conv and (mask is not None or neighborhood is not None):
        rival = f"`{mask_name}`" if mask is not None else f"the neighborhood {neighborhood}"
        raise ValueError(f"got two masks at once, `edge_index` and {rival}, and no `conv` to use the graph; drop one")
    if is_dense_mask(mask) and is_local(neighborhood):
        raise ValueError(f"a float or bool `{mask_name}` cannot be combined with the neighborhood {neighborhood}")
    if arguments.edge_attr is not None and needs.edge_dim is None and not needs.conv_takes_edge_attr:
        raise ValueError("got `edge_attr`, but neither `edge_dim` nor a `conv` that takes it is set")
    return mask, edge_index


def _add_edge_values(context: Context, arguments: Arguments) -> None:
    if arguments.bias is None and arguments.edge_shift is None:
        return
    if context.is_searched or not isinstance(context.pattern, Graph):
        raise ValueError(
            "`bias` and `edge_shift` have a row for each edge, so attention must follow a graph that you pass, "
            "and not a neighborhood or whole clouds"
        )
    context.bias, context.edge_shift = arguments.bias, arguments.edge_shift


def _as_graph(edge_index: object, tokens: Tokens) -> Graph:
    if getattr(edge_index, "is_cpu", True):  # On an accelerator, the ids are checked in the same wait as the edges.
        tokens.clouds.check(may_wait=True)
    return graph_between(edge_index, tokens.clouds, tokens.clouds)


def sort_masks(mask: Mask, edge_index: Mask, mask_name: str) -> tuple[Mask, Mask]:
    """Either argument may hold a graph. Afterwards a raw one is the second, and any other mask the first."""
    raw_mask = isinstance(mask, Tensor) and not is_dense_mask(mask)
    if (raw_mask and edge_index is not None) or (isinstance(edge_index, Pattern) and mask is not None):
        raise ValueError(f"got two masks at once, `{mask_name}` and `edge_index`; pass one")
    if raw_mask:
        read_edge_index(mask_name, mask)
        return None, mask
    return (edge_index, None) if isinstance(edge_index, Pattern) else (mask, edge_index)


def _features_of(graph: Graph, edge_attr: Tensor, owner: Graph | None) -> Tensor:
    """`edge_attr`, once it is known to describe the edges of `graph`."""
    mismatch = "`edge_attr` only goes with the `edge_index` it came with, which is not the graph in use here"
    if owner is None or owner.num_edges != graph.num_edges:
        raise ValueError(mismatch)
    if owner is not graph:
        require((owner.edge_index == graph.edge_index).all(), mismatch)
    if not isinstance(edge_attr, Tensor) or edge_attr.dim() == 0 or edge_attr.shape[0] != graph.num_edges:
        raise ValueError(f"`edge_attr` must have a row for each of {graph.num_edges} edges, got {describe(edge_attr)}")
    check_device("edge_attr", edge_attr, graph.query_clouds.device)
    return edge_attr


def _attention_features(edge_attr: Tensor | None, owner: Graph | None, graph: Graph | None, edge_dim: int) -> Tensor:
    if graph is None or edge_attr is None:
        raise ValueError("`edge_dim` is set, so attention needs an `edge_index` and the `edge_attr` that came with it")
    edge_attr = check_float_tensor("edge_attr", _features_of(graph, edge_attr, owner))
    columns = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
    if columns.dim() != 2 or columns.shape[1] != edge_dim:
        raise ValueError(f"`edge_attr` must have shape (E, edge_dim = {edge_dim}), got {tuple(edge_attr.shape)}")
    return columns
