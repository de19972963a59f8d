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
from pointgraph.layers.context import Context, check_edge_rows, read_graph, search
from pointgraph.layers.resolvers import behind_wrappers
from pointgraph.patterns import Graph, Neighborhood
from pointgraph.patterns.masks import read_mask
from pointgraph.patterns.neighborhoods import is_local
from pointgraph.runtime.checks import describe


class ConvSignature(NamedTuple):
    """The names under which a layer takes what a block can give it."""

    edge_attr: str | None
    needs_edge_attr: bool
    takes_pos: bool
    takes_batch: bool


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
        raise ValueError(f"`conv` needs {sorted(unknown)}; a block has only x, edge_index, edge_attr, pos and batch")
    needs = name in required or isinstance(conv, GINEConv)
    return ConvSignature(name, needs, "pos" in parameters, "batch" in parameters)


def take_edges(
    context: Context, signature: ConvSignature, neighborhood: Neighborhood | None, edge_dim: int | None, hands_on: bool
) -> tuple[Tensor, Tensor | None]:
    """The `edge_index` and `edge_attr` for `conv`. What is not for the attention too leaves the `context`.

    If it `hands_on`, an attention along the same graph gets that prepared, and need not check or search again.
    """
    (mask, edge_index), given, clouds = context.masks(), context.given, context.tokens.clouds
    edge_index, graph = attribute(context.data, "edge_index", edge_index), mask
    if edge_index is not None:
        graph = shared(read_graph, edge_index, clouds, clouds)
    elif isinstance(mask, Graph):
        shared(read_mask, "mask", mask, clouds, clouds, 1, False)
    elif mask is None and neighborhood is not None and is_local(neighborhood):
        graph = shared(search, context.tokens, given.pos, neighborhood)
        hands_on = hands_on and given.bias is None and given.edge_shift is None  # A search has to refuse those.
    if not isinstance(graph, Graph):
        raise ValueError("`conv` needs a graph: pass `edge_index`, or use a KNN or Radius neighborhood")
    if graph.cutoff is not None:
        raise ValueError("`conv` would jump at a smooth cutoff, since it cannot fade; pass it its own `edge_index`")

    edge_attr = context.features_of(mask if edge_index is None else edge_index) if signature.edge_attr else None
    attended = edge_index if mask is None else mask
    if edge_dim is not None or signature.edge_attr:
        given = given._replace(edge_attr=context.features_of(attended) if edge_dim else None)
    if hands_on and mask is None and (edge_index is None or neighborhood is None):
        given = given._replace(mask=graph, edge_index=None)
    elif mask is not None or neighborhood is not None:
        given = given._replace(mask=mask, edge_index=None)
    elif given.mask is None:
        given = given._replace(edge_index=edge_index)
    context.given, context.data = given, None
    return graph.edge_index, None if edge_attr is None else check_edge_rows(edge_attr, graph)


def run_conv(
    conv: nn.Module, signature: ConvSignature, x: Tensor, edge_index: Tensor, edge_attr: Tensor | None, context: Context
) -> Tensor:
    """`conv` on the real rows and the edges among them. Padding gets zeros."""
    tokens, given = context.tokens, context.given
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
    corners = cloud_extremes(real, clouds, "amin").nan_to_num(posinf=0) if len(pos) else 0
    return (pos - corners).to(x.dtype)
