"""What the kernels share. All offsets are 64-bit."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def own_rows(ROWS: tl.constexpr):
    """This program's run of rows, as a column."""
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def read(base, starts, real, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`SIZE` adjacent elements from each of a column of `starts`, then zeros."""
    channel = tl.arange(0, BLOCK)[None, :]
    return tl.load(base + starts + channel, real & (channel < SIZE), 0)


@triton.jit
def write(base, starts, real, values, SIZE: tl.constexpr):
    channel = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + starts + channel, values.to(base.dtype.element_ty), real & (channel < SIZE))


@triton.jit
def row_sums(values):
    return tl.sum(values, 1)[:, None]


@triton.jit
def rows_at(order, places, real):
    """As `Layout.rows_at`."""
    return (places if order is None else tl.load(order + places, real, 0)).to(tl.int64)


@triton.jit
def first_tile(ptr, group, TILE: tl.constexpr):
    """Groups are cut into tiles of places. This numbering leaves a few spare, but needs no count from the device."""
    return tl.load(ptr + group) // TILE + group


@triton.jit
def find_tile(ptr, groups, tile, TILE: tl.constexpr):
    """The group of `tile`, the tile's first place, and the group's end. A spare tile starts at or past that end."""
    group, above = tl.zeros([], tl.int64), tl.zeros([], tl.int64) + groups
    while above - group > 1:
        middle = (group + above) // 2
        is_below = first_tile(ptr, middle, TILE) <= tile
        group, above = tl.where(is_below, middle, group), tl.where(is_below, above, middle)
    return group, tl.load(ptr + group) + (tile - first_tile(ptr, group, TILE)) * TILE, tl.load(ptr + group + 1)


@triton.jit
def dropout_factors(row_seeds, column_seeds, p):
    """The same cells as `seeded_dropout` drops. The seeds broadcast against each other."""
    mixed = (row_seeds ^ column_seeds).to(tl.uint32, bitcast=True) * 0x7FEB352D
    mixed = (mixed ^ (mixed >> 15)) * 0x2C1B3C6D
    return tl.where((mixed >> 8).to(tl.float32) >= p * 16777216, 1 / tl.where(p < 1, 1 - p, 1), 0)
