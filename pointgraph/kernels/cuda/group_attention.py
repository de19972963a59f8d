"""FlashAttention within groups of any size (clouds or windows), with nothing padded, sorted or copied.

Small heads are limited by the instructions around each exponential, so the loops hold as few as they can. Backward
makes one pass by query and one by key, and needs no atomics. Where one side has too few tiles to fill the GPU, several
programs share the other side, and a second launch joins their results in order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.group_tiles import (
    Inputs,
    Shape,
    along,
    dropped,
    end_of_loop,
    exponents,
    first_key,
    logits_of,
    mask_cells,
    own_tile,
    read_head,
    share_of,
    tile_at,
    write_head,
)
from pointgraph.kernels.cuda.launch import block, has_tensor_cores, packed, strided
from pointgraph.kernels.cuda.partial_sums import add_up
from pointgraph.kernels.cuda.tiles import own_rows, read, row_sums, write
from pointgraph.kernels.memory import empty_side_by_side, in_memory
from pointgraph.kernels.operands import Gradients, GroupAttention, Results

DTYPES = torch.float16, torch.bfloat16, torch.float32
SAVED = 0, 1
allocate = GroupAttention.allocate
LOWEST = tl.constexpr(-3.4028234663852886e38)
"""Where the largest logit starts. It is finite, so that a row of -inf gives zeros and not NaN."""
_LEAST_SCALE = 2.0**-100  # Of bare logits: it must stay positive in float32.
_MOST_BARE_BYTES = 128  # Of a head. Matmuls limit larger ones, whose registers have no room for a second step.
_LEAST_SHARE = 1024  # Rows that one split streams.
_LONG_GROUP = 128  # Rows, on average.
_JOINED_CELLS = 512  # Of a program that joins splits.


class Tiling(NamedTuple):
    own: int
    other: int
    warps: int
    stages: int


TILINGS = {
    (2, 16): Tiling(64, 64, 4, 3),
    (2, 32): Tiling(64, 64, 4, 3),
    (2, 64): Tiling(64, 32, 4, 3),
    (2, 128): Tiling(32, 32, 4, 2),
    (2, 256): Tiling(16, 32, 4, 2),
    (4, 16): Tiling(64, 32, 4, 2),
    (4, 32): Tiling(64, 16, 4, 2),
    (4, 64): Tiling(32, 32, 8, 2),
    (4, 128): Tiling(16, 16, 8, 2),
}
"""What fits the registers, by the bytes in a number and the channels in a tile."""
LONG_TILINGS = {
    ("_forward", 2, 16): Tiling(128, 64, 4, 3),
    ("_backward_by_query", 2, 16): Tiling(128, 64, 4, 3),
    ("_backward_by_key", 2, 16): Tiling(128, 64, 4, 3),
    ("_forward", 2, 32): Tiling(128, 64, 4, 3),
    ("_forward", 2, 64): Tiling(64, 64, 4, 3),
    ("_backward_by_query", 2, 64): Tiling(64, 64, 4, 3),
}
"""For bare logits in long groups, without dropout. Larger tiles spread a step's own cost over more exponentials."""


@triton.jit
def _forward_step(state, own, inputs, first, start, stop, scale, p, S: tl.constexpr, IS_FULL: tl.constexpr):
    top, total, mixed = state
    group, head, queries, query = own
    other = tile_at(inputs.key_order, first, start, stop, S.other, IS_FULL)
    keys, key = along(other, 1), read_head(inputs.key, other, head, S.strides[1], S)
    products = tl.dot(query, tl.trans(key), input_precision=S.precision)
    logits = logits_of(products, inputs, group, head, queries, keys, scale, S, IS_FULL)
    new_top = tl.maximum(top, tl.max(logits, 1)[:, None])
    shrink, weights = tl.exp2(exponents(top, new_top, scale, S)), tl.exp2(exponents(logits, new_top, scale, S))
    value = read_head(inputs.value, other, head, S.strides[2], S)
    kept = dropped(weights, inputs, head, queries, keys, p, S).to(value.dtype)
    return new_top, total * shrink + row_sums(weights), tl.dot(kept, value, mixed * shrink, input_precision=S.precision)


@triton.jit
def _write_columns(starts, real, columns):
    """One at a time: for AMD's gfx11, a matmul's results cannot become a tile that is this narrow."""
    for index in tl.static_range(len(columns)):
        tl.store(starts + index, columns[index], real)


@triton.jit
def _finish(inputs, pair, real, state, S: tl.constexpr):
    """Write the output and the statistics of a column of pairs, a pair being a row and a head."""
    top, total, mixed = state
    total = tl.where(total == 0, 1, total)
    write(inputs.out, pair * S.size, real, mixed * (1 / total), S.size)
    _write_columns(inputs.statistics + 2 * pair, real, (top, tl.log2(total)))


@triton.jit(do_not_specialize=["groups", "count", "splits"])
def _forward(inputs, groups, count, splits, scale, p, parts, S: tl.constexpr):
    """With `splits`, it fills `(splits, N, h, size + 2)` `parts`: weighted values, the top logit and the sum."""
    group, head, split, own_first, own_start, own_count = own_tile(inputs.query_ptr, groups, splits, S)
    if own_start < own_count:
        tile = tile_at(inputs.query_order, own_first, own_start, own_count, S.own, False)
        own = group, head, along(tile, 0), read_head(inputs.query, tile, head, S.strides[0], S)
        first = first_key(inputs, group)
        start, stop = share_of(first, tl.load(inputs.key_ptr + group + 1), split, splits, S)
        loop_end = end_of_loop(start, stop, S)
        top, total = tl.full([S.own, 1], LOWEST, tl.float32), tl.full([S.own, 1], 0, tl.float32)
        state = top, total, tl.full([S.own, S.block], 0, tl.float32)
        for rank in range(start, loop_end, S.other):
            state = _forward_step(state, own, inputs, first, rank, stop, scale, p, S, S.is_bare)
        if S.is_bare and loop_end < stop:
            state = _forward_step(state, own, inputs, first, loop_end, stop, scale, p, S, False)
        pair, real = tile[0][:, None] * S.heads + head, tile[2][:, None]
        if splits is None:
            _finish(inputs, pair, real, state, S)
        else:
            cell = (split.to(tl.int64) * count * S.heads + pair) * (S.size + 2)
            write(parts, cell, real, state[2], S.size)
            _write_columns(parts + cell + S.size, real, (state[0], state[1]))


@triton.jit(do_not_specialize=["pairs", "splits"])
def _join_splits(inputs, pairs, splits, scale, parts, S: tl.constexpr):
    pair = own_rows(S.own)
    real = pair < pairs
    top, total = tl.full([S.own, 1], LOWEST, tl.float32), tl.full([S.own, 1], 0, tl.float32)
    mixed, cell = tl.full([S.own, S.block], 0, tl.float32), pair * (S.size + 2)
    for _ in range(splits):
        part_top = tl.load(parts + cell + S.size, real, 0)
        new_top = tl.maximum(top, part_top)
        ours, theirs = tl.exp2(exponents(top, new_top, scale, S)), tl.exp2(exponents(part_top, new_top, scale, S))
        mixed = mixed * ours + read(parts, cell, real, S.size, S.block) * theirs
        top, total = new_top, total * ours + tl.load(parts + cell + S.size + 1, real, 0) * theirs
        cell += pairs.to(tl.int64) * (S.size + 2)
    _finish(inputs, pair, real, (top, total, mixed), S)


class _Upstream(NamedTuple):
    out: Tensor
    terms: Tensor
    """`(h, N, 4)`, by place: each softmax's two statistics, then the weighted mean of its weights' gradients."""


@triton.jit
def _terms_of(upstream, count, head, first):
    """Where a head's terms lie from place `first` on."""
    return upstream.terms + 4 * (head * count.to(tl.int64) + first)


@triton.jit
def _query_step(total, own, inputs, mask_grad, first, start, stop, scale, p, S: tl.constexpr, IS_FULL: tl.constexpr):
    group, head, queries, query, grad_out, top, log_sum, mean = own
    other = tile_at(inputs.key_order, first, start, stop, S.other, IS_FULL)
    keys, key = along(other, 1), read_head(inputs.key, other, head, S.strides[1], S)
    products = tl.dot(query, tl.trans(key), input_precision=S.precision)
    logits = logits_of(products, inputs, group, head, queries, keys, scale, S, IS_FULL)
    weights = tl.exp2(exponents(logits, top, scale, S) - log_sum)
    value = read_head(inputs.value, other, head, S.strides[2], S)
    grad = tl.dot(grad_out, tl.trans(value), input_precision=S.precision)
    grad = weights * (dropped(grad, inputs, head, queries, keys, p, S) - mean)
    if mask_grad is not None:
        tl.store(mask_grad[0] + mask_cells(mask_grad[1], group, head, queries, keys), grad, queries[2] & keys[2])
    return tl.dot(grad.to(key.dtype), key, total, input_precision=S.precision)


@triton.jit(do_not_specialize=["groups", "count", "splits"])
def _backward_by_query(
    inputs, groups, count, splits, scale, p, upstream, grad_query, mask_grad, STRIDE: tl.constexpr, S: tl.constexpr
):
    """`mask_grad` is a tensor and its strides. With `splits`, `grad_query` has `count` rows for each."""
    group, head, split, own_first, own_start, own_count = own_tile(inputs.query_ptr, groups, splits, S)
    if own_start < own_count:
        tile = tile_at(inputs.query_order, own_first, own_start, own_count, S.own, False)
        queries, query = along(tile, 0), read_head(inputs.query, tile, head, S.strides[0], S)
        grad_out = read_head(upstream.out, tile, head, S.heads * S.size, S)
        out = read_head(inputs.out, tile, head, S.heads * S.size, S)
        statistics = inputs.statistics + 2 * (queries[0] * S.heads + head)
        top, log_sum = tl.load(statistics, queries[2], 0), tl.load(statistics + 1, queries[2], 0)
        mean = row_sums(grad_out.to(tl.float32) * out.to(tl.float32))
        terms = _terms_of(upstream, count, head, own_first) + 4 * queries[1]
        _write_columns(terms, queries[2] & (split == 0), (top, log_sum, mean))

        own, first = (group, head, queries, query, grad_out, top, log_sum, mean), first_key(inputs, group)
        start, stop = share_of(first, tl.load(inputs.key_ptr + group + 1), split, splits, S)
        loop_end, total = end_of_loop(start, stop, S), tl.full([S.own, S.block], 0, tl.float32)
        for rank in range(start, loop_end, S.other):
            total = _query_step(total, own, inputs, mask_grad, first, rank, stop, scale, p, S, S.is_bare)
        if S.is_bare and loop_end < stop:
            total = _query_step(total, own, inputs, mask_grad, first, loop_end, stop, scale, p, S, False)
        if splits is not None:
            grad_query += split.to(tl.int64) * count * STRIDE
        write_head(grad_query, tile, head, total * scale, STRIDE, S)


@triton.jit
def _key_step(totals, own, inputs, upstream, first, start, stop, scale, p, S: tl.constexpr, IS_FULL: tl.constexpr):
    key_total, value_total, bias_total = totals
    group, head, keys, key, value, num_queries = own
    other = tile_at(inputs.query_order, first, start, stop, S.other, IS_FULL)
    queries, query = along(other, 1), read_head(inputs.query, other, head, S.strides[0], S)
    grad_out = read_head(upstream.out, other, head, S.heads * S.size, S)
    # As one tile: Triton 3.6 would have each thread load separate vectors again for itself.
    terms = _terms_of(upstream, num_queries, head, first + start)
    terms = read(terms, 4 * tl.arange(0, S.other)[:, None], other[2][:, None], 4, 4)
    even, odd = tl.split(tl.reshape(terms, S.other, 2, 2))
    top, mean = tl.split(even)
    log_sum, _ = tl.split(odd)
    products = tl.dot(key, tl.trans(query), input_precision=S.precision)
    logits = logits_of(products, inputs, group, head, queries, keys, scale, S, IS_FULL)
    weights = tl.exp2(exponents(logits, top[None, :], scale, S) - log_sum[None, :])
    kept = dropped(weights, inputs, head, queries, keys, p, S).to(key.dtype)
    value_total = tl.dot(kept, grad_out, value_total, input_precision=S.precision)
    grad = tl.dot(value, tl.trans(grad_out), input_precision=S.precision)
    grad = weights * (dropped(grad, inputs, head, queries, keys, p, S) - mean[None, :])
    if inputs.key_bias is not None:
        bias_total += row_sums(grad)
    return tl.dot(grad.to(key.dtype), query, key_total, input_precision=S.precision), value_total, bias_total


@triton.jit
def _meet_borrowers(totals, own, inputs, upstream, groups, own_first, split, splits, scale, p, S: tl.constexpr):
    """Keys that the next group borrows meet its queries here, so that each gradient still has one writer."""
    group, keys = own[0], own[2]
    borrower = tl.minimum(group + 1, groups - 1)
    is_lent = keys[2] & (borrower > group) & (own_first + keys[1] >= tl.load(inputs.key_starts + borrower))
    if tl.max(is_lent.to(tl.int32)) > 0:
        first = tl.load(inputs.query_ptr + borrower)
        start, stop = share_of(first, tl.load(inputs.query_ptr + borrower + 1), split, splits, S)
        lent = tl.zeros_like(totals[0]), tl.zeros_like(totals[1]), tl.zeros_like(totals[2])
        for rank in tl.range(start, stop, S.other, num_stages=1):
            lent = _key_step(lent, own, inputs, upstream, first, rank, stop, scale, p, S, False)
        totals = (
            totals[0] + tl.where(is_lent, lent[0], 0),
            totals[1] + tl.where(is_lent, lent[1], 0),
            totals[2] + tl.where(is_lent, lent[2], 0),
        )
    return totals


@triton.jit(do_not_specialize=["groups", "count", "splits", "num_queries"])
def _backward_by_key(
    inputs, groups, count, splits, scale, p, upstream, num_queries, grads, STRIDE: tl.constexpr, S: tl.constexpr
):
    """`grads` have `count` rows for each of the `splits`."""
    grad_key, grad_value, grad_bias = grads
    group, head, split, own_first, own_start, own_count = own_tile(inputs.key_ptr, groups, splits, S)
    if own_start < own_count:
        tile = tile_at(inputs.key_order, own_first, own_start, own_count, S.own, False)
        keys, key = along(tile, 0), read_head(inputs.key, tile, head, S.strides[1], S)
        own = group, head, keys, key, read_head(inputs.value, tile, head, S.strides[2], S), num_queries
        zeros = tl.full([S.own, S.block], 0, tl.float32)
        totals = zeros, zeros, tl.full([S.own, 1], 0, tl.float32)
        first = tl.load(inputs.query_ptr + group)
        start, stop = share_of(first, tl.load(inputs.query_ptr + group + 1), split, splits, S)
        loop_end = end_of_loop(start, stop, S)
        for rank in range(start, loop_end, S.other):
            totals = _key_step(totals, own, inputs, upstream, first, rank, stop, scale, p, S, S.is_bare)
        if S.is_bare and loop_end < stop:
            totals = _key_step(totals, own, inputs, upstream, first, loop_end, stop, scale, p, S, False)
        if inputs.key_starts is not None:
            totals = _meet_borrowers(totals, own, inputs, upstream, groups, own_first, split, splits, scale, p, S)
        skipped = 0 if splits is None else split.to(tl.int64) * count
        write_head(grad_key + skipped * STRIDE, tile, head, totals[0] * scale, STRIDE, S)
        write_head(grad_value + skipped * STRIDE, tile, head, totals[1], STRIDE, S)
        if grad_bias is not None:
            tl.store(grad_bias + (skipped + keys[0]) * S.heads + head, totals[2], keys[2])


def serves(query: Tensor) -> bool:
    """Whether tensor cores take these heads."""
    fits = query.dtype in DTYPES and query.shape[2] <= 512 // query.dtype.itemsize
    return fits and has_tensor_cores(query.device)


def _inputs(operands: GroupAttention, results: Results) -> Inputs:
    mask, mask_strides = operands.mask, None
    if mask is not None:
        mask = in_memory(mask)
        mask_strides = tuple(stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))
    layouts = operands.query_ptr, operands.query_order, operands.key_ptr, operands.key_order, operands.key_starts
    rest = *layouts, operands.query_seeds, operands.key_seeds, *results
    return Inputs._make(
        [
            *map(strided, operands[:3]),
            None if operands.key_bias is None else packed(operands.key_bias),
            mask,
            mask_strides,
            *[None if tensor is None else tensor.contiguous() for tensor in rest],
        ]
    )


class _Pass(NamedTuple):
    """How one kernel is launched."""

    programs: int
    splits: int | None
    arguments: tuple[object, ...]
    """Those that all three kernels start with."""
    shape: Shape
    options: dict[str, int | None]


@lru_cache(maxsize=1024)
def _shape(
    dtype: torch.dtype, heads: int, size: int, strides: tuple[int, int, int], is_bare: bool, own: int, other: int
) -> Shape:
    return Shape(heads, size, block(size, 16), strides, launch.product_precision(dtype), is_bare, own, other)


def _plan(kernel: triton.JITFunction, operands: GroupAttention, inputs: Inputs, may_split: bool = True) -> _Pass:
    query, key, scale = inputs.query, inputs.key, float(operands.scale)
    (num_queries, heads, size), groups = query.shape, inputs.query_ptr.shape[0] - 1
    count, streamed = (key.shape[0], num_queries) if kernel is _backward_by_key else (num_queries, key.shape[0])
    has_terms = inputs.mask is not None or inputs.key_bias is not None
    is_bare = not has_terms and scale > _LEAST_SCALE and size * query.element_size() <= _MOST_BARE_BYTES
    kind = query.element_size(), block(size, 16)
    tiling = TILINGS[kind]
    if is_bare and inputs.query_seeds is None and count >= _LONG_GROUP * groups:
        tiling = LONG_TILINGS.get((kernel.__name__, *kind), tiling)
    programs = (count // tiling.own + groups) * heads if count else 0
    most_splits = min(launch.PROGRAMS_TO_FILL // programs, streamed // (groups * _LEAST_SHARE)) if programs else 0
    splits = most_splits if may_split and most_splits > 1 else None
    strides = query.stride(0), key.stride(0), inputs.value.stride(0)
    return _Pass(
        programs * (splits or 1),
        splits,
        (inputs, groups, count, splits, scale, float(operands.dropout_p)),
        _shape(query.dtype, heads, size, strides, is_bare, tiling.own, tiling.other),
        {"num_warps": tiling.warps, "num_stages": tiling.stages, "maxnreg": launch.register_limit(kind[1] >= 64)},
    )


def forward(operands: GroupAttention, results: Results) -> None:
    inputs = _inputs(operands, results)
    programs, splits, arguments, shape, options = _plan(_forward, operands, inputs)
    query, pairs = inputs.query, inputs.query.shape[0] * shape.heads
    parts = None if splits is None else inputs.statistics.new_empty(splits, pairs, shape.size + 2)
    launch.launch(_forward, programs, query, *arguments, parts, shape, **options)
    if splits is not None:
        shape = shape._replace(own=_JOINED_CELLS // shape.block)
        programs = -(-pairs // shape.own)
        launch.launch(_join_splits, programs, query, inputs, pairs, splits, float(operands.scale), parts, shape)


def _by_query(
    operands: GroupAttention, inputs: Inputs, upstream: _Upstream, grad: Tensor, cells: Tensor | None
) -> None:
    """`cells` takes the mask's gradient. That comes a few groups at a time, and `add_up` would erase the rest."""
    programs, splits, arguments, shape, options = _plan(_backward_by_query, operands, inputs, may_split=cells is None)
    target = grad if splits is None else upstream.terms.new_empty(splits, *grad.shape)
    mask_grad = None if cells is None else (cells, cells.stride())
    arguments = *arguments, upstream, target, mask_grad, target.stride(-3), shape
    launch.launch(_backward_by_query, programs, grad, *arguments, **options)
    if splits is not None:
        add_up(target, grad)


def _by_key(
    operands: GroupAttention, inputs: Inputs, upstream: _Upstream, grads: Sequence[Tensor], needs_bias: bool
) -> Tensor | None:
    """Fill the gradients of the keys and the values, and return that of `key_bias`."""
    programs, splits, arguments, shape, options = _plan(_backward_by_key, operands, inputs)
    key = inputs.key
    targets = grads if splits is None else upstream.terms.new_empty(2, splits, *key.shape).unbind()
    grad_bias = upstream.terms.new_empty(splits or 1, *key.shape[:2]) if needs_bias else None
    arguments = *arguments, upstream, inputs.query.shape[0], (*targets, grad_bias), targets[0].stride(-3), shape
    launch.launch(_backward_by_key, programs, key, *arguments, **options)
    if splits is not None:
        for parts, grad in zip(targets, grads, strict=True):
            add_up(parts, grad)
    return None if grad_bias is None else grad_bias.sum((0, 2))


def backward(operands: GroupAttention, saved: Results, grad_results: Sequence[Tensor], wanted: list[str]) -> Gradients:
    inputs = _inputs(operands, saved)
    count, heads, _ = inputs.query.shape
    upstream = _Upstream(grad_results[0].contiguous(), inputs.statistics.new_empty(heads, count, 4))
    grad_query, grad_key, grad_value = empty_side_by_side(*inputs[:3])

    def by_query(part: GroupAttention, cells: Tensor | None) -> None:
        _by_query(part, inputs if part is operands else _inputs(part, saved), upstream, grad_query, cells)

    grad_mask = operands.run_backward(by_query, wanted)
    grad_bias = _by_key(operands, inputs, upstream, (grad_key, grad_value), "key_bias" in wanted)
    return {"query": grad_query, "key": grad_key, "value": grad_value, "mask": grad_mask, "key_bias": grad_bias}
