"""What a layer's attention takes from the points' coordinates."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pointgraph.geometry.points import as_points, check_points
from pointgraph.inputs.pairs import Pair
from pointgraph.inputs.tokens import Tokens
from pointgraph.layers.context import Cache, Context, Read
from pointgraph.layers.fusion import is_stock
from pointgraph.layers.positions import (
    DistanceEncoding,
    GraphEncoding,
    RelativeEncoding,
    RotaryEncoding,
    edge_ends,
    read_coordinates,
)
from pointgraph.layers.resolvers import inner_module
from pointgraph.ops.attention.multihead import EdgeTerms
from pointgraph.ops.positions import Fade, fade, rotate
from pointgraph.patterns import Graph
from pointgraph.runtime.modes import is_traced


def is_rotary(module: nn.Module) -> bool:
    """Whether a layer's `pos_encoding` is, or wraps, a rotary encoding. Any other is called like a relative one."""
    return inner_module(module, RotaryEncoding) is not None


def rotate_heads(module: nn.Module, context: Context, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a rotary encoding within a layer."""
    if context.edge_shift is not None:
        raise ValueError("rotary positions belong to points, so they cannot take `edge_shift`; use 'relative'")
    if not is_stock(module, RotaryEncoding):
        return module(query, key, _as_given(context))
    settings = "rotary", module.length_scale, module.span, query.shape[1:], query.dtype
    tables = _shared(context, settings, lambda: module.tables(*_coordinates(context)[::-1], query))
    return rotate(query, tables[0]), rotate(key, tables[1])


def encoded_edges(module: nn.Module, context: Context, dtype: torch.dtype) -> EdgeTerms:
    """Apply a graph's encoding within a layer."""
    is_fixed = is_stock(module, RelativeEncoding) or is_stock(module, DistanceEncoding)
    if not is_fixed or not isinstance(module, GraphEncoding):
        shift = {} if context.edge_shift is None else {"edge_shift": context.edge_shift}
        return EdgeTerms(*module(_as_given(context), context.pattern, dtype, **shift))
    features = _shared(
        context,
        (module.shared_as(), dtype),
        lambda: module.features(edge_ends(context.pattern, _coordinates(context), context.edge_shift), dtype),
    )
    return EdgeTerms(features, module.key_weight, module.value_weight)


def fading(context: Context, dtype: torch.dtype) -> Fade | None:
    """How the pattern's edges fade, if it has a cutoff."""
    graph = context.pattern
    if not isinstance(graph, Graph) or (cutoff := graph.cutoff) is None:
        return None

    def work_out() -> Fade:
        ends = edge_ends(graph, _coordinates(context, "a smooth cutoff"), context.edge_shift)
        return fade(ends, cutoff, context.keys.padding, dtype)

    return _shared(context, ("fade", dtype), work_out)


def _coordinates(context: Context, user: str = "`pos_encoding`") -> Pair[Tensor]:
    def read(tokens: Tokens, given: Tensor | None) -> Tensor:
        if given is None:
            raise ValueError(f"{user} needs coordinates: pass `pos`, or a Data object that has it")
        pos = tokens.coordinates(given)
        is_checked = context.is_searched or context.trusts_pos
        return as_points("pos", pos) if is_checked else check_points("pos", pos, may_wait=False)

    targets = read(context.tokens, context.pos)
    if context.sources is None:
        return targets, targets
    return read_coordinates((read(context.sources, context.source_pos), targets))


def _as_given(context: Context) -> Tensor | Pair[Tensor]:
    points = _coordinates(context)
    return points[1] if context.sources is None else points


def _shared(context: Context, settings: object, work_out: Callable[[], Read]) -> Read:
    """Once for all the layers of a stack, unless autograd records it: a checkpoint must then repeat it."""
    given = context.pos, context.source_pos, context.edge_shift
    if any(isinstance(each, Tensor) and each.requires_grad for each in given) or is_traced():
        return work_out()
    context.encodings = context.encodings or Cache()
    return context.encodings.get(settings, work_out)
