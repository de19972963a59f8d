"""Attention over a graph in CSR form, with nothing of size edges x channels.

Per-edge tensors stay in the caller's edge order and are reached through `edge_id`. Each output row has one writer and
a fixed order of summation, so results do not depend on the number of threads.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.runtime import threads
from pointgraph.kernels.cpu.runtime.jit import DTYPES, Const, Kernel, as_rows
from pointgraph.kernels.cpu.runtime.simd import (
    LOG2_E,
    exp2,
    full,
    load,
    prefetch,
    repeat,
    store,
    sum_runs,
    sum_tiles,
    tile,
    where,
)
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Gradients, GraphAttention, Results

__all__ = ["DTYPES", "allocate", "backward", "forward"]
SAVED = (2,)
allocate = GraphAttention.allocate
# Channels in one pass over a row's edges. With 16 registers some sums spill, but the passes wait on memory, so narrower
# ones are slower.
_MOST_CHANNELS = 128
_LEAST_WORK, _USUAL_WORK = 2**17, 2**21  # Of a task, in edges x channels.
_LOOKAHEAD = 16  # Edges between asking for a row and using it.


@Kernel
def _forward(
    start: int,
    stop: int,
    ptr: ndarray,
    neighbor: ndarray,
    edge_id: ndarray,
    query: ndarray,
    key: ndarray,
    value: ndarray,
    bias: ndarray,
    dropout: ndarray,
    edge_query: ndarray | None,
    edge_attr: ndarray | None,
    out: ndarray,
    edge_out: ndarray | None,
    weights: ndarray,
    scale: float,
    lowest: float,
    heads: Const,
    size: Const,
    width: Const,
    features: Const,
    edge_width: Const,
    pack: Const,
    pack_width: Const,
) -> None:
    degree = 0
    for row in range(start, stop):
        degree = max(degree, ptr[row + 1] - ptr[row])
    scratch = np.empty((1, (degree + pack) * heads), weights.dtype)
    last_slot = len(neighbor) - 1
    for row in range(start, stop):
        first, count = ptr[row], ptr[row + 1] - ptr[row]
        for head in range(0, weights.shape[1], heads):
            column = head * size
            q = load(query, row, column, width) * scale
            if edge_attr is not None:
                edge_q = load(edge_query, row, head * features, edge_width) * scale
            top = full(weights, heads, lowest)  # Finite, so that a row of -inf gives zeros and not NaN.
            for i in range(count):
                prefetch(key, neighbor[np.uint64(min(first + i + _LOOKAHEAD, last_slot))], column, width)
                prefetch(value, neighbor[np.uint64(first + i)], column, width)
                logit = sum_runs(q * load(key, neighbor[np.uint64(first + i)], column, width), heads)
                if edge_attr is not None:
                    logit += sum_runs(
                        edge_q * tile(load(edge_attr, edge_id[np.uint64(first + i)], 0, features), heads), heads
                    )
                if len(bias):
                    logit += load(bias, edge_id[np.uint64(first + i)], head, heads)
                store(scratch, 0, i * heads, logit)
                top = where(logit > top, logit, top)

            store(scratch, 0, count * heads, full(weights, pack_width, -np.inf))
            totals = full(weights, pack_width, 0)
            for i in range(0, count, pack):
                packed = exp2((load(scratch, 0, i * heads, pack_width) - tile(top, pack)) * LOG2_E)
                store(scratch, 0, i * heads, packed)
                totals += packed
            total = sum_tiles(totals, heads)
            inverse = where(total == 0, 0, 1 / total)

            mixed = full(weights, width, 0)
            edge_mixed = full(weights, edge_width, 0)
            for i in range(count):
                edge = edge_id[np.uint64(first + i)]
                weight = load(scratch, 0, i * heads, heads) * inverse
                if len(weights):
                    store(weights, edge, head, weight)
                if len(dropout):
                    weight *= load(dropout, edge, head, heads)
                mixed += repeat(weight, size) * load(value, neighbor[np.uint64(first + i)], column, width)
                if edge_attr is not None:
                    edge_mixed += repeat(weight, features) * tile(load(edge_attr, edge, 0, features), heads)
            store(out, row, column, mixed)
            if edge_attr is not None:
                store(edge_out, row, head * features, edge_mixed)


@Kernel
def _backward_by_target(
    start: int,
    stop: int,
    ptr: ndarray,
    neighbor: ndarray,
    edge_id: ndarray,
    key: ndarray,
    value: ndarray,
    dropout: ndarray,
    edge_query: ndarray | None,
    edge_attr: ndarray | None,
    weights: ndarray,
    grad_out: ndarray,
    grad_edge_out: ndarray | None,
    grad_weights: ndarray,
    grad_query: ndarray,
    grad_logits: ndarray,
    grad_edge_query: ndarray,
    grad_edge_attr: ndarray,
    scale: float,
    heads: Const,
    size: Const,
    width: Const,
    features: Const,
    edge_width: Const,
) -> None:
    last_slot = len(neighbor) - 1
    for row in range(start, stop):
        for head in range(0, weights.shape[1], heads):
            column = head * size
            upstream = load(grad_out, row, column, width)
            if edge_attr is not None:
                edge_upstream = load(grad_edge_out, row, head * features, edge_width)
                edge_q = load(edge_query, row, head * features, edge_width) * scale
            mean = full(weights, heads, 0)
            for slot in range(ptr[row], ptr[row + 1]):
                prefetch(value, neighbor[np.uint64(min(slot + _LOOKAHEAD, last_slot))], column, width)
                prefetch(key, neighbor[np.uint64(slot)], column, width)
                edge = edge_id[np.uint64(slot)]
                grad = sum_runs(upstream * load(value, neighbor[np.uint64(slot)], column, width), heads)
                if edge_attr is not None:
                    grad += sum_runs(edge_upstream * tile(load(edge_attr, edge, 0, features), heads), heads)
                if len(dropout):
                    grad *= load(dropout, edge, head, heads)
                if len(grad_weights):
                    grad += load(grad_weights, edge, head, heads)
                store(grad_logits, edge, head, grad)
                mean += grad * load(weights, edge, head, heads)

            total = full(weights, width, 0)
            edge_total = full(weights, edge_width, 0)
            for slot in range(ptr[row], ptr[row + 1]):
                edge = edge_id[np.uint64(slot)]
                weight = load(weights, edge, head, heads)
                grad = weight * (load(grad_logits, edge, head, heads) - mean)
                store(grad_logits, edge, head, grad)
                total += repeat(grad, size) * load(key, neighbor[np.uint64(slot)], column, width)
                if edge_attr is not None:
                    edge_total += repeat(grad, features) * tile(load(edge_attr, edge, 0, features), heads)
                    if len(grad_edge_attr):
                        if len(dropout):
                            weight *= load(dropout, edge, head, heads)
                        by_head = repeat(grad, features) * edge_q + repeat(weight, features) * edge_upstream
                        so_far = load(grad_edge_attr, edge, 0, features) if head else full(weights, features, 0)
                        store(grad_edge_attr, edge, 0, so_far + sum_tiles(by_head, features))
            store(grad_query, row, column, total * scale)
            if edge_attr is not None:
                store(grad_edge_query, row, head * features, edge_total * scale)


@Kernel
def _backward_by_source(
    start: int,
    stop: int,
    ptr: ndarray,
    neighbor: ndarray,
    edge_id: ndarray,
    query: ndarray,
    dropout: ndarray,
    weights: ndarray,
    grad_out: ndarray,
    grad_logits: ndarray,
    grad_key: ndarray,
    grad_value: ndarray,
    scale: float,
    heads: Const,
    size: Const,
    width: Const,
) -> None:
    last_slot = len(neighbor) - 1
    for row in range(start, stop):
        for head in range(0, weights.shape[1], heads):
            column = head * size
            key_total = full(weights, width, 0)
            value_total = full(weights, width, 0)
            for slot in range(ptr[row], ptr[row + 1]):
                ahead = min(slot + _LOOKAHEAD, last_slot)
                prefetch(query, neighbor[np.uint64(ahead)], column, width)
                prefetch(grad_out, neighbor[np.uint64(ahead)], column, width)
                prefetch(weights, edge_id[np.uint64(ahead)], head, heads)
                prefetch(grad_logits, edge_id[np.uint64(ahead)], head, heads)
                edge, target = edge_id[np.uint64(slot)], neighbor[np.uint64(slot)]
                weight = load(weights, edge, head, heads)
                if len(dropout):
                    weight *= load(dropout, edge, head, heads)
                key_total += repeat(load(grad_logits, edge, head, heads), size) * load(query, target, column, width)
                value_total += repeat(weight, size) * load(grad_out, target, column, width)
            store(grad_key, row, column, key_total * scale)
            store(grad_value, row, column, value_total)


@cache
def _no_weights(heads: int, dtype: torch.dtype) -> tuple[ndarray, float]:
    """An empty table of weights, and the lowest number of its type.

    The table stands for any absent per-edge tensor, so that one compiled kernel serves with and without it.
    """
    precise = torch.promote_types(dtype, torch.float32)
    return np.empty((0, heads), f"f{precise.itemsize}"), torch.finfo(precise).min


@cache
def _shape_constants(num_heads: int, size: int, features: int) -> tuple[Const, ...]:
    """Heads handled at once; a head's and their joint width, in channels and in edge features; edges in one `exp`."""
    most = max(_MOST_CHANNELS // max(size, features), 1)
    heads = next(count for count in range(min(most, 16), 0, -1) if num_heads % count == 0)
    pack = 1 << (16 // heads).bit_length() - 1
    return tuple(map(Const, (heads, size, heads * size, features, heads * features, pack, pack * heads)))


def _launch(kernel: Kernel, adjacency: Sequence[Tensor], channels: int, *arguments: object) -> None:
    rows = adjacency[0].shape[0] - 1
    tasks = threads.count_tasks((adjacency[1].shape[0] + rows) * channels, _LEAST_WORK, _USUAL_WORK)
    kernel.parallel(rows, rows // tasks + 1, *adjacency, *arguments)


def forward(operands: GraphAttention, results: Results) -> None:
    query, key, value, bias, edge_query, edge_attr, dropout = operands[:7]
    (out, edge_out, weights), (_, heads, size) = results, query.shape
    absent, lowest = _no_weights(heads, query.dtype)
    arrays = as_rows(query, key, value, edge_query, edge_attr, out, edge_out)
    per_edge = absent if bias is None else bias.contiguous(), absent if dropout is None else dropout.contiguous()
    arguments = *arrays[:3], *per_edge, *arrays[3:], absent if weights is None else weights, operands.scale, lowest
    constants = _shape_constants(heads, size, 1 if edge_attr is None else edge_attr.shape[1])
    _launch(_forward, operands.by_target, heads * size, *arguments, *constants)


def backward(operands: GraphAttention, saved: Sequence[Tensor], grad_results: Results, wanted: list[str]) -> Gradients:
    query, key, value, _, edge_query, edge_attr, dropout = operands[:7]
    (weights,), (grad_out, grad_edge_out, grad_weights), (count, heads, size) = saved, grad_results, query.shape
    features = 0 if edge_attr is None else edge_attr.shape[1]
    if edge_query is not None and grad_edge_out is None:
        grad_edge_out = torch.zeros_like(edge_query)
    grads = {
        "query": empty(query.shape, query),
        "bias": empty(weights.shape, weights),
        "edge_query": empty((count, heads, features), query),
        "edge_attr": empty((len(weights) if "edge_attr" in wanted else 0, features), weights),
        "key": empty(key.shape, key),
        "value": empty(value.shape, value),
    }
    *of_targets, grad_key, grad_value = as_rows(*grads.values())
    grad_logits, constants = of_targets[1], _shape_constants(heads, size, max(features, 1))
    absent, weights = _no_weights(heads, query.dtype)[0], weights.contiguous()
    factors = absent if dropout is None else dropout.contiguous()
    grad_out = torch.zeros_like(query) if grad_out is None else grad_out
    queries, keys, values, edge_queries, edge_rows, upstream, edge_upstream = as_rows(
        query, key, value, edge_query, edge_attr, grad_out, grad_edge_out
    )
    given = upstream, edge_upstream, absent if grad_weights is None else grad_weights.contiguous()
    arguments = keys, values, factors, edge_queries, edge_rows, weights, *given, *of_targets, operands.scale
    _launch(_backward_by_target, operands.by_target, heads * size, *arguments, *constants[:5])
    arguments = queries, factors, weights, upstream, grad_logits, grad_key, grad_value, operands.scale
    _launch(_backward_by_source, operands.by_source, heads * size, *arguments, *constants[:3])
    return grads
