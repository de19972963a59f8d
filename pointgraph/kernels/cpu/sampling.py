"""Exact farthest-point sampling.

Each tree node remembers its farthest point, and a new sample visits only the nodes that it could bring closer.
"""

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu import tree
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper
from pointgraph.kernels.cpu.runtime.simd import bits, full, largest, load, squared, store, where
from pointgraph.kernels.cpu.tree import MAX_DEPTH, Forest, box_distance
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Sampling

_LEAF_SIZE = 32
_POINTS_PER_TASK = 8192


@helper
def _update_leaf(
    leaves: ndarray, leaf: int, centre: ndarray, rows: ndarray, begin: int, dims: int
) -> tuple[float, int]:
    """Bring a leaf's gaps down to their distances from `centre`. Returns the largest, and its place."""
    distances = full(leaves, _LEAF_SIZE, 0)
    for axis in range(dims):
        distances += squared(load(leaves, leaf, (axis + 1) * _LEAF_SIZE, _LEAF_SIZE) - centre[axis])
    gaps = load(leaves, leaf, 0, _LEAF_SIZE)
    gaps = where(distances < gaps, distances, gaps)
    store(leaves, leaf, 0, gaps)
    farthest = largest(gaps)
    tied = bits(gaps == farthest)
    best = begin + trailing_zeros(tied)
    while farthest >= 0 and (tied := tied & (tied - 1)):
        if rows[begin + trailing_zeros(tied)] < rows[best]:
            best = begin + trailing_zeros(tied)
    return farthest, best


@Kernel
def _sample(
    start: int,
    stop: int,
    forest: Forest,
    first_rows: ndarray,
    out_ptr: ndarray,
    leaves: ndarray,
    node_gap: ndarray,
    node_place: ndarray,
    out: ndarray,
    dims: int,
) -> None:
    """A row of `leaves` holds a leaf's squared gaps to the samples, then its coordinates, an axis at a time."""
    ptr, roots, rows, axes, boxes, splits = forest
    stack, centre = np.empty((2 * MAX_DEPTH, 3), np.int64), np.empty(dims)
    for cloud in range(start, stop):
        first, first_leaf, chosen = ptr[cloud], roots[cloud] // 2, 0
        for place in range(first, first + (roots[cloud + 1] - roots[cloud]) // 2 * _LEAF_SIZE):
            leaf, lane = first_leaf + (place - first) // _LEAF_SIZE, (place - first) % _LEAF_SIZE
            real = place < ptr[cloud + 1]
            leaves[leaf, lane] = np.inf if real else -1
            for axis in range(dims):
                leaves[leaf, (axis + 1) * _LEAF_SIZE + lane] = axes[axis, place] if real else 0
            if real and rows[place] == first_rows[cloud]:
                chosen = place
        for slot in range(out_ptr[cloud], out_ptr[cloud + 1]):
            out[slot] = rows[chosen]
            leaf, lane = first_leaf + (chosen - first) // _LEAF_SIZE, (chosen - first) % _LEAF_SIZE
            leaves[leaf, lane] = -1  # Below every distance, so that duplicates never make a row repeat.
            for axis in range(dims):
                centre[axis] = leaves[leaf, (axis + 1) * _LEAF_SIZE + lane]
            stack[0, 0], stack[0, 1], stack[0, 2] = roots[cloud], first, ptr[cloud + 1]
            depth = 1
            while depth:
                depth -= 1
                top = np.uint64(depth)
                node, begin, end = stack[top, 0], stack[top, 1], stack[top, 2]
                if begin < 0:  # Both children are done, and `end` names the right one.
                    left, right = np.uint64(node + 1), np.uint64(end)
                    winner = right if node_gap[right] > node_gap[left] else left
                    if node_gap[right] == node_gap[left] and rows[node_place[right]] < rows[node_place[left]]:
                        winner = right
                    node_gap[np.uint64(node)], node_place[np.uint64(node)] = node_gap[winner], node_place[winner]
                elif end - begin <= _LEAF_SIZE:
                    leaf = first_leaf + (begin - first) // _LEAF_SIZE
                    node_gap[node], node_place[node] = _update_leaf(leaves, leaf, centre, rows, begin, dims)
                else:
                    middle, later = splits[np.uint64(node), 0], splits[np.uint64(node), 1]
                    stack[top, 1], stack[top, 2] = -1, later
                    depth += 1
                    for child, low, high in (later, middle, end), (node + 1, begin, middle):
                        top = np.uint64(depth)  # Pushing in any case beats a mispredicted branch.
                        stack[top, 0], stack[top, 1], stack[top, 2] = child, low, high
                        is_near = box_distance(boxes, np.uint64(child), centre, dims) < node_gap[np.uint64(child)]
                        depth += is_near | ((low <= chosen) & (chosen < high))
            chosen = node_place[roots[cloud]]


def farthest_points(request: Sampling) -> Tensor | None:
    """The rows. Only another device's kernel ever declines."""
    points, layout, starts, counts = request[:4]
    first_rows = layout.rows_at((layout.ptr[:-1] + starts).clamp(max=len(points) - 1))
    forest = tree.build(points, layout, _LEAF_SIZE)
    clouds, nodes = len(counts), len(forest.boxes)
    out_ptr = np.concatenate([[0], np.cumsum(counts.numpy(force=True))])
    out = np.empty(out_ptr[-1], np.int64)
    leaves = empty((nodes // 2, (points.shape[1] + 1) * _LEAF_SIZE), points)
    _sample.parallel(
        clouds,
        1 + clouds * _POINTS_PER_TASK // len(points),
        forest,
        first_rows,
        out_ptr,
        leaves,
        np.full(nodes, np.inf),
        np.empty(nodes, np.int64),
        out,
        tree.specialised(points.shape[1]),
    )
    return torch.from_numpy(out)
