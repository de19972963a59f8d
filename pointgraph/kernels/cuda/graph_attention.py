"""Attention over a graph in CSR form, with nothing of size edges x channels.

A program takes a few consecutive (row, head) pairs and walks their edges in blocks, so tiles are
`[PAIRS, EDGES, channels]`. Each output has one writer: there are no atomics, and results are deterministic. Loops
over loaded bounds use `while`, which Triton's interpreter also runs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.operands import Gradients, GraphAttention, Results

DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
SAVED = (2,)
_TILE_ELEMENTS = 2048  # Sixteen for each thread of four warps.
_EDGES_PER_STEP = 4


@triton.jit
def _own_pairs(ptr, rows, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    """This program's rows and heads, which of them exist, and their slots. All offsets are 64-bit."""
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    row, head = pair // HEADS, pair % HEADS
    real = row < rows
    first = tl.load(ptr + row, mask=real, other=0).to(tl.int64)
    return row, head, real, first, tl.load(ptr + row + 1, mask=real, other=0) - first


@triton.jit
def _next_edges(neighbor, edge_id, first, degree, done, EDGES: tl.constexpr):
    """`[PAIRS, EDGES]`: the other ends, the edges' numbers, and which of them exist."""
    rank = done + tl.arange(0, EDGES)[None, :]
    live, slot = rank < degree[:, None], first[:, None] + rank
    other = tl.load(neighbor + slot, mask=live, other=0).to(tl.int64)
    return other, tl.load(edge_id + slot, mask=live, other=0).to(tl.int64), live


@triton.jit
def _read(base, starts, mask, SIZE: tl.constexpr, BLOCK: tl.constexpr, FLOAT: tl.constexpr):
    """`SIZE` channels from each of the two-dimensional `starts`."""
    channel = tl.arange(0, BLOCK)[None, None, :]
    return tl.load(base + starts[:, :, None] + channel, mask=mask[:, :, None] & (channel < SIZE), other=0).to(FLOAT)


@triton.jit
def _write(base, starts, mask, values, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    channel = tl.arange(0, BLOCK)[None, :]
    tl.store(base + starts[:, None] + channel, values.to(base.dtype.element_ty), mask=mask[:, None] & (channel < SIZE))


@triton.jit
def _forward(
    ptr, neighbor, edge_id, rows, query, query_stride, key, key_stride, value, value_stride, bias, keep, edge_query,
    edge_attr, out, edge_out, weights, given_scale: tl.float64, HEADS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, FEATURES: tl.constexpr, FEATURE_BLOCK: tl.constexpr, PAIRS: tl.constexpr, EDGES: tl.constexpr,
    FLOAT: tl.constexpr,
):  # fmt: skip
    row, head, real, first, degree = _own_pairs(ptr, rows, HEADS, PAIRS)
    pair, column, longest = row * HEADS + head, head[:, None] * SIZE, tl.max(degree, 0)
    scale = tl.full([], given_scale, FLOAT)
    q = _read(query, row[:, None] * query_stride + column, real[:, None], SIZE, BLOCK, FLOAT) * scale
    if edge_attr is not None:
        edge_q = _read(edge_query, pair[:, None] * FEATURES, real[:, None], FEATURES, FEATURE_BLOCK, FLOAT) * scale
    top, total = tl.full([PAIRS], float("-inf"), FLOAT), tl.zeros([PAIRS], FLOAT)
    mixed, edge_mixed = tl.zeros([PAIRS, BLOCK], FLOAT), tl.zeros([PAIRS, FEATURE_BLOCK], FLOAT)
    done = 0
    while done < longest:
        source, edge, live = _next_edges(neighbor, edge_id, first, degree, done, EDGES)
        cell = edge * HEADS + head[:, None]
        logit = tl.sum(q * _read(key, source * key_stride + column, live, SIZE, BLOCK, FLOAT), 2)
        values = _read(value, source * value_stride + column, live, SIZE, BLOCK, FLOAT)
        if edge_attr is not None:
            features = _read(edge_attr, edge * FEATURES, live, FEATURES, FEATURE_BLOCK, FLOAT)
            logit += tl.sum(edge_q * features, 2)
        if bias is not None:
            logit += tl.load(bias + cell, mask=live, other=0)
        logit = tl.where(live, logit, float("-inf"))
        if weights is not None:
            tl.store(weights + cell, logit, mask=live)
        new_top = tl.maximum(top, tl.max(logit, 1))
        shift = tl.where(new_top == float("-inf"), 0, new_top)  # A row of -inf gives zeros and not NaN.
        shrink, weight = tl.exp(top - shift), tl.exp(logit - shift[:, None])
        top, total = new_top, total * shrink + tl.sum(weight, 1)
        if keep is not None:
            weight *= tl.load(keep + cell, mask=live, other=0)
        mixed = mixed * shrink[:, None] + tl.sum(weight[:, :, None] * values, 1)
        if edge_attr is not None:
            edge_mixed = edge_mixed * shrink[:, None] + tl.sum(weight[:, :, None] * features, 1)
        done += EDGES
    inverse = 1 / tl.where(total == 0, 1, total)[:, None]
    _write(out, pair * SIZE, real, mixed * inverse, SIZE, BLOCK)
    if edge_attr is not None:
        _write(edge_out, pair * FEATURES, real, edge_mixed * inverse, FEATURES, FEATURE_BLOCK)
    if weights is not None:
        tl.debug_barrier()  # Another thread may have stored the logit that this one normalises.
        top = tl.where(top == float("-inf"), 0, top)
        done = 0
        while done < longest:
            _, edge, live = _next_edges(neighbor, edge_id, first, degree, done, EDGES)
            cells = weights + edge * HEADS + head[:, None]
            logit = tl.load(cells, mask=live, other=float("-inf"))
            tl.store(cells, tl.exp(logit - top[:, None]) * inverse, mask=live)
            done += EDGES


@triton.jit
def _backward_by_target(
    ptr, neighbor, edge_id, rows, key, key_stride, value, value_stride, keep, edge_attr, weights, grad_out,
    grad_edge_out, grad_weights, grad_query, grad_logits, grad_edge_query, given_scale: tl.float64,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, FEATURES: tl.constexpr, FEATURE_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr, EDGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    row, head, real, first, degree = _own_pairs(ptr, rows, HEADS, PAIRS)
    pair, column, longest = row * HEADS + head, head[:, None] * SIZE, tl.max(degree, 0)
    upstream = _read(grad_out, pair[:, None] * SIZE, real[:, None], SIZE, BLOCK, FLOAT)
    if edge_attr is not None:
        edge_upstream = _read(grad_edge_out, pair[:, None] * FEATURES, real[:, None], FEATURES, FEATURE_BLOCK, FLOAT)
    mean = tl.zeros([PAIRS], FLOAT)
    total, edge_total = tl.zeros([PAIRS, BLOCK], FLOAT), tl.zeros([PAIRS, FEATURE_BLOCK], FLOAT)
    for sweep in tl.static_range(2):  # The first finds the mean gradient of the weights, which the second subtracts.
        done = 0
        while done < longest:
            source, edge, live = _next_edges(neighbor, edge_id, first, degree, done, EDGES)
            cell = edge * HEADS + head[:, None]
            grad = tl.sum(upstream * _read(value, source * value_stride + column, live, SIZE, BLOCK, FLOAT), 2)
            if edge_attr is not None:
                features = _read(edge_attr, edge * FEATURES, live, FEATURES, FEATURE_BLOCK, FLOAT)
                grad += tl.sum(edge_upstream * features, 2)
            if keep is not None:
                grad *= tl.load(keep + cell, mask=live, other=0)
            if grad_weights is not None:
                grad += tl.load(grad_weights + cell, mask=live, other=0)
            weight = tl.load(weights + cell, mask=live, other=0)
            if sweep == 0:
                mean += tl.sum(weight * grad, 1)
            else:
                grad = weight * (grad - mean[:, None])
                tl.store(grad_logits + cell, grad, mask=live)
                keys = _read(key, source * key_stride + column, live, SIZE, BLOCK, FLOAT)
                total += tl.sum(grad[:, :, None] * keys, 1)
                if edge_attr is not None:
                    edge_total += tl.sum(grad[:, :, None] * features, 1)
            done += EDGES
    scale = tl.full([], given_scale, FLOAT)
    _write(grad_query, pair * SIZE, real, total * scale, SIZE, BLOCK)
    if edge_attr is not None:
        _write(grad_edge_query, pair * FEATURES, real, edge_total * scale, FEATURES, FEATURE_BLOCK)


@triton.jit
def _backward_by_source(
    ptr, neighbor, edge_id, rows, query, query_stride, keep, weights, grad_out, grad_logits, grad_key, grad_value,
    given_scale: tl.float64, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr, PAIRS: tl.constexpr, EDGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    row, head, real, first, degree = _own_pairs(ptr, rows, HEADS, PAIRS)
    pair, column, longest = row * HEADS + head, head[:, None] * SIZE, tl.max(degree, 0)
    key_total, value_total = tl.zeros([PAIRS, BLOCK], FLOAT), tl.zeros([PAIRS, BLOCK], FLOAT)
    done = 0
    while done < longest:
        target, edge, live = _next_edges(neighbor, edge_id, first, degree, done, EDGES)
        cell = edge * HEADS + head[:, None]
        weight, grad = tl.load(weights + cell, mask=live, other=0), tl.load(grad_logits + cell, mask=live, other=0)
        if keep is not None:
            weight *= tl.load(keep + cell, mask=live, other=0)
        queries = _read(query, target * query_stride + column, live, SIZE, BLOCK, FLOAT)
        upstream = _read(grad_out, target * (HEADS * SIZE) + column, live, SIZE, BLOCK, FLOAT)
        key_total += tl.sum(grad[:, :, None] * queries, 1)
        value_total += tl.sum(weight[:, :, None] * upstream, 1)
        done += EDGES
    _write(grad_key, pair * SIZE, real, key_total * tl.full([], given_scale, FLOAT), SIZE, BLOCK)
    _write(grad_value, pair * SIZE, real, value_total, SIZE, BLOCK)


@triton.jit
def _backward_by_edge(
    ptr, neighbor, edge_id, rows, keep, edge_query, weights, grad_edge_out, grad_logits, grad_edge_attr,
    given_scale: tl.float64, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, FEATURES: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr, PAIRS: tl.constexpr, EDGES: tl.constexpr, FLOAT: tl.constexpr,
):  # fmt: skip
    """The gradient of `edge_attr` sums over heads, so here a program takes whole rows."""
    row, _head, real, first, degree = _own_pairs(ptr, rows, 1, PAIRS)
    scale, longest, feature = tl.full([], given_scale, FLOAT), tl.max(degree, 0), tl.arange(0, FEATURE_BLOCK)
    done = 0
    while done < longest:
        _source, edge, live = _next_edges(neighbor, edge_id, first, degree, done, EDGES)
        total = tl.zeros([PAIRS, EDGES, FEATURE_BLOCK], FLOAT)
        for head in range(HEADS):
            cell, starts = edge * HEADS + head, (row[:, None] * HEADS + head) * FEATURES
            weight, grad = tl.load(weights + cell, mask=live, other=0), tl.load(grad_logits + cell, mask=live, other=0)
            if keep is not None:
                weight *= tl.load(keep + cell, mask=live, other=0)
            total += grad[:, :, None] * scale * _read(edge_query, starts, real[:, None], FEATURES, FEATURE_BLOCK, FLOAT)
            total += weight[:, :, None] * _read(grad_edge_out, starts, real[:, None], FEATURES, FEATURE_BLOCK, FLOAT)
        cells = grad_edge_attr + edge[:, :, None] * FEATURES + feature[None, None, :]
        tl.store(cells, total, mask=live[:, :, None] & (feature < FEATURES)[None, None, :])
        done += EDGES


def _strided(tensor: Tensor) -> tuple[Tensor, int]:
    """`(N, h, d)` as rows with adjacent columns, and their stride. It is copied only if it has to be."""
    rows = tensor.flatten(1)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


def _packed(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _run(
    kernel: triton.JITFunction, adjacency: Sequence[Tensor], query: Tensor, edge_attr: Tensor | None, *arguments: object
) -> None:
    _, heads, size = query.shape
    features = 1 if edge_attr is None else edge_attr.shape[1]
    block, feature_block = triton.next_power_of_2(size), triton.next_power_of_2(features)
    pairs = min(max(_TILE_ELEMENTS // _EDGES_PER_STEP // max(block, feature_block), 1), 128)
    rows = len(adjacency[0]) - 1
    launch.launch(
        kernel, triton.cdiv(rows * (1 if kernel is _backward_by_edge else heads), pairs), *adjacency, rows, *arguments,
        HEADS=heads, SIZE=size, BLOCK=block, FEATURES=features, FEATURE_BLOCK=feature_block, PAIRS=pairs,
        EDGES=_EDGES_PER_STEP, FLOAT=tl.float64 if query.dtype == torch.float64 else tl.float32,
    )  # fmt: skip


def allocate(operands: GraphAttention) -> Results:
    return operands.allocate(with_weights=operands.need_weights or operands.trains)


def forward(operands: GraphAttention, results: Results) -> None:
    query, key, value, bias, edge_query, edge_attr, keep = operands[:7]
    inputs = *_strided(query), *_strided(key), *_strided(value), *_packed(bias, keep, edge_query, edge_attr)
    _run(_forward, operands.by_target, query, edge_attr, *inputs, *results, operands.scale)


def backward(operands: GraphAttention, saved: Sequence[Tensor], grad_results: Results, wanted: list[str]) -> Gradients:
    query, key, value, _, edge_query, edge_attr, keep = operands[:7]
    keep, weights, upstream, grad_edge_out, grad_weights = _packed(keep, *saved, *grad_results)
    upstream = query.new_zeros(query.shape) if upstream is None else upstream
    if edge_query is not None and grad_edge_out is None:
        grad_edge_out = edge_query.new_zeros(edge_query.shape)
    likes = {"query": query, "bias": weights, "edge_query": edge_query, "key": key, "value": value}
    grads = {name: None if like is None else like.new_empty(like.shape) for name, like in likes.items()}
    grad_query, grad_logits, grad_edge_query, grad_key, grad_value = grads.values()
    inputs = *_strided(key), *_strided(value), keep, *_packed(edge_attr), weights, upstream, grad_edge_out, grad_weights
    _run(
        _backward_by_target,
        operands.by_target,
        query,
        edge_attr,
        *inputs,
        grad_query,
        grad_logits,
        grad_edge_query,
        operands.scale,
    )
    inputs = *_strided(query), keep, weights, upstream, grad_logits, grad_key, grad_value
    _run(_backward_by_source, operands.by_source, query, None, *inputs, operands.scale)
    if "edge_attr" in wanted and edge_attr is not None:
        grads["edge_attr"] = edge_attr.new_empty(edge_attr.shape)
        inputs = keep, *_packed(edge_query), weights, grad_edge_out, grad_logits, grads["edge_attr"]
        _run(_backward_by_edge, operands.by_target, query, edge_attr, *inputs, operands.scale)
    return grads
