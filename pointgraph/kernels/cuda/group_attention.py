"""FlashAttention within groups of any size (clouds or windows), with nothing padded, sorted or copied.

A program takes one head of a tile of a group's queries, and streams the group's keys past it; or, for their gradients,
the other way round. It finds its group from the bounds alone, so a launch needs no count from the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import block, has_tensor_cores, packed, strided
from pointgraph.kernels.cuda.tiles import INFINITY, dropout_factors, find_tile, read, row_sums, rows_at, write
from pointgraph.kernels.memory import empty_side_by_side, in_memory
from pointgraph.kernels.operands import Gradients, GroupAttention, Results

DTYPES = torch.float16, torch.bfloat16, torch.float32
SAVED = 0, 1
allocate = GroupAttention.allocate
_TILINGS = {
    2: {16: (64, 64, 4), 32: (64, 64, 4), 64: (64, 64, 4), 128: (32, 32, 4), 256: (16, 32, 4)},
    4: {16: (64, 32, 4), 32: (64, 16, 4), 64: (32, 32, 4), 128: (16, 16, 8)},
}
"""Own rows, other rows and warps that fit the registers, by the bytes in a number and the channels in a tile."""


class _Shape(NamedTuple):
    heads: int
    size: int
    block: int
    strides: tuple[int, int, int]
    """Between the rows of the queries, the keys and the values."""
    precision: str | None
    own: int
    other: int


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    key_bias: Tensor | None
    mask: Tensor | None
    query_ptr: Tensor
    query_order: Tensor | None
    key_ptr: Tensor
    key_order: Tensor | None
    query_seeds: Tensor | None
    key_seeds: Tensor | None
    out: Tensor
    statistics: Tensor


@triton.jit
def _own(ptr, groups, S: tl.constexpr):
    """This program's group and head, its tile's first place, and the group's end."""
    group, start, end = find_tile(ptr, groups, tl.program_id(0) // S.heads, S.own)
    return group, tl.program_id(0) % S.heads, start, end


@triton.jit
def _side(ptr, order, group, start, end, COUNT: tl.constexpr):
    """A tile's rows, their ranks within the group, and which of them exist."""
    place = start + tl.arange(0, COUNT)
    return rows_at(order, place, place < end), place - tl.load(ptr + group), place < end


@triton.jit
def _along(side, AXIS: tl.constexpr):
    """`side` as columns or as rows."""
    return tl.expand_dims(side[0], 1 - AXIS), tl.expand_dims(side[1], 1 - AXIS), tl.expand_dims(side[2], 1 - AXIS)


@triton.jit
def _head(base, side, head, STRIDE: tl.constexpr, S: tl.constexpr):
    return read(base, side[0][:, None] * STRIDE + head * S.size, side[2][:, None], S.size, S.block)


@triton.jit
def _write_head(base, side, head, values, STRIDE: tl.constexpr, S: tl.constexpr):
    write(base, side[0][:, None] * STRIDE + head * S.size, side[2][:, None], values, S.size)


@triton.jit
def _cells(strides, group, head, queries, keys):
    return group * strides[0] + head.to(tl.int64) * strides[1] + queries[1] * strides[2] + keys[1] * strides[3]


@triton.jit
def _logits(products, inputs, mask_strides, group, head, queries, keys, scale):
    """`queries` and `keys` lie along the two axes of `products`, in either order."""
    logits, is_open = products * scale, keys[2] & queries[2]
    if inputs.mask is not None:
        logits += tl.load(inputs.mask + _cells(mask_strides, group, head, queries, keys), is_open, 0).to(tl.float32)
    if inputs.key_bias is not None:  # Padding stays shut whatever the mask holds.
        bias = tl.load(inputs.key_bias + keys[0], keys[2], 0).to(tl.float32)
        logits, is_open = logits + bias, is_open & (bias != -INFINITY)
    return tl.where(is_open, logits, -INFINITY)


@triton.jit
def _dropped(values, inputs, head, queries, keys, p, S: tl.constexpr):
    if inputs.query_seeds is not None:
        query_seeds = tl.load(inputs.query_seeds + queries[0] * S.heads + head, queries[2], 0)
        values *= dropout_factors(query_seeds, tl.load(inputs.key_seeds + keys[0] * S.heads + head, keys[2], 0), p)
    return values


@triton.jit
def _weights(logits, inputs, head, queries, S: tl.constexpr):
    statistics = inputs.statistics + 2 * (queries[0] * S.heads + head)
    return tl.exp(logits - tl.load(statistics, queries[2], 0)) * tl.load(statistics + 1, queries[2], 0)


@triton.jit(do_not_specialize=["groups"])
def _forward(inputs, mask_strides, groups, scale, p, S: tl.constexpr):
    group, head, start, end = _own(inputs.query_ptr, groups, S)
    if start < end:
        own = _side(inputs.query_ptr, inputs.query_order, group, start, end, S.own)
        queries, query, key_end = (
            _along(own, 0),
            _head(inputs.query, own, head, S.strides[0], S),
            tl.load(inputs.key_ptr + group + 1),
        )
        top, total = tl.full([S.own, 1], -INFINITY, tl.float32), tl.full([S.own, 1], 0, tl.float32)
        mixed = tl.full([S.own, S.block], 0, tl.float32)
        for place in range(tl.load(inputs.key_ptr + group), key_end, S.other):
            other = _side(inputs.key_ptr, inputs.key_order, group, place, key_end, S.other)
            keys, key = _along(other, 1), _head(inputs.key, other, head, S.strides[1], S)
            products = tl.dot(query, tl.trans(key), input_precision=S.precision)
            logits = _logits(products, inputs, mask_strides, group, head, queries, keys, scale)
            new_top = tl.maximum(top, tl.max(logits, 1)[:, None])
            shift = tl.where(new_top == -INFINITY, 0, new_top)  # A row of -inf gives zeros, and not NaN.
            shrink, weights = tl.exp(top - shift), tl.exp(logits - shift)
            top, total = new_top, total * shrink + row_sums(weights)
            weights, value = (
                _dropped(weights, inputs, head, queries, keys, p, S),
                _head(inputs.value, other, head, S.strides[2], S),
            )
            mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink, input_precision=S.precision)
        inverse = tl.where(total == 0, 0, 1 / tl.where(total == 0, 1, total))
        _write_head(inputs.out, own, head, mixed * inverse, S.heads * S.size, S)
        statistics = tl.where(tl.arange(0, 2)[None, :] == 0, tl.where(top == -INFINITY, 0, top), inverse)
        write(inputs.statistics, 2 * (queries[0] * S.heads + head), queries[2], statistics, 2)


@triton.jit(do_not_specialize=["groups"])
def _backward_by_query(
    inputs, mask_strides, groups, scale, p, tensors, grad_mask_strides, STRIDE: tl.constexpr, S: tl.constexpr
):
    grad_out, means, grad_query, grad_mask = tensors
    group, head, start, end = _own(inputs.query_ptr, groups, S)
    if start < end:
        own = _side(inputs.query_ptr, inputs.query_order, group, start, end, S.own)
        queries, query, key_end = (
            _along(own, 0),
            _head(inputs.query, own, head, S.strides[0], S),
            tl.load(inputs.key_ptr + group + 1),
        )
        upstream, total = _head(grad_out, own, head, S.heads * S.size, S), tl.full([S.own, S.block], 0, tl.float32)
        mean = row_sums(upstream.to(tl.float32) * _head(inputs.out, own, head, S.heads * S.size, S).to(tl.float32))
        tl.store(means + queries[0] * S.heads + head, mean, queries[2])
        for place in range(tl.load(inputs.key_ptr + group), key_end, S.other):
            other = _side(inputs.key_ptr, inputs.key_order, group, place, key_end, S.other)
            keys, key = _along(other, 1), _head(inputs.key, other, head, S.strides[1], S)
            products = tl.dot(query, tl.trans(key), input_precision=S.precision)
            weights = _weights(
                _logits(products, inputs, mask_strides, group, head, queries, keys, scale), inputs, head, queries, S
            )
            grad = tl.dot(
                upstream, tl.trans(_head(inputs.value, other, head, S.strides[2], S)), input_precision=S.precision
            )
            grad = weights * (_dropped(grad, inputs, head, queries, keys, p, S) - mean)
            if grad_mask is not None:
                tl.store(grad_mask + _cells(grad_mask_strides, group, head, queries, keys), grad, queries[2] & keys[2])
            total = tl.dot(grad.to(key.dtype), key, total, input_precision=S.precision)
        _write_head(grad_query, own, head, total * scale, STRIDE, S)


@triton.jit(do_not_specialize=["groups"])
def _backward_by_key(inputs, mask_strides, groups, scale, p, tensors, STRIDE: tl.constexpr, S: tl.constexpr):
    grad_out, means, grad_key, grad_value, grad_bias = tensors
    group, head, start, end = _own(inputs.key_ptr, groups, S)
    if start < end:
        own, query_end = (
            _side(inputs.key_ptr, inputs.key_order, group, start, end, S.own),
            tl.load(inputs.query_ptr + group + 1),
        )
        keys, key, value = (
            _along(own, 0),
            _head(inputs.key, own, head, S.strides[1], S),
            _head(inputs.value, own, head, S.strides[2], S),
        )
        key_total, bias_total = tl.full([S.own, S.block], 0, tl.float32), tl.full([S.own, 1], 0, tl.float32)
        value_total = key_total
        for place in range(tl.load(inputs.query_ptr + group), query_end, S.other):
            other = _side(inputs.query_ptr, inputs.query_order, group, place, query_end, S.other)
            queries, query = _along(other, 1), _head(inputs.query, other, head, S.strides[0], S)
            upstream, mean = (
                _head(grad_out, other, head, S.heads * S.size, S),
                tl.load(means + queries[0] * S.heads + head, queries[2], 0),
            )
            products = tl.dot(key, tl.trans(query), input_precision=S.precision)
            weights = _weights(
                _logits(products, inputs, mask_strides, group, head, queries, keys, scale), inputs, head, queries, S
            )
            grad = tl.dot(value, tl.trans(upstream), input_precision=S.precision)
            grad = weights * (_dropped(grad, inputs, head, queries, keys, p, S) - mean)
            weights = _dropped(weights, inputs, head, queries, keys, p, S)
            value_total = tl.dot(weights.to(key.dtype), upstream, value_total, input_precision=S.precision)
            key_total = tl.dot(grad.to(key.dtype), query, key_total, input_precision=S.precision)
            if grad_bias is not None:
                bias_total += row_sums(grad)
        _write_head(grad_key, own, head, key_total * scale, STRIDE, S)
        _write_head(grad_value, own, head, value_total, STRIDE, S)
        if grad_bias is not None:
            tl.store(grad_bias + keys[0] * S.heads + head, bias_total, keys[2])


def serves(query: Tensor) -> bool:
    """Whether tensor cores take these heads."""
    fits = query.dtype in DTYPES and query.shape[2] <= max(_TILINGS[query.dtype.itemsize])
    return fits and has_tensor_cores(query.device)


def _launch(kernel: triton.JITFunction, operands: GroupAttention, results: Results, *arguments: object) -> None:
    query, key, value = map(strided, operands[:3])
    mask = None if operands.mask is None else in_memory(operands.mask)
    inputs = _Inputs._make(
        [query, key, value, packed(operands.key_bias), mask, *map(packed, (*operands[5:11], *results))]
    )
    mask_strides = (
        None
        if mask is None
        else tuple(stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))
    )
    (_, heads, size), groups = query.shape, operands.query_ptr.shape[0] - 1
    side, strides = block(size, 16), (query.stride(0), key.stride(0), value.stride(0))
    own, other, warps = _TILINGS[query.dtype.itemsize][side]
    shape = _Shape(heads, size, side, strides, launch.product_precision(query.dtype), own, other)
    rows = (key if kernel is _backward_by_key else query).shape[0]
    given = inputs, mask_strides, groups, operands.scale, operands.dropout_p, *arguments, shape
    launch.launch(
        kernel,
        (rows // own + groups) * heads if rows else 0,
        query,
        *given,
        num_warps=warps,
        num_stages=3 if other == 64 else 2,
    )


def forward(operands: GroupAttention, results: Results) -> None:
    _launch(_forward, operands, results)


def backward(operands: GroupAttention, saved: Sequence[Tensor], grad_results: Results, wanted: list[str]) -> Gradients:
    (query, key, value), statistics, grad_out = operands[:3], saved[1], packed(grad_results[0])
    (grad_query, grad_key, grad_value), means = (
        empty_side_by_side(query, key, value),
        statistics.new_empty(query.shape[:2]),
    )

    def by_query(part: GroupAttention, grad_mask: Tensor | None) -> None:
        strides = None if grad_mask is None else grad_mask.stride()
        _launch(
            _backward_by_query, part, saved, (grad_out, means, grad_query, grad_mask), strides, grad_query.stride(0)
        )

    grads = {"query": grad_query, "key": grad_key, "value": grad_value, "mask": operands.run_backward(by_query, wanted)}
    grad_bias = statistics.new_empty(key.shape[:2]) if "key_bias" in wanted else None
    _launch(_backward_by_key, operands, saved, (grad_out, means, grad_key, grad_value, grad_bias), grad_key.stride(0))
    return grads if grad_bias is None else grads | {"key_bias": grad_bias.sum(1)}
