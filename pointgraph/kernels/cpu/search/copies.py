"""Setting aside repeated points. Ties go to the lowest row, so only a point's first few copies can be neighbours."""

from functools import cache

import numpy as np
from numpy import ndarray

from pointgraph.kernels.cpu.runtime.jit import Kernel, helper

_COORDINATES_PER_TASK = 2**16


@cache
def _multipliers(dims: int) -> ndarray:
    return np.random.default_rng(0).integers(2**64, size=dims, dtype=np.uint64) | np.uint64(1)


@helper
def _hash(words: ndarray, row: int, multipliers: ndarray) -> np.uint64:
    """32 bits from a row's bit patterns. Both zeros count as one."""
    total, half = np.uint64(0), np.uint64(32)
    for axis in range(np.uint64(words.shape[1])):
        word = words[np.uint64(row), axis]
        word = word if word << np.uint64(1) else np.uint64(0)
        total += (word ^ (word >> half)) * multipliers[axis]
    return total >> half


@helper
def _are_equal(points: ndarray, row: int, other_row: int) -> bool:
    differences = 0
    for axis in range(np.uint64(points.shape[1])):
        differences += points[np.uint64(row), axis] != points[np.uint64(other_row), axis]
    return differences == 0


@Kernel
def _count_copies(
    start: int, stop: int, points: ndarray, ptr: ndarray, rows: ndarray, multipliers: ndarray, copies: ndarray
) -> None:
    """Note at each place how many equal points its cloud has up to there, through a hash table."""
    words = points.view(np.uint64)
    for cloud in range(start, stop):
        slots = 2 * (ptr[cloud + 1] - ptr[cloud])
        last_places, hashes = np.full(slots, -1, np.int32), np.empty(slots, np.uint32)
        for place in range(ptr[cloud], ptr[cloud + 1]):
            code = _hash(words, rows[place], multipliers)
            slot = int(np.int64(code * np.uint64(slots) >> np.uint64(32)))
            copies[place] = 1
            while last_places[slot] >= 0:
                if hashes[slot] == code and _are_equal(points, rows[place], rows[last_places[slot]]):
                    copies[place] += copies[last_places[slot]]
                    break
                slot = slot + 1 if slot + 1 < slots else 0
            last_places[slot], hashes[slot] = place, code


def keep_first(points: ndarray, ptr: ndarray, rows: ndarray, most: int) -> tuple[ndarray, ndarray]:
    """The clouds `ptr` and `rows`, with only the first `most` copies of each point."""
    clouds, copies = len(ptr) - 1, np.empty(len(rows), np.int32)
    grain = 1 + clouds * _COORDINATES_PER_TASK // points.size
    _count_copies.parallel(clouds, grain, points, ptr, rows, _multipliers(points.shape[1]), copies)
    if int(copies.max()) <= most:
        return ptr, rows
    places = np.flatnonzero(copies <= most)
    return np.searchsorted(places, ptr), rows[places]
