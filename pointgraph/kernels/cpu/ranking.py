"""Selecting and sorting pairs of a key and a row, which lie in two arrays. Equal keys are ordered by row."""

import numpy as np
from numpy import ndarray

from pointgraph.kernels.cpu.runtime.jit import helper, routine

_SHORT_RUN = 12  # Insertion sorts this many faster than partitions do.


@helper
def precedes(key: float, row: int, other_key: float, other_row: int) -> bool:
    return (key < other_key) | ((key == other_key) & (row < other_row))


@helper
def _partition(keys: ndarray, rows: ndarray, begin: int, end: int) -> int:
    """Move one pair to its final place, with the smaller ones before it. Returns that place."""
    # The median of three pseudo-random pairs: no ordinary input makes this quadratic.
    span = np.uint64(end - begin)
    state = (span + np.uint64(begin) * np.uint64(40503)) * np.uint64(6364136223846793005)
    a = np.uint64(begin) + (((state >> np.uint64(48)) * span) >> np.uint64(16))
    b = np.uint64(begin) + ((((state >> np.uint64(32)) & np.uint64(65535)) * span) >> np.uint64(16))
    c, last = np.uint64((begin + end) // 2), np.uint64(end - 1)
    a, b = (a, b) if keys[a] < keys[b] else (b, a)
    chosen = a if keys[c] < keys[a] else (b if keys[c] > keys[b] else c)
    pivot, pivot_row = keys[chosen], rows[chosen]
    keys[chosen], rows[chosen] = keys[last], rows[last]
    cut = np.uint64(begin)
    for place in range(np.uint64(begin), last):  # Swapping every time beats a mispredicted branch.
        key, row = keys[place], rows[place]
        keys[place], rows[place] = keys[cut], rows[cut]
        keys[cut], rows[cut] = key, row
        cut += np.uint64(precedes(key, row, pivot, pivot_row))
    keys[last], rows[last] = keys[cut], rows[cut]
    keys[cut], rows[cut] = pivot, pivot_row
    return int(np.int64(cut))


@routine
def select(keys: ndarray, rows: ndarray, begin: int, end: int, nth: int) -> None:
    """Put the pair that belongs at place `nth` there, and the smaller ones before it."""
    while end - begin > 1:
        place = _partition(keys, rows, begin, end)
        if place == nth:
            return
        begin, end = (place + 1, end) if place < nth else (begin, place)


@helper
def sort_by_insertion(keys: ndarray, rows: ndarray, count: int) -> None:
    """Sort the first `count` pairs, none of which is far from its place."""
    one = np.uint64(1)
    for start in range(one, np.uint64(count)):
        key, row, place = keys[start], rows[start], np.uint64(start)
        while place and precedes(key, row, keys[place - one], rows[place - one]):
            keys[place], rows[place] = keys[place - one], rows[place - one]
            place -= one
        keys[place], rows[place] = key, row


@routine
def sort(keys: ndarray, rows: ndarray, count: int, stack: ndarray) -> None:
    """Sort the first `count` pairs. `stack` is scratch space for 32 pairs of integers."""
    begin, end, depth = 0, count, 0
    while end - begin > _SHORT_RUN or depth:
        if end - begin <= _SHORT_RUN:
            depth -= 1
            begin, end = stack[depth, 0], stack[depth, 1]
            continue
        place = _partition(keys, rows, begin, end)
        if place - begin < end - place:  # The longer side waits, which keeps the stack shallow.
            stack[depth, 0], stack[depth, 1], end = place + 1, end, place
        else:
            stack[depth, 0], stack[depth, 1], begin = begin, place, place + 1
        depth += 1
    sort_by_insertion(keys, rows, count)
