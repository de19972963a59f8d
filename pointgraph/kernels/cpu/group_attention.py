"""Attention within groups of any size (clouds or windows), with no padding and no matrix of weights.

A tile of queries lies across the vector lanes while blocks of keys stream past, so the running softmax needs no
reduction across lanes. Each output has one writer and a fixed order of summation. Logits are in base 2, whose powers
are the cheapest.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.products import LANES, aligned_empty, multiply, transpose
from pointgraph.kernels.cpu.runtime.jit import DTYPES, Const, Kernel, as_rows, helper, routine
from pointgraph.kernels.cpu.runtime.simd import (
    LOG2_E,
    Lanes,
    exp2,
    full,
    load,
    maximum,
    store,
    sum_runs,
    uniform,
    where,
)
from pointgraph.kernels.memory import empty, unexpanded
from pointgraph.kernels.operands import Gradients, GroupAttention, Results, dropout_scale, precise_dtype

__all__ = ["DTYPES", "allocate", "backward", "forward"]
SAVED = 0, 1
allocate = GroupAttention.allocate
_KEY_BLOCK = 3072 // LANES  # A block's weights take 12 kB, so that backward's two stay in the nearest cache.
_QUERIES_PER_ITEM = 512
_LEAST_WORK, _USUAL_WORK = 2**19, 2**23  # Of a task, in pairs x head size.
_MOST_WORK = 2**29  # Ctrl-C is heard only between tasks.
_USUAL_TASKS = 32  # For each thread.


class _Inputs(NamedTuple):
    """A `GroupAttention` as arrays, with its work cut up by `_plan`. An absent order or bias is empty.

    The mask and the seeds come beside it: Numba leaves out the code for an absent one only if it is an argument.
    """

    items: ndarray
    cuts: ndarray
    query: ndarray
    key: ndarray
    value: ndarray
    bias: ndarray
    query_ptr: ndarray
    query_order: ndarray
    key_ptr: ndarray
    key_order: ndarray
    key_starts: ndarray
    scale: float
    dropout_p: float
    kept_scale: float


@routine
def _aligned_zeros(rows: int, columns: int, like: ndarray) -> ndarray:
    scratch = aligned_empty(rows, columns, like.dtype)
    scratch.fill(0)
    return scratch


@helper
def _row(order: ndarray, place: int) -> np.uint64:
    return np.uint64(order[place] if len(order) else place)


@helper
def _gather(source: ndarray, order: ndarray, first: int, count: int, column: int, head: Lanes, out: ndarray) -> None:
    for i in range(count):
        store(out, i, 0, load(source, _row(order, first + i), column, head))


@helper
def _add_to_logits(logits: ndarray, key: int, natural: Lanes) -> None:
    """Add a term in base e. A finite one stays finite: a row of the lowest number attends to everything alike."""
    highest = full(logits, LANES, np.finfo(logits.dtype).max)
    term = maximum(0 - highest, natural * LOG2_E)
    term = where(natural * 0 == 0, where(term > highest, highest, term), natural)
    store(logits, key, 0, load(logits, key, 0, LANES) + term)


@helper
def _add_bias(bias: ndarray, order: ndarray, first: int, count: int, logits: ndarray) -> None:
    for j in range(count if len(bias) else 0):
        term = bias[_row(order, first + j)]
        if term != 0:
            _add_to_logits(logits, j, full(logits, LANES, term))


@helper
def _add_mask(
    mask: ndarray, used: int, count: int, bias: ndarray, order: ndarray, first: int, scratch: ndarray, logits: ndarray
) -> None:
    transpose(mask, used, count, scratch)
    for j in range(count):
        if not len(bias) or bias[_row(order, first + j)] != -np.inf:  # Padding stays shut whatever the mask holds.
            _add_to_logits(logits, j, load(scratch, j, 0, LANES))


@helper
def _gather_seeds(seeds: ndarray, order: ndarray, first: int, count: int, head: int, scratch: ndarray) -> Lanes:
    for i in range(count):
        scratch[0, i] = seeds[_row(order, first + i), head]
    return load(scratch, 0, 0, LANES)


@helper
def _dropout_factors(query_seeds: Lanes, key_seed: int, p: float, kept_scale: float, zeros: Lanes) -> Lanes:
    """The same pairs as `seeded_dropout` drops."""
    return where(uniform(query_seeds, key_seed, zeros) < np.float32(p), 0, zeros + kept_scale)


@Kernel
def _plan(
    query_ptr: ndarray,
    key_ptr: ndarray,
    key_starts: ndarray,
    heads: int,
    size: int,
    span: int,
    threads: int,
    items: ndarray,
    cuts: ndarray,
) -> int:
    """List items (group, head, first query, last query) and cut them into tasks of similar cost.

    A group that borrows keys follows their owner in one task, since both add to the gradients of those keys.
    """
    groups, count, tasks, work, total = len(query_ptr) - 1, 0, 0, 0, 0
    for group in range(groups):
        total += (query_ptr[group + 1] - query_ptr[group] + LANES) * (key_ptr[group + 1] - key_starts[group] + 16)
    share = total * heads * size // threads
    enough = max(min(share, _USUAL_WORK), _LEAST_WORK, min(share // _USUAL_TASKS, _MOST_WORK))
    for owner in range(groups):
        if key_starts[owner] < key_ptr[owner]:
            continue
        lends = owner + 1 < groups and key_starts[owner + 1] < key_ptr[owner + 1]
        for head in range(heads):
            for group in range(owner, owner + 1 + lends):
                for first in range(query_ptr[group], max(query_ptr[group + 1], query_ptr[group] + 1), span):
                    last = min(first + span, query_ptr[group + 1])
                    items[count, 0], items[count, 1], items[count, 2], items[count, 3] = group, head, first, last
                    count += 1
                    work += (last - first + LANES) * (key_ptr[group + 1] - key_starts[group] + 16) * size
                    if work >= enough and not (lends and last == query_ptr[owner + 1]):
                        tasks, work = tasks + 1, 0
                        cuts[tasks] = count
    cuts[0], cuts[tasks + 1] = 0, count
    return tasks + (work > 0)


@helper
def _most_keys(items: ndarray, first: int, last: int, key_ptr: ndarray, key_starts: ndarray) -> int:
    most = 0
    for item in range(first, last):
        most = max(most, key_ptr[items[item, 0] + 1] - key_starts[items[item, 0]])
    return most


@Kernel
def _forward(
    task: int,
    _: int,
    inputs: _Inputs,
    mask: ndarray | None,
    query_seeds: ndarray | None,
    key_seeds: ndarray | None,
    out: ndarray,
    statistics: ndarray,
    lowest: float,
    size: Const,
    padded: Const,
) -> None:
    items, cuts, query, key, value, bias, query_ptr, query_order, key_ptr, key_order, key_starts = inputs[:11]
    scale, dropout_p, kept_scale = inputs[11:]
    most = _most_keys(items, cuts[task], cuts[task + 1], key_ptr, key_starts)
    keys, values = aligned_empty(most, size, statistics.dtype), aligned_empty(most, size, statistics.dtype)
    rows, weights = _aligned_zeros(LANES, padded, statistics), aligned_empty(_KEY_BLOCK, LANES, statistics.dtype)
    tile, mixed = _aligned_zeros(padded, LANES, statistics), _aligned_zeros(padded, LANES, statistics)
    zeros, head_zeros = full(statistics, LANES, 0), full(statistics, size, 0)
    mask_tile = _aligned_zeros(0 if mask is None else _KEY_BLOCK, LANES, statistics)
    seed_tile = np.zeros((1, LANES), np.int32)
    for item in range(cuts[task], cuts[task + 1]):
        group, head = items[item, 0], items[item, 1]
        first_key, num_keys = key_starts[group], key_ptr[group + 1] - key_starts[group]
        if item == cuts[task] or items[item, 2] == query_ptr[group]:  # Or else the last item had the same keys.
            _gather(key, key_order, first_key, num_keys, head * size, head_zeros, keys)
            _gather(value, key_order, first_key, num_keys, head * size, head_zeros, values)
        for first in range(items[item, 2], items[item, 3], LANES):
            used = min(LANES, items[item, 3] - first)
            if query_seeds is not None:
                seeds = _gather_seeds(query_seeds, query_order, first, used, head, seed_tile)
            _gather(query, query_order, first, used, head * size, head_zeros, rows)
            transpose(rows, used, size, tile)
            for channel in range(size):
                store(tile, channel, 0, load(tile, channel, 0, zeros) * (scale * LOG2_E))
                store(mixed, channel, 0, zeros)
            top, total = zeros + lowest, zeros  # Finite, so that a row of -inf gives zeros and not NaN.
            for block in range(0, num_keys, _KEY_BLOCK):
                count = min(_KEY_BLOCK, num_keys - block)
                peak = multiply(zeros, keys[block:], count, size, tile, 0, weights, False)
                _add_bias(bias, key_order, first_key + block, count, weights)
                if mask is not None:
                    corner = mask[group, head, first - query_ptr[group] :, block:]
                    _add_mask(corner, used, count, bias, key_order, first_key + block, mask_tile, weights)
                if mask is not None or len(bias):
                    peak = top
                    for j in range(count):
                        peak = maximum(load(weights, j, 0, zeros), peak)
                previous, top = top, maximum(peak, top)
                shrink, added = exp2(previous - top), zeros
                for j in range(count):
                    weight = exp2(load(weights, j, 0, zeros) - top)
                    added += weight
                    if key_seeds is not None:
                        seed = key_seeds[_row(key_order, first_key + block + j), head]
                        weight *= _dropout_factors(seeds, seed, dropout_p, kept_scale, zeros)
                    store(weights, j, 0, weight)
                total = total * shrink + added
                for channel in range(size):
                    store(mixed, channel, 0, load(mixed, channel, 0, zeros) * shrink)
                multiply(zeros, values[block:].T, size, count, weights, 0, mixed, True)
            inverse = where(total == 0, 0, 1 / total)
            for channel in range(size):
                store(mixed, channel, 0, load(mixed, channel, 0, zeros) * inverse)
            transpose(mixed, size, used, rows)
            store(weights, 0, 0, top)
            store(weights, 1, 0, inverse)
            for i in range(used):
                row = _row(query_order, first + i)
                store(out, row, head * size, load(rows, i, 0, size))
                statistics[row, 2 * head], statistics[row, 2 * head + 1] = weights[0, i], weights[1, i]


@Kernel
def _backward(
    task: int,
    _: int,
    inputs: _Inputs,
    mask: ndarray | None,
    query_seeds: ndarray | None,
    key_seeds: ndarray | None,
    out: ndarray,
    statistics: ndarray,
    grad_out: ndarray,
    grad_query: ndarray,
    grad_key: ndarray,
    grad_value: ndarray,
    grad_bias: ndarray | None,
    grad_mask: ndarray | None,
    size: Const,
    padded: Const,
    piece: Const,
) -> None:
    items, cuts, query, key, value, bias, query_ptr, query_order, key_ptr, key_order, key_starts = inputs[:11]
    scale, dropout_p, kept_scale = inputs[11:]
    most = _most_keys(items, cuts[task], cuts[task + 1], key_ptr, key_starts)
    keys, values = aligned_empty(most, size, statistics.dtype), aligned_empty(most, size, statistics.dtype)
    grad_keys, grad_values = _aligned_zeros(most, padded, statistics), _aligned_zeros(most, padded, statistics)
    queries, upstream = _aligned_zeros(LANES, padded, statistics), _aligned_zeros(LANES, padded, statistics)
    tile, upstream_tile = _aligned_zeros(padded, LANES, statistics), _aligned_zeros(padded, LANES, statistics)
    weights = aligned_empty(_KEY_BLOCK, LANES, statistics.dtype)
    grads = aligned_empty(_KEY_BLOCK, LANES, statistics.dtype)
    grad_tile, by_query = _aligned_zeros(padded, LANES, statistics), _aligned_zeros(3, LANES, statistics)
    zeros, head_zeros, piece_zeros = full(statistics, LANES, 0), full(statistics, size, 0), full(statistics, piece, 0)
    mask_tile = _aligned_zeros(0 if mask is None else _KEY_BLOCK, LANES, statistics)
    seed_tile = np.zeros((1, LANES), np.int32)
    for item in range(cuts[task], cuts[task + 1]):
        group, head = items[item, 0], items[item, 1]
        column, first_key, num_keys = head * size, key_starts[group], key_ptr[group + 1] - key_starts[group]
        _gather(key, key_order, first_key, num_keys, column, head_zeros, keys)
        _gather(value, key_order, first_key, num_keys, column, head_zeros, values)
        for j in range(num_keys):
            store(grad_keys, j, 0, head_zeros)
            store(grad_values, j, 0, head_zeros)
        for first in range(items[item, 2], items[item, 3], LANES):
            used = min(LANES, items[item, 3] - first)
            if query_seeds is not None:
                seeds = _gather_seeds(query_seeds, query_order, first, used, head, seed_tile)
            _gather(query, query_order, first, used, column, head_zeros, queries)
            _gather(grad_out, query_order, first, used, column, head_zeros, upstream)
            transpose(queries, used, size, tile)
            transpose(upstream, used, size, upstream_tile)
            for channel in range(size):
                store(tile, channel, 0, load(tile, channel, 0, zeros) * (scale * LOG2_E))
                store(grad_tile, channel, 0, zeros)
            for i in range(used):
                row = _row(query_order, first + i)
                by_query[0, i], by_query[1, i] = statistics[row, 2 * head], statistics[row, 2 * head + 1]
                store(by_query, 2, i, sum_runs(load(out, row, column, size) * load(upstream, i, 0, size), 1))
            top, inverse, mean = load(by_query, 0, 0, zeros), load(by_query, 1, 0, zeros), load(by_query, 2, 0, zeros)
            for block in range(0, num_keys, _KEY_BLOCK):
                count = min(_KEY_BLOCK, num_keys - block)
                multiply(zeros, keys[block:], count, size, tile, 0, weights, False)
                _add_bias(bias, key_order, first_key + block, count, weights)
                if mask is not None:
                    corner = mask[group, head, first - query_ptr[group] :, block:]
                    _add_mask(corner, used, count, bias, key_order, first_key + block, mask_tile, weights)
                multiply(zeros, values[block:], count, size, upstream_tile, 0, grads, False)
                for j in range(count):
                    weight = exp2(load(weights, j, 0, zeros) - top) * inverse
                    kept, grad = weight, load(grads, j, 0, zeros)
                    if key_seeds is not None:
                        seed = key_seeds[_row(key_order, first_key + block + j), head]
                        factor = _dropout_factors(seeds, seed, dropout_p, kept_scale, zeros)
                        kept, grad = kept * factor, grad * factor
                    store(weights, j, 0, kept)
                    store(grads, j, 0, weight * (grad - mean))
                if grad_mask is not None:
                    transpose(grads, count, used, grad_mask[group, head, first - query_ptr[group] :, block:])
                if grad_bias is not None:
                    for j in range(count):
                        grad_bias[_row(key_order, first_key + block + j), head] += grads[j, :used].sum()
                multiply(zeros, keys[block:].T, size, count, grads, 0, grad_tile, True)
                for channel in range(0, size, piece):
                    multiply(piece_zeros, weights, count, used, upstream, channel, grad_values[block:], True)
                    multiply(piece_zeros, grads, count, used, queries, channel, grad_keys[block:], True)
            transpose(grad_tile, size, used, queries)
            for i in range(used):
                store(grad_query, _row(query_order, first + i), column, load(queries, i, 0, size) * scale)
        for j in range(num_keys):
            row = _row(key_order, first_key + j)
            key_total, value_total = load(grad_keys, j, 0, size) * scale, load(grad_values, j, 0, size)
            if first_key + j < key_ptr[group]:  # Borrowed: the item before has written its own group's share.
                key_total += load(grad_key, row, column, size)
                value_total += load(grad_value, row, column, size)
            store(grad_key, row, column, key_total)
            store(grad_value, row, column, value_total)


def _launch(kernel: Kernel, span: int, operands: GroupAttention, *arguments: object) -> None:
    (count, heads, size), query_ptr, key_ptr = (
        operands.query.shape,
        operands.query_ptr.numpy(),
        operands.key_ptr.numpy(),
    )
    key_starts = key_ptr if operands.key_starts is None else operands.key_starts.numpy()
    most = (len(query_ptr) + count // span) * heads
    items, cuts = np.empty((most, 4), np.int64), np.empty(most + 2, np.int64)
    tasks = _plan(query_ptr, key_ptr, key_starts, heads, size, span, torch.get_num_threads(), items, cuts)
    query_order = cuts[:0] if operands.query_order is None else operands.query_order.numpy()
    key_order = cuts[:0] if operands.key_order is None else operands.key_order.numpy()
    precise, key_bias, mask = precise_dtype(operands.query), operands.key_bias, operands.mask
    bias = np.empty(0, f"f{precise.itemsize}") if key_bias is None else key_bias.to(precise).numpy(force=True)
    if mask is not None:
        rows = unexpanded(mask).to(precise).expand(-1, -1, -1, mask.shape[3])
        rows = rows if rows.stride(3) == 1 else rows.contiguous()
        mask = rows.expand(len(query_ptr) - 1, heads, count if rows.shape[2] == 1 else -1, -1)
    query, key, value = as_rows(operands.query, operands.key, operands.value)
    assert query is not None and key is not None and value is not None
    inputs = _Inputs(
        items,
        cuts,
        query,
        key,
        value,
        bias,
        query_ptr,
        query_order,
        key_ptr,
        key_order,
        key_starts,
        float(operands.scale),
        float(operands.dropout_p),
        dropout_scale(operands.dropout_p),
    )
    kernel.parallel(tasks, 1, inputs, mask, operands.query_seeds, operands.key_seeds, *arguments)


@cache
def _widths(size: int) -> tuple[Const, Const, Const]:
    """A head's channels, the same rounded up for the scratch space, and how many of them one vector takes."""
    piece = min(LANES, max(8, 1 << (size - 1).bit_length()))
    return Const(size), Const(-(-size // piece) * piece), Const(piece)


def serves(query: Tensor) -> bool:
    """It takes heads of any size."""
    return True


def forward(operands: GroupAttention, results: Results) -> None:
    lowest, widths = torch.finfo(precise_dtype(operands.query)).min, _widths(operands.query.shape[2])[:2]
    _launch(_forward, _QUERIES_PER_ITEM, operands, *as_rows(*results), lowest, *widths)


def backward(operands: GroupAttention, saved: Sequence[Tensor], grad_results: Results, wanted: list[str]) -> Gradients:
    """One item takes all of a group's queries, so it owns the keys."""
    (count, heads, size), statistics = operands.query.shape, saved[1]
    grads = {name: empty(tensor.shape, tensor) for name, tensor in zip(operands._fields, operands[:3], strict=False)}
    grad_bias = statistics.new_zeros(len(operands.key), heads) if "key_bias" in wanted else None
    arrays = *as_rows(*saved, grad_results[0], *grads.values()), grad_bias
    grad_mask = operands.run_backward(
        lambda part, cells: _launch(_backward, count + 1, part, *arrays, cells, *_widths(size)), wanted
    )
    return {**grads, "mask": grad_mask, "key_bias": None if grad_bias is None else grad_bias.sum(1)}
