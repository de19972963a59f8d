"""What a layer's attention takes from the points' coordinates. The layers of a stack share what no weight enters."""

import torch
from torch import Tensor, nn

from pointgraph.geometry.points import as_points, check_points
from pointgraph.inputs.pairs import Pair
from pointgraph.inputs.sharing import shared
from pointgraph.inputs.tokens import Tokens
from pointgraph.layers.context import Context
from pointgraph.layers.epilogues import read_epilogue
from pointgraph.layers.positions import DistanceEncoding, RelativeEncoding, RotaryEncoding, edge_ends, read_coordinates
from pointgraph.ops.attention.multihead import EdgeTerms
from pointgraph.ops.epilogue import run_epilogue
from pointgraph.ops.positions import Fade, fade, rotate
from pointgraph.runtime.modes import Modes


def rotate_heads(
    module: nn.Module, norms: Pair[nn.Module | None], context: Context, modes: Modes, query: Tensor, key: Tensor
) -> Pair[Tensor]:
    """Apply the queries' and the keys' `norms`, and then a rotary encoding, within a layer."""
    if context.given.edge_shift is not None:
        raise ValueError("rotary positions belong to points, so they cannot take `edge_shift`; use 'relative'")
    (key_pos, query_pos), tables = _coordinates(context), None
    if modes.may_fuse and type(module) is RotaryEncoding:
        tables = module.tables(query, query_pos, key_pos)
    query = norm_and_rotate(query, norms[0], tables and tables[0], modes)
    key = norm_and_rotate(key, norms[1], tables and tables[1], modes)
    return (query, key) if tables else module(query, key, (key_pos, query_pos) if context.sources else query_pos)


def norm_and_rotate(heads: Tensor, norm: nn.Module | None, table: Tensor | None, modes: Modes) -> Tensor:
    """`(N, h, d)` heads after their norm and their rotation, either of which may be absent."""
    if norm is not None and (operands := read_epilogue(norm, heads, modes)):
        return run_epilogue(operands._replace(dtype=heads.dtype, table=table), modes)
    heads = heads if norm is None else norm(heads).to(heads.dtype)
    return heads if table is None else rotate(heads, table, modes)


def encoded_edges(module: nn.Module, context: Context, modes: Modes, dtype: torch.dtype) -> EdgeTerms:
    """Apply a graph's encoding within a layer."""
    (key_pos, query_pos), graph, shift = _coordinates(context), context.pattern, context.given.edge_shift
    if modes.may_fuse and (type(module) is RelativeEncoding or type(module) is DistanceEncoding):
        features = module.features(shared(edge_ends, graph, key_pos, query_pos, shift), dtype, modes)
        return EdgeTerms(features, module.key_weight, module.value_weight)
    pos = (key_pos, query_pos) if context.sources else query_pos
    return EdgeTerms(*module(pos, graph, dtype, **{} if shift is None else {"edge_shift": shift}))


def fading(context: Context, cutoff: float, dtype: torch.dtype) -> Fade:
    """How the edges of a graph with a cutoff fade."""
    ends = shared(edge_ends, context.pattern, *_coordinates(context, "a smooth cutoff"), context.given.edge_shift)
    return shared(fade, ends, cutoff, (context.sources or context).tokens.padding, dtype)


def _coordinates(context: Context, user: str = "`pos_encoding`") -> Pair[Tensor]:
    """The keys' and the queries' coordinates."""
    pos = shared(_read_pos, context.tokens, context.given.pos, context.is_searched, user)
    if (sources := context.sources) is None:
        return pos, pos
    return read_coordinates((_read_pos(sources.tokens, sources.given.pos, context.is_searched, user), pos))


def _read_pos(tokens: Tokens, pos: Tensor | None, is_checked: bool, user: str) -> Tensor:
    if pos is None:
        raise ValueError(f"{user} needs coordinates: pass `pos`, or a Data object that has it")
    pos = tokens.coordinates(pos)
    return as_points("pos", pos) if is_checked else check_points("pos", pos, may_wait=False)
