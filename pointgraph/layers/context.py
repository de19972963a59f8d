"""Reading a layer's call: its input, and who attends to whom."""

from typing import Generic, NamedTuple, Unpack

from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.pairs import match_clouds
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Form, Input, Tokens, attribute, read_tokens
from pointgraph.layers.norms import apply_norm
from pointgraph.layers.resolvers import Part
from pointgraph.ops.attention.multihead import Weights
from pointgraph.ops.positions import read_edge_shift
from pointgraph.patterns import Graph, Neighborhood, Pattern
from pointgraph.patterns.edges import read_edge_index
from pointgraph.patterns.graph import graph_between
from pointgraph.patterns.masks import Mask, is_dense_mask, read_mask
from pointgraph.patterns.neighborhoods import is_local
from pointgraph.runtime.checks import check_device, check_float_tensor, describe, require

_OTHER_EDGES = "`edge_attr` only goes with the `edge_index` it came with, which is not the graph in use here"


class Arguments(NamedTuple):
    """The arguments of `Attention.forward` that say who attends to whom."""

    mask: Mask = None
    batch: Tensor | None = None
    edge_index: Mask = None
    edge_attr: Tensor | None = None
    pos: Tensor | None = None
    key_padding_mask: Tensor | None = None
    bias: Tensor | None = None
    edge_shift: Tensor | None = None


class Context(Generic[Input]):
    """One call's input and arguments, checked. `x` holds the queries, and `form` goes to `read_tokens`."""

    pattern: Pattern
    sources: "Context | None" = None
    """The keys and values, in cross-attention."""
    draws: list[Tensor] | None = None
    """What a block has drawn for stochastic depth, and not yet used."""
    is_searched = False
    """Whether the pattern came from the coordinates, which have thereby been checked."""

    def __init__(self, x: Input, given: Arguments, dim: int | None, need_weights: bool, **form: Unpack[Form]) -> None:
        if isinstance(pattern := given.edge_index if given.mask is None else given.mask, Pattern):
            form.setdefault("prepared", pattern.query_clouds)
        self.tokens = read_tokens(x, dim, given.batch, given.key_padding_mask, **form)
        self.input, self.rows, self.data = x, self.tokens.rows(x), None if isinstance(x, Tensor) else x
        if self.data is not None:
            given = given._replace(batch=attribute(x, "batch", given.batch), pos=attribute(x, "pos", given.pos))
        self.given, self.need_weights = given, need_weights

    def onto(self, sources: "Context", need_weights: bool) -> "Context[Input]":
        """The same queries, as they attend to `sources`."""
        cross = object.__new__(Context)
        cross.input, cross.tokens, cross.rows, cross.given = self.input, self.tokens, self.rows, self.given
        cross.sources, cross.need_weights, cross.data = sources, need_weights, None
        return cross

    def norm(self, norm: Part, rows: Tensor) -> Tensor:
        """`norm(rows)`, within each cloud and without the padding."""
        return apply_norm(norm, rows, self.tokens)

    def result(self, rows: Tensor, weights: Weights | None = None) -> Input | tuple[Input, Weights | None]:
        """`rows` in the form of the input, and the weights if they were asked for."""
        out = self.tokens.restore(rows, self.input)
        return (out, weights) if self.need_weights else out

    def read_pattern(
        self, heads: int, neighborhood: Neighborhood | None = None, edge_dim: int | None = None, name: str = "mask"
    ) -> None:
        """A prepared pattern decides; otherwise the neighbourhood, the mask, `data.edge_index` or the whole cloud.

        The DETR layers' masks have another `name`, and their three axes mean `(B * h, T, S)`.
        """
        if self.data is not None:
            self.take_graph_from_data(neighborhood, edge_dim)
        given, sources, (mask, edge_index) = self.given, self.sources, self.masks(name)
        if edge_index is not None and (mask is not None or neighborhood is not None):
            rival = f"`{name}`" if mask is not None else f"the neighborhood {neighborhood}"
            raise ValueError(f"got two masks at once, `edge_index` and {rival}, and no `conv` for the graph; drop one")
        self.is_searched = neighborhood is not None and not isinstance(mask, Pattern) and is_local(neighborhood)
        if self.is_searched and mask is not None:
            raise ValueError(f"a float or bool `{name}` cannot be combined with the neighborhood {neighborhood}")

        # A graph needs no count of the clouds, which would break a compiled graph. Still, one side may lack its ids.
        lacks_ids = sources and sources.tokens.clouds.is_single != self.tokens.clouds.is_single
        if sources and not isinstance(mask, Pattern) and (edge_index is None or lacks_ids):
            sources.tokens, self.tokens = match_clouds(sources.tokens, self.tokens)
        queries, keys = self.tokens, (sources or self).tokens
        if self.is_searched and neighborhood and sources:
            self.pattern = neighborhood.prepare_between(keys, queries, sources.given.pos, given.pos)
        elif self.is_searched and neighborhood:
            self.pattern = shared(search, queries, given.pos, neighborhood)
        elif edge_index is not None:
            self.pattern = shared(read_graph, edge_index, queries.clouds, keys.clouds)
        else:
            self.pattern = shared(read_mask, name, mask, queries.clouds, keys.clouds, heads, name != "mask")

        if edge_dim is not None or given.edge_attr is not None:
            self.given = given._replace(edge_attr=_read_edge_attr(given.edge_attr, self.pattern, edge_dim))
        if given.bias is not None or given.edge_shift is not None:
            _check_edge_values(given, None if self.is_searched else self.pattern)

    def masks(self, name: str = "mask") -> tuple[Mask, Mask]:
        """`mask` and `edge_index` may both hold a graph. Here a raw one comes second, and any other mask first."""
        mask, edge_index = self.given.mask, self.given.edge_index
        is_raw = isinstance(mask, Tensor) and not is_dense_mask(mask)
        if (is_raw and edge_index is not None) or (isinstance(edge_index, Pattern) and mask is not None):
            raise ValueError(f"got two masks at once, `{name}` and `edge_index`; pass one")
        if is_raw:
            read_edge_index(name, mask)
            return None, mask
        return (edge_index, None) if isinstance(edge_index, Pattern) else (mask, edge_index)

    def take_graph_from_data(self, neighborhood: Neighborhood | None, edge_dim: int | None) -> None:
        """Add to the arguments the edges of a `Data` input, and their features, if the attention uses them."""
        mask, edge_index, edge_attr = self.given.mask, self.given.edge_index, self.given.edge_attr
        if mask is None and neighborhood is None:
            edge_index = attribute(self.data, "edge_index", edge_index)
        if edge_dim is not None:
            edge_attr = self.features_of(edge_index if mask is None else mask)
        self.given, self.data = self.given._replace(edge_index=edge_index, edge_attr=edge_attr), None

    def features_of(self, used: Mask) -> Tensor | None:
        """The call's `edge_attr`, or else the data's, once it is known to have come with the graph that is `used`."""
        mask, edge_index = self.masks()
        owner: Mask = attribute(self.data, "edge_index")
        if (edge_attr := self.given.edge_attr) is not None:
            owner = edge_index if edge_index is not None else mask if isinstance(mask, Graph) else owner
        elif edge_index is None or edge_index is owner:
            edge_attr = attribute(self.data, "edge_attr")
        if edge_attr is not None and (owner is None or owner is not used):
            first, second = (each.edge_index if isinstance(each, Graph) else each for each in (owner, used))
            if not isinstance(first, Tensor) or not isinstance(second, Tensor) or first.shape != second.shape:
                raise ValueError(_OTHER_EDGES)
            require((first == second).all(), _OTHER_EDGES)
        return edge_attr


def search(tokens: Tokens, pos: Tensor | None, neighborhood: Neighborhood) -> Pattern:
    """The neighbourhood's pattern."""
    tokens.clouds.check(may_wait=True)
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
