"""Calling any `MessagePassing` layer with the arguments that it takes."""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch_geometric.nn import GINEConv
from torch_geometric.utils import subgraph

from pointgraph.geometry.points import as_points, cloud_extremes
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Tokens, attribute
from pointgraph.layers.context import Arguments, check_edge_rows, read_graph, search
from pointgraph.layers.resolvers import behind_wrappers
from pointgraph.patterns import Graph, Neighborhood, Pattern
from pointgraph.patterns.masks import read_mask
from pointgraph.patterns.neighborhoods import is_local
from pointgraph.runtime.checks import describe


class ConvSignature(NamedTuple):
    """The names under which a layer takes what a block can give it."""

    edge_attr: str | None
    needs_edge_attr: bool
    takes_pos: bool
    takes_batch: bool


class ConvEdges(NamedTuple):
    """The graph that a block's `conv` runs on."""

    graph: Graph
    edge_attr: Tensor | None
    is_attended: bool
    """Whether the block's attention follows the same graph."""


def read_signature(conv: object) -> ConvSignature:
    """Inspect `conv` once, when a block gets it."""
    if not isinstance(conv, nn.Module):
        raise TypeError(f"`conv` must be a MessagePassing layer, got {describe(conv)}")
    conv = behind_wrappers(conv)
    parameters = inspect.signature(conv.forward).parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    name = next((name for name in ("edge_attr", "pseudo") if name in parameters), None)
    if name not in required and getattr(conv, "edge_dim", 0) is None and not isinstance(conv, GINEConv):
        name = None  # GATConv and its kin accept the argument even when they were built without a use for it.
    if unknown := required - {"x", "edge_index", "pos", "batch", "args", "kwargs", name, next(iter(parameters))}:
        raise ValueError(
            f"`conv` needs {sorted(unknown)}, but a block has only x, edge_index, edge_attr, pos and batch"
        )
    needs = name in required or isinstance(conv, GINEConv)
    return ConvSignature(name, needs, "pos" in parameters, "batch" in parameters)


def split_arguments(
    x: object,
    tokens: Tokens,
    given: Arguments,
    signature: ConvSignature,
    neighborhood: Neighborhood | None,
    edge_dim: int | None,
) -> tuple[ConvEdges, Arguments]:
    """The edges for a block's `conv`, and the arguments for its attention."""
    (mask, edge_index), pos, clouds = given.sorted_masks(), attribute(x, "pos", given.pos), tokens.clouds
    edge_index, graph = attribute(x, "edge_index", edge_index), None
    if edge_index is not None:
        graph = shared(read_graph, edge_index, clouds, clouds)
    elif isinstance(mask, Pattern):
        graph = shared(read_mask, "mask", mask, clouds, clouds, 1, False)
    elif mask is None and neighborhood is not None and is_local(neighborhood):
        graph = search(neighborhood, tokens, pos)
    if not isinstance(graph, Graph):
        raise ValueError("`conv` needs a graph: pass `edge_index`, or use a KNN or Radius neighborhood")
    if graph.cutoff is not None:
        raise ValueError(
            "`conv` cannot fade its messages, so on a graph with a smooth cutoff its output would jump; "
            "give it a graph of its own as `edge_index`"
        )

    edge_attr = given.features_of(mask if edge_index is None else edge_index, x) if signature.edge_attr else None
    if mask is not None or neighborhood is not None:
        rest = given._replace(mask=mask, edge_index=None, pos=pos)
    else:
        rest = given._replace(edge_index=edge_index if given.mask is None else None, pos=pos)
    if edge_dim is not None:
        rest = rest._replace(edge_attr=given.features_of(edge_index if mask is None else mask, x))
    elif signature.edge_attr is not None:
        rest = rest._replace(edge_attr=None)
    edge_attr = None if edge_attr is None else check_edge_rows(edge_attr, graph)
    has_edge_values = given.bias is not None or given.edge_shift is not None  # A searched graph must refuse them.
    is_attended = mask is None and (not has_edge_values if edge_index is None else neighborhood is None)
    return ConvEdges(graph, edge_attr, is_attended), rest


def run_conv(
    conv: nn.Module,
    signature: ConvSignature,
    x: Tensor,
    tokens: Tokens,
    edges: ConvEdges,
    given: Arguments,
) -> Tensor:
    """`conv` on the real rows and the `edges` among them. Padding gets zeros."""
    edge_index, edge_attr = edges.graph.edge_index, edges.edge_attr
    if edge_attr is None and signature.needs_edge_attr:
        raise ValueError(f"{type(conv).__name__} needs an `edge_index` and the `edge_attr` that came with it")
    per_row = {"batch": tokens.clouds.batch} if signature.takes_batch else {}
    if signature.takes_pos:
        if given.edge_shift is not None:
            raise ValueError(f"{type(conv).__name__} takes offsets from `pos`, so it cannot honour `edge_shift`")
        if given.pos is None:
            raise ValueError(f"{type(conv).__name__} needs coordinates: pass `pos`, or a Data object that has it")
        per_row["pos"] = _narrowed(tokens.coordinates(given.pos), x, tokens)
    rows = tokens.real_rows()
    if rows is not None:
        edge_index, edge_attr = subgraph(rows, edge_index, edge_attr, relabel_nodes=True, num_nodes=x.shape[0])
        per_row = {name: value[rows] for name, value in per_row.items()}
    per_edge = {} if edge_attr is None or signature.edge_attr is None else {signature.edge_attr: edge_attr}
    out = conv(x if rows is None else x[rows], edge_index=edge_index, **per_row, **per_edge)
    if not isinstance(out, Tensor) or out.dim() != 2 or out.shape[1] != x.shape[1]:
        raise ValueError(f"`conv` must return (N, {x.shape[1]}) features to add to the tokens, got {describe(out)}")
    return out if rows is None else out.new_zeros(x.shape).index_copy(0, rows, out)


def _narrowed(pos: Tensor, x: Tensor, tokens: Tokens) -> Tensor:
    """`pos` in a type that `conv` can mix with `x`. Before digits are lost, each cloud moves to the origin."""
    pos = as_points("pos", pos)
    if pos.dtype.itemsize <= max(x.dtype.itemsize, 4):
        return pos
    clouds, padding = tokens.clouds, tokens.padding
    real = pos.detach() if padding is None else pos.detach().masked_fill(padding[:, None], torch.inf)
    return (
        (pos - cloud_extremes(real, clouds, "amin").nan_to_num(posinf=0)).to(x.dtype) if len(pos) else pos.to(x.dtype)
    )
