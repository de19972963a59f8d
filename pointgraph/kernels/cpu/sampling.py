"""Exact farthest-point sampling.

Each tree node remembers its farthest point, and a new sample visits only the nodes that it could bring closer.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointgraph.clouds import Layout
from pointgraph.kernels.cpu import tree
from pointgraph.kernels.cpu.jit import Kernel
from pointgraph.kernels.cpu.tree import MAX_DEPTH, children

_LEAF_SIZE = 32
_POINTS_PER_TASK = 8192


@Kernel
def _sample(
    start: int, stop: int, ptr: Any, roots: Any, rows: Any, points: Any, boxes: Any, first_rows: Any, out_ptr: Any,
    gaps: Any, node_gap: Any, node_place: Any, out: Any, dims: Any,
) -> None:  # fmt: skip
    stack = np.empty((2 * MAX_DEPTH, 3), np.int64)
    for cloud in range(start, stop):
        chosen = ptr[cloud]
        while chosen < ptr[cloud + 1] and rows[chosen] != first_rows[cloud]:
            chosen += 1
        for slot in range(out_ptr[cloud], out_ptr[cloud + 1]):
            out[slot] = rows[chosen]
            gaps[chosen] = -1  # Below every distance, so that duplicates never make a row repeat.
            stack[0, 0], stack[0, 1], stack[0, 2] = roots[cloud], ptr[cloud], ptr[cloud + 1]
            depth = 1
            while depth:
                depth -= 1
                node, begin, end = stack[depth, 0], stack[depth, 1], stack[depth, 2]
                if begin < 0:  # Both children are done, and `end` names the right one.
                    left, right = node + 1, end
                    tied = node_gap[right] == node_gap[left] and rows[node_place[right]] < rows[node_place[left]]
                    winner = right if tied or node_gap[right] > node_gap[left] else left
                    node_gap[node], node_place[node] = node_gap[winner], node_place[winner]
                    continue
                distance = 0.0
                for axis in range(dims):
                    centre = points[chosen, axis]
                    distance += (centre - min(max(centre, boxes[node, axis]), boxes[node, dims + axis])) ** 2
                if distance >= node_gap[node] and not begin <= chosen < end:
                    continue
                if end - begin > _LEAF_SIZE:
                    middle, right = children(node, begin, end, _LEAF_SIZE)
                    stack[depth, 1], stack[depth, 2] = -1, right
                    stack[depth + 1, 0], stack[depth + 1, 1], stack[depth + 1, 2] = right, middle, end
                    stack[depth + 2, 0], stack[depth + 2, 1], stack[depth + 2, 2] = node + 1, begin, middle
                    depth += 3
                    continue
                farthest = -1.0
                for place in range(np.uint64(begin), np.uint64(end)):
                    distance = 0.0
                    for axis in range(dims):
                        distance += (points[chosen, axis] - points[place, axis]) ** 2
                    distance = distance if distance < gaps[place] else gaps[place]
                    gaps[place] = distance
                    farthest = distance if distance > farthest else farthest
                best = -1
                for other in range(begin, end):
                    if gaps[np.uint64(other)] == farthest and (best < 0 or rows[other] < rows[best]):
                        best = other
                node_gap[node], node_place[node] = farthest, best
            chosen = node_place[roots[cloud]]


def farthest_points(points: Tensor, layout: Layout, first_rows: Tensor, counts: Tensor) -> Tensor:
    """`counts[b]` rows of each cloud `b`, starting from `first_rows[b]`. Ties go to the lowest row."""
    forest = tree.build(points, layout, _LEAF_SIZE)
    clouds, nodes = len(counts), len(forest.boxes)
    out_ptr = np.concatenate([[0], np.cumsum(counts.numpy(force=True))])
    out = np.empty(out_ptr[-1], np.int64)
    _sample.parallel(
        clouds, 1 + clouds * _POINTS_PER_TASK // len(points), *forest, first_rows, out_ptr,
        np.full(len(points), np.inf), np.full(nodes, np.inf), np.empty(nodes, np.int64), out,
        tree.specialised(points.shape[1]),
    )  # fmt: skip
    return torch.from_numpy(out)
