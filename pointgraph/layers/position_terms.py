"""What a layer's attention takes from the points' coordinates. The layers of a stack share what no weight enters."""

import torch
from torch import Tensor, nn

from pointgraph.geometry.points import as_points
from pointgraph.inputs.pairs import Pair
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Tokens
from pointgraph.layers.context import Context
from pointgraph.layers.positions import (
    DistanceEncoding,
    RelativeEncoding,
    RotaryEncoding,
    edge_ends,
    read_coordinates,
    rotary_table,
)
from pointgraph.ops.attention.multihead import EdgeTerms
from pointgraph.ops.positions import Fade, distance_features, fade, offset_features, rotate
from pointgraph.runtime.checks import check_finite
from pointgraph.runtime.modes import Modes


def rotate_heads(module: nn.Module, context: Context, modes: Modes, query: Tensor, key: Tensor) -> Pair[Tensor]:
    """Apply a rotary encoding within a layer."""
    if context.given.edge_shift is not None:
        raise ValueError("rotary positions belong to points, so they cannot take `edge_shift`; use 'relative'")
    key_pos, query_pos = _coordinates(context)
    if not modes.may_fuse or type(module) is not RotaryEncoding:
        return module(query, key, query_pos if context.keys is context.queries else (key_pos, query_pos))
    settings = module.length_scale, module.span, query.shape[1], query.shape[2], query.dtype
    table = shared(rotary_table, query_pos, *settings)
    key_table = table if key_pos is query_pos else rotary_table(key_pos, *settings)
    return rotate(query, table, modes), rotate(key, key_table, modes)


def encoded_edges(module: nn.Module, context: Context, modes: Modes, dtype: torch.dtype) -> EdgeTerms:
    """Apply a graph's encoding within a layer."""
    (key_pos, query_pos), graph, shift = _coordinates(context), context.pattern, context.given.edge_shift
    ends = shared(edge_ends, graph, key_pos, query_pos, shift)
    if modes.may_fuse and type(module) is RelativeEncoding:
        features = shared(offset_features, ends, module.pos_dim, module.length_scale, dtype, modes)
    elif modes.may_fuse and type(module) is DistanceEncoding:
        features = shared(distance_features, ends, module.key_weight.shape[1], module.length_scale, dtype)
    else:
        pos = query_pos if context.keys is context.queries else (key_pos, query_pos)
        return EdgeTerms(*module(pos, graph, dtype, **{} if shift is None else {"edge_shift": shift}))
    return EdgeTerms(features, module.key_weight, module.value_weight)


def fading(context: Context, cutoff: float, dtype: torch.dtype) -> Fade:
    """How the edges of a graph with a cutoff fade."""
    ends = shared(edge_ends, context.pattern, *_coordinates(context, "a smooth cutoff"), context.given.edge_shift)
    return shared(fade, ends, cutoff, context.keys.padding, dtype)


def _coordinates(context: Context, user: str = "`pos_encoding`") -> Pair[Tensor]:
    """The keys' and the queries' coordinates."""
    if context.given.pos is None or context.key_pos is None:
        raise ValueError(f"{user} needs coordinates: pass `pos`, or a Data object that has it")
    pos = shared(_read_pos, context.queries, context.given.pos, context.is_searched)
    if context.keys is context.queries:
        return pos, pos
    return read_coordinates((_read_pos(context.keys, context.key_pos, context.is_searched), pos))


def _read_pos(tokens: Tokens, pos: Tensor, is_checked: bool) -> Tensor:
    pos = as_points("pos", tokens.coordinates(pos))
    if not is_checked:
        check_finite("pos", pos, may_wait=False)
    return pos
