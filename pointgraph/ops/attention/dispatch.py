"""Choosing a back end. Each is a module whose `run(request, modes)` gives the result, or the reason why it cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pointgraph import kernels
from pointgraph.inputs.clouds import Clouds
from pointgraph.inputs.tokens import as_additive
from pointgraph.ops.attention import fused_graph, fused_groups, padded, scatter, varlen
from pointgraph.ops.attention.request import Request, Result
from pointgraph.patterns import Graph
from pointgraph.patterns.buckets import PaddedGroups
from pointgraph.patterns.dense import pair_places
from pointgraph.patterns.groups import Groups, groups_between
from pointgraph.runtime import settings
from pointgraph.runtime.modes import Modes

_BY_NAME = {"padded": (padded,), "fused": (varlen, fused_groups, fused_graph), "scatter": (scatter,)}
_FOR_GRAPHS = (fused_graph, scatter)
_FOR_GROUPS = (varlen, fused_groups, padded)
_FEW_QUERY_HEADS, _MANY_KEYS = 8192, 2048


@contextmanager
def attention_backend(name: str) -> Iterator[None]:
    """Force a back end for this thread's calls inside the block. One that cannot serve raises with the reason.

    The choice changes speed and memory, never the result.

    Args:
        name: `"padded"`, `"fused"` or `"scatter"`.
    """
    if name not in _BY_NAME:
        raise ValueError(f"unknown attention backend {name!r}; choose one of {tuple(_BY_NAME)}")
    with settings.use(settings.current()._replace(attention_backend=name)):
        yield


def attend(request: Request, modes: Modes | None = None) -> Result:
    """Run `request` on the first back end that can serve it. The `modes` are read now unless they are given."""
    modes = modes or kernels.read_modes(request.query)
    if modes.autocast_dtype is not None:
        with torch.autocast(request.query.device.type, enabled=False):  # Back ends choose their own precision.
            return attend(request, modes._replace(autocast_dtype=None))
    pattern, forced = request.pattern, modes.attention_backend
    if isinstance(pattern, Graph) and request.key_bias is not None:
        by_edge = request.key_bias.to(request.precise_dtype)[pattern.edge_index[0], None]
        bias = by_edge.expand(-1, request.query.shape[1]) if request.bias is None else request.bias + by_edge
        request = request._replace(bias=bias, key_bias=None)
    if isinstance(pattern, PaddedGroups):
        return _attend_in_one_batch(request, pattern.tensors())
    if isinstance(pattern, Groups) and pattern.key_rows is not None:
        may_read_in_place = forced in (None, "fused") and pattern.key_starts is not None
        if may_read_in_place and not isinstance(answer := fused_groups.run(request, modes), str):
            return answer
        return attend(_with_keys_at(request, pattern.key_rows, groups_between(pattern.queries, pattern.keys)), modes)
    if isinstance(pattern, Groups) and pattern.mask is not None and pattern.mask.shape[3] == 1:
        return _mask_queries(request, pattern, pattern.mask)
    for backend in _BY_NAME[forced] if forced else _candidates(request):
        if not isinstance(answer := backend.run(request, modes), str):
            return answer
    if isinstance(pattern, Groups):
        return _attend_as_graph(request, pattern)
    raise ValueError(f"the {forced!r} attention backend cannot serve this call: {answer}")


def _candidates(request: Request) -> tuple[ModuleType, ...]:
    if not isinstance(groups := request.pattern, Groups):
        return _FOR_GRAPHS
    if request.query.is_cpu:
        return fused_groups, padded
    if _has_few_queries(request):
        return fused_groups, varlen, padded
    # On a GPU torch's own kernels are the best for dense input, but a mask and key padding would have to be joined.
    suits_torch = groups.is_dense and (groups.mask is None or request.key_bias is None)
    return (padded,) if suits_torch else _FOR_GROUPS


def _has_few_queries(request: Request) -> bool:
    """Whether they would leave most of a GPU idle, unless programs share out the keys as in our kernel."""
    (queries, heads, _), keys = request.query.shape, request.key.shape[0]
    limits = queries * heads <= _FEW_QUERY_HEADS, keys >= _MANY_KEYS, keys >= 8 * queries
    return all(statically_known_true(limit) for limit in limits)  # A compiled graph must not depend on its sizes.


def _with_keys_at(request: Request, rows: Tensor, groups: Groups) -> Request:
    key, value = request.key.index_select(0, rows), request.value.index_select(0, rows)
    key_bias = None if request.key_bias is None else request.key_bias.index_select(0, rows)
    return request._replace(key=key, value=value, key_bias=key_bias, pattern=groups)


def _attend_in_one_batch(request: Request, tables: dict[str, Tensor]) -> Result:
    query_rows, key_rows = tables["query_rows"], tables["key_rows"]
    queries, keys = (Clouds.uniform(rows.shape[0], rows.shape[1], rows.device) for rows in (query_rows, key_rows))
    request = _with_keys_at(request, key_rows.flatten(), groups_between(queries, keys))
    padding = as_additive(tables["key_padding"].flatten())
    key_bias = padding if request.key_bias is None else padding + request.key_bias
    out = attend(request._replace(query=request.query.index_select(0, query_rows.flatten()), key_bias=key_bias)).out
    return Result(out.index_select(0, tables["slots"]))


def _mask_queries(request: Request, groups: Groups, mask: Tensor) -> Result:
    """A mask that is the same for all keys can only shut queries out, so no back end has to write it out."""
    queries = groups.queries
    out, _, weights = attend(request._replace(pattern=groups_between(queries, groups.keys)))
    shut = mask == -torch.inf
    factors = mask.masked_fill(shut, 0) * 0 + 1  # Ones that carry the mask's NaN, and its gradient of zero.
    if weights is not None:
        weights = (weights * factors.to(weights.dtype)).masked_fill(shut, 0)
    shape, rows = (queries.count, -1, queries.longest, 1), (queries.batch, slice(None), queries.ranks)
    return Result(
        (out * factors.expand(shape)[rows].to(out.dtype)).masked_fill(shut.expand(shape)[rows], 0), None, weights
    )


@torch.compiler.disable
def _attend_as_graph(request: Request, groups: Groups) -> Result:
    """Serve groups on a back end for graphs, with an edge for each pair."""
    _, heads, size = request.query.shape
    graph = groups.as_graph(bytes_per_edge=16 * heads * size)
    cloud, row, column = pair_places(graph.edge_index, groups.queries, groups.keys)
    shape = groups.queries.count, heads, groups.queries.longest, groups.keys.longest
    bias = None if groups.mask is None else groups.mask.expand(shape)[cloud, :, row, column].to(request.precise_dtype)
    out, _, weights = attend(request._replace(pattern=graph, bias=bias))
    if not request.need_weights or weights is None:
        return Result(out)
    in_layout = weights.new_zeros(shape)
    in_layout[cloud, :, row, column] = weights
    return Result(out, None, in_layout)
