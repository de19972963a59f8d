"""Attention over a graph in CSR form, which keeps nothing for each edge.

Tiles are `[pairs, channels]`, a pair being a row and a head, sized so that a thread holds one 16-byte vector. Edges are
unrolled and get no axis, so sums over them never leave a thread. Backward works out each weight again from its row's
largest logit and reciprocal sum. Each output has one writer: there are no atomics, and results are deterministic.

Hubs are split. The slots are cut into equal pieces, and a row walks only its first one or two. A launch of the same
kernel beforehand walks the others, and the row adds up their results in order.
"""

# Triton unrolls loops that grow tuples, and allows no annotation for them.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import TYPES, block, packed, strided
from pointgraph.kernels.cuda.tiles import INFINITY, own_rows, read, row_sums, write
from pointgraph.kernels.memory import empty_side_by_side
from pointgraph.kernels.operands import Gradients, GraphAttention, Results, precise_dtype

DTYPES = tuple(TYPES)
SAVED = (3,)
PIECE = 128


class _Shape(NamedTuple):
    heads: int
    size: int
    block: int
    features: int
    strides: tuple[int, int, int]
    """Between the rows of the queries, the keys and the values."""
    precise: tl.dtype
    pairs: int
    unroll: int
    piece: int
    partial_width: int
    """Of one pair's results for a piece."""


class _Rows(NamedTuple):
    """An `Adjacency`, and if there can be hubs, the row that owns each edge and the pieces' results."""

    ptr: Tensor
    neighbor: Tensor
    edge_id: Tensor
    owner: Tensor | None
    partials: Tensor | None


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    edge_query: Tensor | None
    edge_attr: Tensor | None
    dropout: Tensor | None
    statistics: Tensor | None
    """`(N, h, 2)`: each softmax's largest logit and reciprocal sum."""


class _Upstream(NamedTuple):
    out: Tensor
    edge_out: Tensor | None
    weights: Tensor | None
    statistics: Tensor
    """`(N, h, 4)`: each softmax's own two, then the weighted mean of its weights' gradients."""


class _Grads(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    edge_query: Tensor | None
    logits: Tensor | None
    kept_weights: Tensor | None
    """Not a gradient: the weights after dropout, for that of `edge_attr`."""


@triton.jit
def _own(rows, count, S: tl.constexpr, OF_PIECES: tl.constexpr):
    """Columns: this program's rows and heads, which are real, their first and end slots; then the most slots."""
    pair = own_rows(S.pairs)
    item, head = pair // S.heads, (pair % S.heads).to(tl.int32)
    real = item < count
    if OF_PIECES:
        first = (item * S.piece).to(tl.int32)
        row = tl.load(rows.owner + tl.load(rows.edge_id + first, real, 0), real, 0).to(tl.int64)
        real &= first - tl.load(rows.ptr + row, real, 0) >= S.piece
        end = first + tl.where(real, tl.minimum(tl.load(rows.ptr + row + 1, real, 0) - first, S.piece), 0)
    else:
        row, first, end = item, tl.load(rows.ptr + item, real, 0), tl.load(rows.ptr + item + 1, real, 0)
    return row, head, real, first, end, tl.max(end - first)


@triton.jit
def _walked(first, end, S: tl.constexpr):
    """How many of its slots a row walks itself."""
    return tl.minimum(end - first, 2 * S.piece - 1 - (first % S.piece + S.piece - 1) % S.piece)


@triton.jit
def _piece(rows, head, first, end, done, S: tl.constexpr):
    """Where the results of a row's further piece number `done` lie, and whether it has one."""
    piece = (first.to(tl.int64) + 2 * S.piece - 1) // S.piece + done
    return (piece * S.heads + head) * S.partial_width, piece * S.piece < end


@triton.jit
def _keep_piece(rows, real, tiles, S: tl.constexpr):
    """Threads would exchange values if these were wider than the inputs, so beside 16-bit ones they go in halves."""
    start = own_rows(S.pairs) * S.partial_width
    for index in tl.static_range(len(tiles)):
        tile = tl.broadcast_to(tiles[index], S.pairs, S.block)
        if rows.partials.dtype.element_ty == tl.int16:
            tile = tile.to(tl.int32, bitcast=True)
            write(rows.partials, start, real, tile >> 16, S.block)
            start += S.block
        write(rows.partials, start, real, tile, S.block)
        start += S.block


@triton.jit
def _read_piece(rows, start, live, likes, S: tl.constexpr):
    tiles = ()
    for index in tl.static_range(len(likes)):
        tile = read(rows.partials, start, live, S.block, S.block)
        if rows.partials.dtype.element_ty == tl.int16:
            start += S.block
            low = read(rows.partials, start, live, S.block, S.block).to(tl.int32) & 0xFFFF
            tile = (tile.to(tl.int32) << 16 | low).to(tl.float32, bitcast=True)
        tiles += (tl.max(tile, 1)[:, None] if likes[index].shape[1] == 1 else tile,)
        start += S.block
    return tiles


@triton.jit
def _with_pieces(rows, head, first, end, longest, sums, S: tl.constexpr):
    """`sums`, plus those of the rows' further pieces."""
    if rows.partials is not None:
        done = 0
        while done < longest // S.piece:
            start, live = _piece(rows, head, first, end, done, S)
            parts, totals = _read_piece(rows, start, live, sums, S), ()
            for index in tl.static_range(len(sums)):
                totals += (sums[index] + parts[index],)
            sums = totals
            done += 1
    return sums


@triton.jit
def _head(base, row, head, live, STRIDE: tl.constexpr, S: tl.constexpr):
    return read(base, row * STRIDE + head * S.size, live, S.size, S.block).to(S.precise)


@triton.jit
def _features(base, index, live, S: tl.constexpr):
    """Row `index` of a matrix with a column for each edge feature. Without any, a column of zeros."""
    if base is None:
        return tl.full([S.pairs, 1], 0, S.precise)
    else:
        return read(base, index * S.features, live, S.features, S.block).to(S.precise)


@triton.jit
def _edge(rows, slot, live):
    return tl.load(rows.neighbor + slot, live, 0).to(tl.int64), tl.load(rows.edge_id + slot, live, 0).to(tl.int64)


@triton.jit
def _logit(inputs, query, key, edge_query, features, cell, live, scale):
    logit = row_sums(query * key)
    if inputs.edge_attr is not None:
        logit += row_sums(edge_query * features)
    logit *= scale
    if inputs.bias is not None:
        logit += tl.load(inputs.bias + cell, live, 0)
    return tl.where(live, logit, -INFINITY)


@triton.jit
def _dropped(inputs, values, cell, live):
    return values if inputs.dropout is None else values * tl.load(inputs.dropout + cell, live, 0)


@triton.jit
def _weight_gradient(inputs, upstream, grad_out, value, grad_edge_out, features, cell, live):
    grad = row_sums(grad_out * value)
    if inputs.edge_attr is not None:
        grad += row_sums(grad_edge_out * features)
    grad = _dropped(inputs, grad, cell, live)
    return grad if upstream.weights is None else grad + tl.load(upstream.weights + cell, live, 0)


@triton.jit
def _finite(top):
    """A row of -inf gives zeros, and not NaN."""
    return tl.where(top == -INFINITY, 0, top)


@triton.jit(do_not_specialize=["count"])
def _forward(rows, count, inputs, results, given_scale: tl.float64, S: tl.constexpr, OF_PIECES: tl.constexpr):
    out, edge_out, logits_out = results
    row, head, real, first, end, longest = _own(rows, count, S, OF_PIECES)
    pair, degree, scale = row * S.heads + head, _walked(first, end, S), tl.full([], given_scale, S.precise)
    query, edge_query = (
        _head(inputs.query, row, head, real, S.strides[0], S),
        _features(inputs.edge_query, pair, real, S),
    )
    top, total = tl.full([S.pairs, 1], -INFINITY, S.precise), tl.full([S.pairs, 1], 0, S.precise)
    mixed, edge_mixed = tl.zeros_like(query), tl.zeros_like(edge_query)
    done = 0
    while done < tl.minimum(longest, 2 * S.piece):
        edges, new_top = (), top
        for step in tl.static_range(tl.constexpr(S.unroll)):
            live = done + step < degree
            source, edge = _edge(rows, first + done + step, live)
            key, features = (
                _head(inputs.key, source, head, live, S.strides[1], S),
                _features(inputs.edge_attr, edge, live, S),
            )
            logit = _logit(inputs, query, key, edge_query, features, edge * S.heads + head, live, scale)
            if logits_out is not None:
                tl.store(logits_out + edge * S.heads + head, logit, live)
            edges, new_top = edges + ((source, edge, live, features, logit),), tl.maximum(new_top, logit)  # noqa: RUF005
        shrink = tl.exp(top - _finite(new_top))
        top, total, mixed, edge_mixed = new_top, total * shrink, mixed * shrink, edge_mixed * shrink
        for step in tl.static_range(tl.constexpr(S.unroll)):
            source, edge, live, features, logit = edges[step]
            weight = tl.exp(logit - _finite(top))
            total += weight
            weight = _dropped(inputs, weight, edge * S.heads + head, live)
            mixed += weight * _head(inputs.value, source, head, live, S.strides[2], S)
            edge_mixed += weight * features
        done += S.unroll
    if OF_PIECES:
        _keep_piece(rows, real, (mixed, edge_mixed, top, total), S)
    else:
        if rows.partials is not None:
            done = 0
            while done < longest // S.piece:
                start, has_piece = _piece(rows, head, first, end, done, S)
                parts = _read_piece(rows, start, has_piece, (mixed, edge_mixed, top, total), S)
                part_top = tl.where(has_piece, parts[2], -INFINITY)
                joint_top = tl.maximum(top, part_top)
                ours, theirs = tl.exp(top - _finite(joint_top)), tl.exp(part_top - _finite(joint_top))
                mixed, edge_mixed = mixed * ours + parts[0] * theirs, edge_mixed * ours + parts[1] * theirs
                top, total = joint_top, total * ours + parts[3] * theirs
                done += 1
        inverse = tl.where(total == 0, 0, 1 / tl.where(total == 0, 1, total))
        write(out, pair * S.size, real, mixed * inverse, S.size)
        if edge_out is not None:
            write(edge_out, pair * S.features, real, edge_mixed * inverse, S.features)
        if inputs.statistics is not None:
            write(inputs.statistics, 2 * pair, real, tl.where(tl.arange(0, 2)[None, :] == 0, _finite(top), inverse), 2)


@triton.jit(do_not_specialize=["count"])
def _backward_by_target(
    rows,
    count,
    inputs,
    upstream,
    grads,
    given_scale: tl.float64,
    STRIDE: tl.constexpr,
    S: tl.constexpr,
    OF_PIECES: tl.constexpr,
):
    """A logit's gradient is `weight * (grad - mean)`. The mean is known only at the end, so both terms are summed."""
    row, head, real, first, end, longest = _own(rows, count, S, OF_PIECES)
    pair, degree, scale = row * S.heads + head, _walked(first, end, S), tl.full([], given_scale, S.precise)
    query, edge_query = (
        _head(inputs.query, row, head, real, S.strides[0], S),
        _features(inputs.edge_query, pair, real, S),
    )
    grad_out, grad_edge_out = (
        _head(upstream.out, row, head, real, S.heads * S.size, S),
        _features(upstream.edge_out, pair, real, S),
    )
    top, inverse = tl.load(inputs.statistics + 2 * pair, real, 0), tl.load(inputs.statistics + 2 * pair + 1, real, 0)
    total, keys, mean = tl.zeros_like(query), tl.zeros_like(query), tl.zeros_like(top)
    edge_total, edge_keys = tl.zeros_like(edge_query), tl.zeros_like(edge_query)
    done = 0
    while done < tl.minimum(longest, 2 * S.piece):
        live = done < degree
        source, edge = _edge(rows, first + done, live)
        key, value = (
            _head(inputs.key, source, head, live, S.strides[1], S),
            _head(inputs.value, source, head, live, S.strides[2], S),
        )
        features, cell = _features(inputs.edge_attr, edge, live, S), edge * S.heads + head
        weight = tl.exp(_logit(inputs, query, key, edge_query, features, cell, live, scale) - top) * inverse
        grad = tl.where(
            live, weight * _weight_gradient(inputs, upstream, grad_out, value, grad_edge_out, features, cell, live), 0
        )
        total, keys, mean = total + grad * key, keys + weight * key, mean + grad
        edge_total, edge_keys = edge_total + grad * features, edge_keys + weight * features
        done += 1
    sums = total, keys, edge_total, edge_keys, mean
    if OF_PIECES:
        _keep_piece(rows, real, sums, S)
    else:
        total, keys, edge_total, edge_keys, mean = _with_pieces(rows, head, first, end, longest, sums, S)
        column = tl.arange(0, 4)[None, :]
        write(upstream.statistics, 4 * pair, real, tl.where(column == 0, top, tl.where(column == 1, inverse, mean)), 4)
        write(grads.query, row * STRIDE + head * S.size, real, (total - mean * keys) * scale, S.size)
        if grads.edge_query is not None:
            write(grads.edge_query, pair * S.features, real, (edge_total - mean * edge_keys) * scale, S.features)


@triton.jit(do_not_specialize=["count"])
def _backward_by_source(
    rows,
    count,
    inputs,
    upstream,
    grads,
    given_scale: tl.float64,
    STRIDE: tl.constexpr,
    S: tl.constexpr,
    OF_PIECES: tl.constexpr,
):
    row, head, real, first, end, longest = _own(rows, count, S, OF_PIECES)
    degree, scale = _walked(first, end, S), tl.full([], given_scale, S.precise)
    key, value = (
        _head(inputs.key, row, head, real, S.strides[1], S),
        _head(inputs.value, row, head, real, S.strides[2], S),
    )
    key_total, value_total = tl.zeros_like(key), tl.zeros_like(key)
    done = 0
    while done < tl.minimum(longest, 2 * S.piece):
        for step in tl.static_range(tl.constexpr(S.unroll)):
            live = done + step < degree
            target, edge = _edge(rows, first + done + step, live)
            pair, cell = target * S.heads + head, edge * S.heads + head
            query, grad_out = (
                _head(inputs.query, target, head, live, S.strides[0], S),
                _head(upstream.out, target, head, live, S.heads * S.size, S),
            )
            edge_query, grad_edge_out = (
                _features(inputs.edge_query, pair, live, S),
                _features(upstream.edge_out, pair, live, S),
            )
            features = _features(inputs.edge_attr, edge, live, S)
            statistics = upstream.statistics + 4 * pair
            top, inverse, mean = (
                tl.load(statistics, live, 0),
                tl.load(statistics + 1, live, 0),
                tl.load(statistics + 2, live, 0),
            )
            weight = tl.exp(_logit(inputs, query, key, edge_query, features, cell, live, scale) - top) * inverse
            grad = _weight_gradient(inputs, upstream, grad_out, value, grad_edge_out, features, cell, live)
            grad = tl.where(live, weight * (grad - mean), 0)
            weight = _dropped(inputs, weight, cell, live)
            key_total, value_total = key_total + grad * query, value_total + weight * grad_out
            if grads.logits is not None:
                tl.store(grads.logits + cell, grad, live)
            if grads.kept_weights is not None:
                tl.store(grads.kept_weights + cell, weight, live)
        done += S.unroll
    if OF_PIECES:
        _keep_piece(rows, real, (key_total, value_total), S)
    else:
        key_total, value_total = _with_pieces(rows, head, first, end, longest, (key_total, value_total), S)
        write(grads.key, row * STRIDE + head * S.size, real, key_total * scale, S.size)
        write(grads.value, row * STRIDE + head * S.size, real, value_total, S.size)


@triton.jit(do_not_specialize=["count"])
def _backward_by_edge(targets, count, inputs, upstream, grads, out, given_scale: tl.float64, S: tl.constexpr):
    """The gradient of `edge_attr` sums over heads, so here a tile's rows are edges."""
    edge, scale = own_rows(S.pairs), tl.full([], given_scale, S.precise)
    real = edge < count
    target, total = tl.load(targets + edge, real, 0).to(tl.int64), tl.full([S.pairs, S.block], 0, S.precise)
    for head in range(S.heads):
        pair, cell = target * S.heads + head, edge * S.heads + head
        total += tl.load(grads.logits + cell, real, 0) * scale * _features(inputs.edge_query, pair, real, S)
        total += tl.load(grads.kept_weights + cell, real, 0) * _features(upstream.edge_out, pair, real, S)
    write(out, edge * S.features, real, total, S.features)


class Tiling(NamedTuple):
    warps: int
    unroll: int
    """Edges in one step."""


TILINGS = {
    "_forward": Tiling(8, 2),
    "_backward_by_target": Tiling(4, 1),
    "_backward_by_source": Tiling(1, 2),  # With a second warp, Triton 3.6 puts barriers into its loop.
    "_backward_by_edge": Tiling(4, 1),
}


class _Layout(NamedTuple):
    """What the inputs decide of a `_Shape`."""

    dtype: torch.dtype
    heads: int
    size: int
    features: int
    strides: tuple[int, int, int]


@lru_cache(maxsize=1024)
def _plan(layout: _Layout, tiling: Tiling, piece: int, of_pieces: bool) -> tuple[_Shape, dict[str, int | None]]:
    """A kernel's constants, and the compiler's options."""
    dtype, heads, size, features, strides = layout
    side = block(max(size, features))  # Tiles of one shape are spread over the threads alike.
    warp_bytes, pair_bytes = 32 * 16, side * dtype.itemsize
    pairs = max(tiling.warps * warp_bytes // pair_bytes, 1)
    warps = max(tiling.warps, min(pair_bytes // warp_bytes, 8))  # A huge head still gets a vector a thread.
    if of_pieces:  # Only the warps that one pair fills, since most programs find nothing to do.
        warps = max(warps // pairs, 1)
        pairs = max(warps * warp_bytes // pair_bytes, 1)
    precise, width = tl.float64 if dtype is torch.float64 else tl.float32, 5 * side * max(4 // dtype.itemsize, 1)
    shape = _Shape(heads, size, side, features, strides, precise, pairs, tiling.unroll, piece, width)
    return shape, {"num_warps": warps, "maxnreg": launch.register_limit(is_large=features > 0 or side >= 64)}


def _walk(
    kernel: triton.JITFunction, operands: GraphAttention, inputs: _Inputs, layout: _Layout, *arguments: object
) -> None:
    """Launch `kernel` on the hubs' pieces, and then on the rows."""
    query, tiling, by_target = inputs.query, TILINGS[kernel.__name__], kernel is not _backward_by_source
    ptr, neighbor, edge_id = operands.by_target if by_target else operands.by_source
    most, pieces = operands.most_sources if by_target else None, -(-edge_id.shape[0] // PIECE)
    if pieces > 1 and (most is None or most > PIECE):
        shape, options = _plan(layout, tiling, PIECE, True)
        dtype = torch.int16 if layout.dtype.itemsize == 2 else layout.dtype
        partials = query.new_empty(pieces * shape.heads * shape.partial_width, dtype=dtype)
        rows = _Rows(ptr, neighbor, edge_id, operands.edges[int(by_target)], partials)
        programs = -(-pieces * shape.heads // shape.pairs)
        launch.launch(kernel, programs, query, rows, pieces, inputs, *arguments, shape, True, **options)
    else:
        rows = _Rows(ptr, neighbor, edge_id, None, None)
    (shape, options), count = _plan(layout, tiling, PIECE, False), ptr.shape[0] - 1
    programs = -(-count * shape.heads // shape.pairs)
    launch.launch(kernel, programs, query, rows, count, inputs, *arguments, shape, False, **options)


def _inputs(operands: GraphAttention, statistics: Tensor | None) -> tuple[_Inputs, _Layout]:
    query, key, value = strided(operands.query), strided(operands.key), strided(operands.value)
    rest = [None if tensor is None else packed(tensor) for tensor in (*operands[3:7], statistics)]
    features = 0 if operands.edge_attr is None else operands.edge_attr.shape[1]
    _, heads, size = query.shape
    layout = _Layout(query.dtype, heads, size, features, (query.stride(0), key.stride(0), value.stride(0)))
    return _Inputs(query, key, value, *rest), layout


def allocate(operands: GraphAttention) -> Results:
    query, keeps_statistics = operands.query, operands.trains or operands.need_weights
    statistics = query.new_empty((*query.shape[:2], 2), dtype=precise_dtype(query)) if keeps_statistics else None
    return [*operands.allocate(with_weights=operands.need_weights), statistics]


def forward(operands: GraphAttention, results: Results) -> None:
    out, edge_out, weights, statistics = results
    _walk(_forward, operands, *_inputs(operands, statistics), (out, edge_out, weights), operands.scale)
    if weights is not None and statistics is not None:  # They are still logits.
        top, inverse = statistics.index_select(0, operands.edges[1]).unbind(2)
        weights.sub_(top).exp_().mul_(inverse)


def backward(operands: GraphAttention, saved: Sequence[Tensor], grad_results: Results, wanted: list[str]) -> Gradients:
    (statistics,), num_edges = saved, operands.edges.shape[1]
    inputs, layout = _inputs(operands, statistics)
    query, edge_query, edge_attr = inputs.query, inputs.edge_query, inputs.edge_attr
    grad_out, grad_edge_out, grad_weights = map(packed, grad_results[:3])
    if edge_query is not None and grad_edge_out is None:
        grad_edge_out = torch.zeros_like(edge_query)
    grad_out = query.new_zeros(query.shape) if grad_out is None else grad_out
    upstream = _Upstream(grad_out, grad_edge_out, grad_weights, statistics.new_empty(*query.shape[:2], 4))
    grad_query, grad_key, grad_value = empty_side_by_side(query, inputs.key, inputs.value)
    grads = _Grads(
        grad_query,
        grad_key,
        grad_value,
        edge_query=None if edge_query is None else torch.empty_like(edge_query),
        logits=statistics.new_empty(num_edges, layout.heads) if "bias" in wanted or "edge_attr" in wanted else None,
        kept_weights=statistics.new_empty(num_edges, layout.heads) if "edge_attr" in wanted else None,
    )
    _walk(_backward_by_target, operands, inputs, layout, upstream, grads, operands.scale, grad_query.stride(0))
    _walk(_backward_by_source, operands, inputs, layout, upstream, grads, operands.scale, grad_key.stride(0))
    named = grads._asdict() | {"bias": grads.logits}
    if edge_attr is not None and "edge_attr" in wanted:
        named["edge_attr"] = torch.empty_like(edge_attr)
        shape, options = _plan(layout, TILINGS["_backward_by_edge"], PIECE, False)
        arguments = operands.edges[1], num_edges, inputs, upstream, grads, named["edge_attr"], operands.scale, shape
        launch.launch(_backward_by_edge, -(-num_edges // shape.pairs), query, *arguments, **options)
    return named
