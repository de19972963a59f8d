"""The tiles of attention within groups: where they lie, and their logits.

A program owns one head of a tile of one side of a group, and streams the other side past it. It finds its group from
the bounds alone, so a launch needs no count from the device.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda.tiles import INFINITY, dropout_factors, find_tile, read, write

LOG2_E = tl.constexpr(1.4426950408889634)


class Shape(NamedTuple):
    """The constants of a kernel."""

    heads: int
    size: int
    block: int
    strides: tuple[int, int, int]
    """Between the rows of the queries, the keys and the values."""
    precision: str | None
    is_bare: bool
    """Whether the logits are only the products times a positive scale, which can then wait for the exponential."""
    own: int
    other: int


class Inputs(NamedTuple):
    """The tensors of a `GroupAttention` and its results."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_bias: Tensor | None
    mask: Tensor | None
    mask_strides: tuple[int, ...] | None
    query_ptr: Tensor
    query_order: Tensor | None
    key_ptr: Tensor
    key_order: Tensor | None
    key_starts: Tensor | None
    query_seeds: Tensor | None
    key_seeds: Tensor | None
    out: Tensor
    statistics: Tensor
    """`(N, h, 2)`: each softmax's largest logit, as `logits_of` gives it, and the base-2 logarithm of its sum."""


@triton.jit
def own_tile(ptr, groups, splits, S: tl.constexpr):
    """This program's group, head and split; then the group's first place, the tile's first rank, the group's size."""
    tile, head, split = tl.program_id(0) // S.heads, tl.program_id(0) % S.heads, 0
    if splits is not None:
        tile, split = tile // splits, tile % splits
    group, start, end = find_tile(ptr, groups, tile, S.own)
    first = tl.load(ptr + group)
    return group, head, split, first, (start - first).to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def share_of(first, end, split, splits, S: tl.constexpr):
    """The first and the end rank that this split streams, of a group between the places `first` and `end`."""
    count = (end - first).to(tl.int32)
    if splits is None:
        return 0, count
    else:
        length = tl.cdiv(count, splits * S.other) * S.other
        return tl.minimum(split * length, count), tl.minimum(split * length + length, count)


@triton.jit
def first_key(inputs, group):
    """The place where a group's keys start, borrowed ones included."""
    return tl.load((inputs.key_ptr if inputs.key_starts is None else inputs.key_starts) + group)


@triton.jit
def end_of_loop(start, stop, S: tl.constexpr):
    """Bare logits leave a ragged last tile to a step of its own, so that the loop masks nothing."""
    return stop - (stop - start) % S.other if S.is_bare else stop


@triton.jit
def tile_at(order, first, start, stop, COUNT: tl.constexpr, IS_FULL: tl.constexpr):
    """A tile's rows, their ranks within the group that starts at place `first`, and which of them exist."""
    rank = start + tl.arange(0, COUNT)
    real = tl.full([COUNT], True, tl.int1) if IS_FULL else rank < stop
    # Rows fit 32 bits, and saying so makes each address one instruction.
    row = first.to(tl.int32) + rank if order is None else tl.load(order + first + rank, real, 0).to(tl.int32)
    return row.to(tl.int64), rank.to(tl.int64), real


@triton.jit
def along(tile, AXIS: tl.constexpr):
    """`tile` as columns or as rows."""
    return tl.expand_dims(tile[0], 1 - AXIS), tl.expand_dims(tile[1], 1 - AXIS), tl.expand_dims(tile[2], 1 - AXIS)


@triton.jit
def read_head(base, tile, head, STRIDE: tl.constexpr, S: tl.constexpr):
    return read(base + head * S.size, tile[0][:, None] * STRIDE, tile[2][:, None], S.size, S.block)


@triton.jit
def write_head(base, tile, head, values, STRIDE: tl.constexpr, S: tl.constexpr):
    write(base + head * S.size, tile[0][:, None] * STRIDE, tile[2][:, None], values, S.size)


@triton.jit
def mask_cells(strides, group, head, queries, keys):
    return group * strides[0] + head.to(tl.int64) * strides[1] + queries[1] * strides[2] + keys[1] * strides[3]


@triton.jit
def logits_of(products, inputs, group, head, queries, keys, scale, S: tl.constexpr, IS_FULL: tl.constexpr):
    """`queries` and `keys` lie along the two axes of `products`, in either order. Bare logits are left unscaled."""
    if IS_FULL:
        return products
    else:
        logits, is_open = products if S.is_bare else products * scale, keys[2] & queries[2]
        if inputs.mask is not None:
            cells = mask_cells(inputs.mask_strides, group, head, queries, keys)
            logits += tl.load(inputs.mask + cells, is_open, 0).to(tl.float32)
        if inputs.key_bias is not None:  # Padding stays shut whatever the mask holds.
            bias = tl.load(inputs.key_bias + keys[0], keys[2], 0).to(tl.float32)
            logits, is_open = logits + bias, is_open & (bias != -INFINITY)
        return tl.where(is_open, logits, -INFINITY)


@triton.jit
def exponents(logits, top, scale, S: tl.constexpr):
    """In base 2. Scaling before subtracting would save an instruction, but its rounding overflows for large logits."""
    return (logits - top) * (scale * LOG2_E if S.is_bare else LOG2_E)


@triton.jit
def dropped(values, inputs, head, queries, keys, p, S: tl.constexpr):
    if inputs.query_seeds is not None:
        query_seeds = tl.load(inputs.query_seeds + queries[0] * S.heads + head, queries[2], 0)
        values *= dropout_factors(query_seeds, tl.load(inputs.key_seeds + keys[0] * S.heads + head, keys[2], 0), p)
    return values
