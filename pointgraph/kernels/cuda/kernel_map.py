"""A convolution's kernel map: the row under each tap, and a schedule that lets tiles of rows skip absent taps.

A voxel of a real scan has 3 to 8 of 27 taps, but a tile of rows in any order has nearly all. Sorted by the taps that
they have, a tile needs 6 to 14.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.errors import KernelError

SHORT_TILE = 64
TALL_FROM = 2**16
"""With this many voxels, tiles of twice the rows still fill the GPU, and read the weights half as often."""
_PLACES = 128  # Of a program that searches or ranks.
_SCANNED_TILES = 1024  # At a time.


class Schedule(NamedTuple):
    """All int32. The lists have room for short tiles, so that their shapes follow from the table's alone."""

    order: Tensor
    """`(N,)`: the row at each place."""
    table: Tensor
    """`(taps, N)`: the row under each tap of each place, or -1."""
    taps_of_tile: Tensor
    """`(tiles, 1 + taps)`: how many taps a tile has, then those."""
    tiles_of_tap: Tensor
    """`(taps, 1 + tiles)`: how many tiles have a tap, then those."""


def tile_rows(count: int) -> int:
    """Rows in a tile of the schedule for `count` voxels."""
    return 2 * SHORT_TILE if count >= TALL_FROM else SHORT_TILE


@triton.jit(do_not_specialize=["count", "halvings", "x_step", "y_step"])
def _match_lines(table, keys, order, count, halvings, x_step, y_step, SIZE: tl.constexpr, PLACES: tl.constexpr):
    """The taps of one line along z have consecutive keys, so one binary search finds them all."""
    program = tl.program_id(0).to(tl.int64)
    line, own = program % (SIZE * SIZE), program // (SIZE * SIZE) * PLACES + tl.arange(0, PLACES)
    shift = (line // SIZE - SIZE // 2) * x_step + (line % SIZE - SIZE // 2) * y_step - SIZE // 2
    wanted, row = tl.load(keys + own, own < count, 0) + shift, tl.load(order + own, own < count, 0)
    place = tl.zeros([PLACES], tl.int64)
    for halving in range(halvings):
        ahead = place + (1 << (halvings - 1 - halving))
        is_below = (ahead <= count) & (tl.load(keys + ahead - 1, ahead <= count, 0) < wanted)
        place = tl.where(is_below, ahead, place)
    for step in tl.static_range(SIZE):
        is_found = (place < count) & (tl.load(keys + place, place < count, 0) == wanted + step)
        source = tl.load(order + place, is_found, -1).to(tl.int32)
        tl.store(table + (line * SIZE + step) * count + row, source, own < count)
        place += is_found.to(tl.int64)


def fill_table(table: Tensor, keys: Tensor, order: Tensor, x_step: int, y_step: int, size: int) -> None:
    """See `find_taps`. `keys` are sorted and distinct, and `order` has their rows."""
    count = len(keys)
    arguments = table, keys, order, count, count.bit_length(), x_step, y_step, size, _PLACES
    launch.launch(_match_lines, -(-count // _PLACES) * size * size, keys, *arguments)


@triton.jit(do_not_specialize=["count"])
def _rank_rows(table, ranks, count, TAPS: tl.constexpr, PLACES: tl.constexpr):
    """The place of each row's set of taps in Gray code, whose neighbours differ in one. Past 31, taps share bits."""
    row = tl.program_id(0).to(tl.int64) * PLACES + tl.arange(0, PLACES)
    bits = tl.zeros([PLACES], tl.int32)
    for tap in range(TAPS):
        is_found = tl.load(table + tap * count.to(tl.int64) + row, row < count, -1) >= 0
        bits |= is_found.to(tl.int32) << (tap // ((TAPS + 30) // 31))
    for step in tl.static_range(5):
        bits ^= bits >> (1 << step)
    tl.store(ranks + row, bits, row < count)


@triton.jit(do_not_specialize=["count"])
def _list_taps(table, order, schedule, has_tap, count, TAPS: tl.constexpr, ROWS: tl.constexpr):
    """Put one tile's rows in order, and list its taps. `has_tap` is `(TAPS, tiles)`."""
    tile = tl.program_id(0).to(tl.int64)
    place, listed = tile * ROWS + tl.arange(0, ROWS), schedule.taps_of_tile + tile * (1 + TAPS)
    row, found = tl.load(order + place, place < count, 0), tl.zeros([], tl.int32)
    tl.store(schedule.order + place, row.to(tl.int32), place < count)
    for tap in range(TAPS):
        source = tl.load(table + tap * count.to(tl.int64) + row, place < count, -1)
        tl.store(schedule.table + tap * count.to(tl.int64) + place, source, place < count)
        is_used = tl.max(source) >= 0
        tl.store(has_tap + tap * tl.num_programs(0).to(tl.int64) + tile, is_used.to(tl.int32))
        tl.store(listed + 1 + found, tap, is_used)
        found += is_used.to(tl.int32)
    tl.store(listed, found)


@triton.jit(do_not_specialize=["tiles", "stride"])
def _list_tiles(has_tap, tiles_of_tap, tiles, stride, BLOCK: tl.constexpr):
    tap, found = tl.program_id(0).to(tl.int64), tl.zeros([], tl.int32)
    for first in range(0, tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        is_used = tl.load(has_tap + tap * tiles + tile, tile < tiles, 0)
        tl.store(tiles_of_tap + tap * stride + found + tl.cumsum(is_used, 0), tile, is_used > 0)
        found += tl.sum(is_used)
    tl.store(tiles_of_tap + tap * stride, found)


def empty_schedule(table: Tensor) -> Schedule:
    """Room for the schedule of a `(taps, N)` table."""
    taps, count = table.shape
    tiles = count // SHORT_TILE + 2  # Never one, for which `torch.compile` would make a graph of its own.
    lists = table.new_zeros(tiles, 1 + taps), table.new_zeros(taps, 1 + tiles)
    return Schedule(table.new_empty(count), table.new_empty(taps, count), *lists)


def make_schedule(table: Tensor) -> Schedule:
    """The schedule of a `(taps, N)` table, made with no host sync."""
    schedule = empty_schedule(table)
    try:
        _sort_and_list(table.contiguous(), schedule)
    except KernelError as error:
        error.warn()
        _list_everything(table, schedule)
    return schedule


def _sort_and_list(table: Tensor, schedule: Schedule) -> None:
    (taps, count), rows = table.shape, tile_rows(table.shape[1])
    tiles, lists = -(-count // rows), schedule.tiles_of_tap
    ranks, has_tap = torch.empty_like(schedule.order), table.new_empty(taps, tiles)
    launch.launch(_rank_rows, -(-count // _PLACES), table, table, ranks, count, taps, _PLACES)
    order = ranks.argsort(stable=True)  # Stable, so that every run sums in one order.
    launch.launch(_list_taps, tiles, table, table, order, schedule, has_tap, count, taps, rows, num_warps=1)
    launch.launch(_list_tiles, taps, table, has_tap, lists, tiles, lists.stride(0), _SCANNED_TILES)


def _list_everything(table: Tensor, schedule: Schedule) -> None:
    """A schedule that skips nothing."""
    taps, count = table.shape
    schedule.order.copy_(torch.arange(count, device=table.device))
    schedule.table.copy_(table)
    for lists, length in (schedule.taps_of_tile, taps), (schedule.tiles_of_tap, -(-count // tile_rows(count))):
        lists[:, 0], lists[:, 1 : 1 + length] = length, torch.arange(length, device=table.device)
